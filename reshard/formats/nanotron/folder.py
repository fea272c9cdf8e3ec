"""The files of a nanotron checkpoint."""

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
ARRAY = "data"  # the one key of every file of weights
_FILE = re.compile(
    r"model/(?P<module>(?:\w+/)+)model_(?P<leaf>\w+?)"
    r"(?:_pp-rank-(?P<pp>\d{1,4})-of-(?P<pp_size>\d{1,4})"
    r"_tp-rank-(?P<tp>\d{1,4})-of-(?P<tp_size>\d{1,4})(?:_exp-rank-0-of-1)?)?\.safetensors",
    re.ASCII,
)


class ShareRank(NamedTuple):
    """The rank that saved a share of a parameter, as the file's name gives it."""

    pp: int
    pp_size: int
    tp: int
    tp_size: int


def path_of(name: str, rank: ShareRank | None) -> str:
    """The file of a parameter's share, or with no rank, of a parameter that TP does not cut."""
    module, _, leaf = name.rpartition(".")
    share = f"_pp-rank-{rank.pp}-of-{rank.pp_size}_tp-rank-{rank.tp}-of-{rank.tp_size}" if rank else ""
    return f"{WEIGHTS}{module.replace('.', '/')}/model_{leaf}{share}.safetensors"


def parse_path(path: str, store: Reader) -> tuple[str, ShareRank | None]:
    """The parameter that a file holds, and its rank if it is a share."""
    if match := _FILE.fullmatch(path):
        name = match["module"].replace("/", ".") + match["leaf"]
        if match["pp"] is None:
            return name, None
        rank = ShareRank(int(match["pp"]), int(match["pp_size"]), int(match["tp"]), int(match["tp_size"]))
        if rank.pp < rank.pp_size and rank.tp < rank.tp_size:
            return name, rank
    remedy = "Remove it, or give it back its name."
    if "_exp-rank-" in path:
        remedy = "It holds a share of the experts: save the model with expert_parallel_size 1."
    elif ".safetensors_" in path or path.endswith("/weight"):
        remedy = "Rename the files with nanotron's scripts/fix_checkpoint_bad_naming.py."
    raise InputError(f"{store.name(path)} is not a file that nanotron loads. {remedy}")


def holds_weights(paths: Iterable[str]) -> bool:
    return any(path.startswith(f"{WEIGHTS}model/") for path in paths)
