"""The files of a nanotron checkpoint, and the folders of a run."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from reshard.errors import InputError
from reshard.storage import Reader
from reshard.text import decoded

MODEL_CONFIG = "model_config.json"
RUN_CONFIG = "config.yaml"
METADATA = "checkpoint_metadata.json"
TRACKER = "latest.txt"
WEIGHTS = "model/"
SIDE_FILES = "huggingface/"
_FILE = re.compile(
    r"model/(?P<module>(?:\w+/)+)model_(?P<leaf>\w+?)"
    r"(?:_pp-rank-(\d{1,4})-of-(\d{1,4})_tp-rank-(\d{1,4})-of-(\d{1,4})(?:_exp-rank-0-of-1)?)?\.safetensors",
    re.ASCII,
)


class Rank(NamedTuple):
    pp: int
    pp_size: int
    tp: int
    tp_size: int


def path_of(name: str, rank: Rank | None) -> str:
    """The file of a parameter's share, or with no rank, of a parameter that TP does not cut."""
    module, _, leaf = name.rpartition(".")
    share = f"_pp-rank-{rank.pp}-of-{rank.pp_size}_tp-rank-{rank.tp}-of-{rank.tp_size}" if rank else ""
    return f"{WEIGHTS}{module.replace('.', '/')}/model_{leaf}{share}.safetensors"


def parse_path(path: str, store: Reader) -> tuple[str, Rank | None]:
    if found := _FILE.fullmatch(path):
        rank = Rank(*map(int, found.groups()[2:])) if found[3] else None
        if rank is None or (rank.pp < rank.pp_size and rank.tp < rank.tp_size):
            return found["module"].replace("/", ".") + found["leaf"], rank
    remedy = "Remove it, or give it back its name."
    if "_exp-rank-" in path:
        remedy = "It holds a share of the experts: save the model with expert_parallel_size 1."
    elif ".safetensors_" in path or path.endswith("/weight"):
        remedy = "Rename the files with nanotron's scripts/fix_checkpoint_bad_naming.py."
    raise InputError(f"{store.name(path)} is not a file that nanotron loads. {remedy}")


def holds_weights(paths: Iterable[str]) -> bool:
    return any(path.startswith(f"{WEIGHTS}model/") for path in paths)


def step_folder(store: Reader, step: int | None) -> str | None:
    """In a run's folder: that of this step, or of the latest. None where there is no such checkpoint."""
    name = str(step) if step is not None else decoded(store.get(TRACKER) or b"").strip()
    return name if re.fullmatch(r"[0-9]{1,18}", name) and store.get(f"{name}/{MODEL_CONFIG}") is not None else None


def steps(paths: Iterable[str]) -> list[str]:
    """The folders of a run that hold a checkpoint, the newest first."""
    found = (re.fullmatch(rf"([0-9]{{1,18}})/{re.escape(MODEL_CONFIG)}", path) for path in paths)
    return sorted((match[1] for match in found if match), key=int, reverse=True)
