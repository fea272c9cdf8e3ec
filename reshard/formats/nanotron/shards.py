"""Sort a checkpoint's files by parameter, and see from their names that they are one whole save."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from reshard.errors import InputError, some
from reshard.formats.nanotron.folder import WEIGHTS, Rank, parse_path, path_of
from reshard.storage import Reader


class Shards(NamedTuple):
    files: dict[str, dict[Rank | None, str]]  # by parameter
    tp: int
    pp: int


def find_shards(store: Reader, paths: Iterable[str]) -> Shards:
    files: dict[str, dict[Rank | None, str]] = {}
    for path in sorted(paths):
        if path.startswith(WEIGHTS) and "/." not in path:
            name, rank = parse_path(path, store)
            if (first := files.setdefault(name, {}).setdefault(rank, path)) != path:
                raise _stale(store, first, path)
    ranked = [(rank, path) for held in files.values() for rank, path in held.items() if rank]
    layouts = {(rank.tp_size, rank.pp_size): path for rank, path in ranked}
    if len(layouts) > 1:
        raise _stale(store, *list(layouts.values())[:2])
    tp, pp = next(iter(layouts), (1, 1))
    missing = []
    for name, held in files.items():
        stages = {rank and rank.pp: path for rank, path in held.items()}
        if len(stages) > 1:
            raise _stale(store, *list(stages.values())[:2])
        if rank := next(iter(held)):
            missing += [path_of(name, other) for i in range(tp) if (other := rank._replace(tp=i)) not in held]
    if missing:
        raise InputError(f"{store.url} lacks the shard {some(missing)}. Copy the whole checkpoint.")
    return Shards(files, tp, pp)


def layers_by_stage(shards: Shards) -> list[int]:
    firsts = (next(iter(held)) for name, held in shards.files.items() if name.endswith(".o_proj.weight"))
    counts = Counter(rank.pp for rank in firsts if rank)
    return [counts[stage] for stage in range(shards.pp)]


def _stale(store: Reader, first: str, second: str) -> InputError:
    return InputError(
        f"{store.url} holds files of more than one save, such as {first!r} and {second!r}, and nanotron would mix "
        "them. Remove those of the older save."
    )
