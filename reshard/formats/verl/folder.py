"""The names of verl's files and folders."""

import re
from typing import Any

from reshard.containers.documents import read_json
from reshard.errors import InputError, some
from reshard.formats.format import Files
from reshard.formats.trainers.folder import step_number
from reshard.formats.trainers.ranks import require_ranks
from reshard.storage import Reader

FORMAT = "verl"
TITLE = "verl"
SETTINGS = "fsdp_config.json"
COMPANION = "huggingface/"
# The kinds of file that each rank saves.
MODEL = "model"
OPTIMIZER = "optim"
EXTRA = "extra_state"
MODEL_OF_RANK = re.compile(rf"{MODEL}_world_size_(?P<world_size>[1-9][0-9]{{0,5}})_rank_[0-9]{{1,6}}\.pt")
# The folders of a step's models. The SFT trainer has one model, and saves it in the step's own folder.
ACTOR = "actor"
CRITIC = "critic"
IN_THE_STEP = ""


def detect(files: Files) -> bool:
    return any(map(MODEL_OF_RANK.fullmatch, files))


def model_paths(store: Reader, files: Files) -> list[str]:
    """The model's file of each rank, in order. Among saves of several sizes, verl's settings say which counts."""
    matches = filter(None, map(MODEL_OF_RANK.fullmatch, files))
    sizes = sorted({int(match["world_size"]) for match in matches})
    stated = saved_settings(store, files).get("world_size")
    world_size = next((size for size in sizes if size == stated), None)
    if world_size is None and len(sizes) > 1:
        raise InputError(f"{store.url} holds saves from {some(map(str, sizes))} ranks. Move all but one away.")
    return require_ranks(store, files, rank_paths(MODEL, world_size or sizes[0]))


def saved_settings(store: Reader, files: Files) -> dict[str, Any]:
    """FSDP's version and the world size. Older saves state neither."""
    return read_json(store, SETTINGS, files[SETTINGS]) if SETTINGS in files else {}


def rank_paths(kind: str, world_size: int) -> list[str]:
    return [f"{kind}_world_size_{world_size}_rank_{rank}.pt" for rank in range(world_size)]


def step_folder(step: int) -> str:
    return f"global_step_{step}"


def is_step(name: str) -> bool:
    return name == step_folder(step_number(name) or 0)


def is_in_a_step(url: str) -> bool:
    """Whether the folder above this one is a step's."""
    return is_step(url.rpartition("/")[0].rpartition("/")[2])


def role_of(url: str) -> str:
    """Which of a step's models this folder of rank files holds. One that was copied out of its step is an actor."""
    name = url.rpartition("/")[2]
    if is_step(name):
        return IN_THE_STEP
    if name == CRITIC or is_in_a_step(url):
        return name
    return ACTOR
