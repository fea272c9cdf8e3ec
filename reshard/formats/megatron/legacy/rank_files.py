"""The rank files of a legacy checkpoint: what each holds, and the layout that they add up to."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from reshard.containers import torchzip, unpickle
from reshard.containers.blob import Blob, new
from reshard.errors import InputError, some
from reshard.formats.megatron.folder import RANK_FILE, rank_file
from reshard.formats.megatron.keys import layer_key
from reshard.formats.megatron.legacy import precore
from reshard.formats.megatron.params import EMBEDDING
from reshard.formats.megatron.towers import tower
from reshard.layout import Layout, layout_string
from reshard.storage import FileInfo, Reader
from reshard.storage.parallel import for_each


class RankFile(NamedTuple):
    path: str
    numbers: tuple[int, ...]  # from the folder's name
    chunks: list[dict[str, Blob]]  # one for each virtual stage
    tower: dict[str, Blob]  # what lies outside the language model, in any of its virtual stages
    other_keys: list[str]  # in the model, but not weights
    common: dict[str, Any]
    precore: bool


class SavedRank(NamedTuple):
    tp: int
    pp: int
    ep: int
    file: RankFile


def weights_in(files: Iterable[RankFile]) -> Iterator[tuple[str, Blob]]:
    """The key and the array of each of the language model's parameters in these files."""
    for file in files:
        for chunk in file.chunks:
            yield from chunk.items()


def read_files(store: Reader, files: Mapping[str, FileInfo]) -> list[RankFile]:
    """Open each rank file. Of those whose pickles and records are the same, only one is interpreted."""
    paths = sorted(path for path in files if RANK_FILE.fullmatch(path))
    known: dict[tuple[bytes, bool], RankFile] = {}

    def read(path: str) -> RankFile:
        raw = torchzip.read_raw(store, path, files[path])
        is_first = path == paths[0]
        likeness = (raw.fingerprint(), is_first)
        if likeness in known:
            return _at_path(known[likeness], path, files[path].version or None)
        known[likeness] = _rank_file(torchzip.interpreted(raw, store, path, files[path]), is_first)
        return known[likeness]

    return for_each(store, read, paths)


def _at_path(file: RankFile, path: str, version: str | None) -> RankFile:
    """Another file that is laid out as this one is."""

    def moved(blobs: dict[str, Blob]) -> dict[str, Blob]:
        # A blob's path comes first and its version last. `_replace` would take four times as long.
        return {key: new(Blob, (path, *blob[1:-1], version)) for key, blob in blobs.items()}

    chunks = [moved(chunk) for chunk in file.chunks]
    return file._replace(path=path, numbers=_numbers(path), chunks=chunks, tower=moved(file.tower))


def _numbers(path: str) -> tuple[int, ...]:
    return tuple(int(number) for number in RANK_FILE.findall(path)[0] if number)


def _rank_file(archive: torchzip.Archive, first: bool) -> RankFile:
    state = unpickle.fields(archive.value)
    names = sorted((key for key in state if re.fullmatch(r"model\d*", str(key))), key=lambda key: int(key[5:] or 0))
    if not names or not all(isinstance(state[name], dict) for name in names):
        raise InputError(f"{archive.name} holds no model. Give a checkpoint that Megatron's save_checkpoint wrote.")
    old = precore.is_precore(state[names[0]])
    chunks = []
    outside: dict[str, Blob] = {}
    other_keys = []
    for name in names:
        weights, others = _read_chunk(archive, state[name], old)
        language, in_tower = tower.split(weights)
        chunks.append(language)
        outside = in_tower | outside
        other_keys += others
    kept = state.keys() - set(names) if first else state.keys() & {"iteration"}
    common = {key: state[key] for key in kept}
    return RankFile(archive.path, _numbers(archive.path), chunks, outside, other_keys, common, old)


def _read_chunk(archive: torchzip.Archive, state: dict[str, Any], old: bool) -> tuple[dict[str, Blob], list[str]]:
    """One virtual stage's weights under megatron-core's names, and its other keys."""
    weights: dict[str, Blob] = {}
    other_keys = []
    for key, value in precore.flatten(state):
        if "_extra_state" in key or value is None:
            other_keys.append(key)
        elif isinstance(value, unpickle.Tensor):
            name = precore.core_name(key) if old else key
            if name in weights:  # two old names can mean the output layer. The second keeps its own, as a copy
                name = key
            weights[name] = archive.blob(value)
        else:
            raise InputError(f"{key!r} in {archive.name} is not a plain tensor. Save it in a float type.")
    return weights, other_keys


def place_files(files: list[RankFile], saved_layout: Layout | None, where: str) -> list[SavedRank]:
    """Read the folder names. A second number alone may be the PP rank or the EP rank."""
    if len({(len(file.numbers), len(file.chunks), repr(file.common.get("iteration"))) for file in files}) > 1:
        raise InputError(f"The rank files in {where} come from different saves. Keep only those of one.")
    if len(files[0].numbers) == 3:
        return [SavedRank(file.numbers[0], file.numbers[1], file.numbers[2], file) for file in files]
    if saved_layout and (saved_layout.pp > 1) != (saved_layout.ep > 1):
        by_expert = saved_layout.ep > 1
    else:
        by_expert = all(EMBEDDING in file.chunks[0] and _has_final_norm(file) for file in files)
    ranks = []
    for file in files:
        tp = file.numbers[0]
        second = file.numbers[1] if len(file.numbers) > 1 else 0
        ranks.append(SavedRank(tp, 0, second, file) if by_expert else SavedRank(tp, second, 0, file))
    return ranks


def _has_final_norm(file: RankFile) -> bool:
    return any(key.startswith("decoder.final_") for key in file.chunks[-1])


def coordinates(layout: Layout) -> list[tuple[int, int]]:
    """The (TP rank, EP rank) of each file in a stage. With ETP below TP, only some pairs exist."""
    pairs = [(rank % layout.tp, rank // layout.etp % layout.ep) for rank in range(layout.stage_ranks)]
    return list(dict.fromkeys(pairs))


def path_of(layout: Layout, tp: int, pp: int, ep: int) -> str:
    return rank_file(tp, pp if layout.pp > 1 else None, ep if layout.ep > 1 else None)


def check_complete(ranks: list[SavedRank], layout: Layout, store: Reader) -> None:
    if layout.etp > layout.tp:
        raise InputError(
            f"{store.url} was saved with ETP {layout.etp} above TP {layout.tp}, where Megatron's ranks overwrite each "
            "other's files, so expert weights are lost. Use a torch_dist save of this run."
        )
    present = {(rank.tp, rank.pp, rank.ep) for rank in ranks}
    wanted = [(tp, pp, ep) for pp in range(layout.pp) for tp, ep in coordinates(layout)]
    if missing := [path_of(layout, *place) for place in wanted if place not in present]:
        raise InputError(f"{store.url} lacks {some(missing)}, which {layout} needs. Copy the whole checkpoint.")
    if surplus := [r.file.path for r in ranks if r.tp >= layout.tp or r.pp >= layout.pp or r.ep >= layout.ep]:
        raise InputError(
            f"{store.url} holds {some(surplus)}, which {layout} does not have. Keep the files of one save."
        )


def layer_numbers(ranks: list[SavedRank], layout: Layout) -> list[list[int]]:
    """For each chunk, in the order of the model, the numbers that its layers have in the files."""
    numbers: list[set[int]] = [set() for _ in range(layout.pp * layout.vpp)]
    one_of_each_stage = {rank.pp: rank for rank in ranks}
    for rank in one_of_each_stage.values():
        for virtual, chunk in enumerate(rank.file.chunks):
            for key in map(layer_key, chunk):
                if key and not key.mtp and key.number is not None:
                    numbers[virtual * layout.pp + rank.pp].add(key.number)
    return [sorted(in_chunk) for in_chunk in numbers]


def with_placement(layout: Layout, saved_layout: Layout | None, counts: list[int], mtp: int, mtp_chunk: int) -> Layout:
    """The layout, with flags that put the layers where they are: the saved ones if they do."""
    for candidate in filter(None, (saved_layout, layout)):
        try:
            candidate = dataclasses.replace(
                candidate, tp=layout.tp, pp=layout.pp, vpp=layout.vpp, ep=layout.ep, etp=layout.etp
            )
            stages = candidate.stages(sum(counts), mtp)
        except InputError:
            continue
        if [len(stage.layers) for stage in stages] == counts and (not mtp or stages[mtp_chunk].mtp):
            return candidate
    return dataclasses.replace(layout, pipeline_layout=layout_string(counts, mtp, mtp_chunk))
