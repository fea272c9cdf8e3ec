"""The files of a nanotron checkpoint, and the folders of a run."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from reshard.errors import InputError
from reshard.storage import Reader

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
