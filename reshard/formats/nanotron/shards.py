"""Sort a checkpoint's files by parameter, and see from their names that they are one whole save."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from reshard.errors import InputError, some
from reshard.formats.nanotron.folder import WEIGHTS, ShareRank, parse_path, path_of
from reshard.storage import Reader


class Shards(NamedTuple):
    files: dict[str, dict[ShareRank | None, str]]  # by parameter
    tp: int
    pp: int


def find_shards(store: Reader, paths: Iterable[str]) -> Shards:
    """Refuses files of two saves, and a parameter that lacks a share."""
    files = _by_parameter(store, paths)
    tp, pp = _saved_sizes(store, files)
    missing = []
    for name, shares in files.items():
        by_stage = {rank.pp if rank else None: path for rank, path in shares.items()}
        if len(by_stage) > 1:
            raise _stale(store, *list(by_stage.values())[:2])
        if first := next(iter(shares)):
            ranks = [first._replace(tp=number) for number in range(tp)]
            missing += [path_of(name, rank) for rank in ranks if rank not in shares]
    if missing:
        raise InputError(f"{store.url} lacks the shard {some(missing)}. Copy the whole checkpoint.")
    return Shards(files, tp, pp)


def _by_parameter(store: Reader, paths: Iterable[str]) -> dict[str, dict[ShareRank | None, str]]:
    files: dict[str, dict[ShareRank | None, str]] = {}
    for path in sorted(paths):
        if not path.startswith(WEIGHTS) or "/." in path:
            continue
        name, rank = parse_path(path, store)
        shares = files.setdefault(name, {})
        if rank in shares:
            raise _stale(store, shares[rank], path)
        shares[rank] = path
    return files


def _saved_sizes(store: Reader, files: dict[str, dict[ShareRank | None, str]]) -> tuple[int, int]:
    """The TP and the PP that every share's name gives."""
    examples = {}
    for shares in files.values():
        examples.update({(rank.tp_size, rank.pp_size): path for rank, path in shares.items() if rank})
    if len(examples) > 1:
        raise _stale(store, *list(examples.values())[:2])
    return next(iter(examples), (1, 1))


def layers_by_stage(shards: Shards) -> list[int]:
    """How many layers each stage has. Every layer has one projection of attention's output."""
    ranks = (next(iter(shares)) for name, shares in shards.files.items() if name.endswith(".o_proj.weight"))
    counts = Counter(rank.pp for rank in ranks if rank)
    return [counts[stage] for stage in range(shards.pp)]


def _stale(store: Reader, first: str, second: str) -> InputError:
    return InputError(
        f"{store.url} holds files of more than one save, such as {first!r} and {second!r}, and nanotron would mix "
        "them. Remove those of the older save."
    )
