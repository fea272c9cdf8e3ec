"""Read dp_reshardable state: flat buckets that name no parameter.

Their layout is rebuilt from the order in which Megatron registers a rank's parameters.
"""

import itertools
import re
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from reshard.checkpoint.tensors import Stored
from reshard.containers import dcp
from reshard.containers.blob import Blob
from reshard.containers.plain import read_plain
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.built_model import SPECS, BufferOwner, BuiltModel
from reshard.formats.megatron.optimizer.by_value import Finder
from reshard.formats.megatron.optimizer.roles import SUFFIX
from reshard.formats.megatron.optimizer.shares import Bucket, FlatRun, Placed, Share, aligned, buffers, of_optimizer
from reshard.formats.megatron.optimizer.state_dict import SCALER, Pickled, for_experts, only_item
from reshard.storage import Reader
from reshard.storage.parallel import for_each

_RANK = r"(?:chained_(?P<link>\d{1,3})\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d{1,7})\."
_BUCKET = re.compile(_RANK + r"gbuf_idx_(?P<buffer>\d{1,4})\.dtype_.+\.bucket_idx_(?P<bucket>\d{1,6})\.(?P<role>\w+)")
_GROUPS = re.compile(_RANK + r"optimizer/shard_0_1")
_SIZES = re.compile(_RANK + r"per_bucket_numel_unpadded/shard_0_1")


Buffer = list[Bucket]


def read_entries(store: Reader, index: dcp.Index) -> dict[tuple[int, int], Pickled]:
    """Each optimizer's state dict, by its place in the chain and its model-parallel rank."""

    def read(key: str) -> Pickled:
        archive = dcp.read_object(store, index.objects[key])
        entry = {"optimizer": only_item(archive.value)}
        if blob := index.objects.get(key.replace(".optimizer/", f".{SCALER}/")):
            scaler = dcp.read_object(store, blob)
            entry[SCALER] = read_plain(store, scaler, only_item(scaler.value))
        return Pickled(archive, entry)

    places = {}
    for key in index.objects:
        if match := _GROUPS.fullmatch(key):
            places[key] = int(match["link"] or 0), int(match["rank"])
    entries = dict(zip(places.values(), for_each(store, read, places), strict=True))
    return {place: entries[place] for place in sorted(entries)}


def place(
    store: Reader,
    index: dcp.Index,
    entries: Mapping[tuple[int, int], Pickled],
    model: BuiltModel,
    weights: Mapping[str, Stored],
) -> list[Placed]:
    """Where each trained share lies, under the first spec whose parameters end where the chunks do.

    `model.spec` is the likeliest, and is tried first. Where the buckets are not of just the language model's
    parameters, the values of the `weights` show which they are of.
    """
    expert_links = {link for (link, _), entry in entries.items() if for_experts(entry.value)}
    apart = bool(expert_links)
    in_index = _buffers(index.tensors)
    saved: dict[BufferOwner, list[Buffer]] = {}
    for (link, rank, _), buffer in in_index.items():
        saved.setdefault(BufferOwner(link in expert_links, rank), []).append(buffer)
    specs = sorted(SPECS, key=lambda spec: (spec.te != model.spec.te, spec.grouped != model.spec.grouped))
    for spec in specs:
        if placed := _place_all(saved, model._replace(spec=spec), apart):
            return placed
    has_every_bucket = _count_listed(store, index) == sum(map(len, in_index.values()))
    if has_every_bucket:  # or the weights of a lost one would pass for frozen
        finder = Finder(store, weights)
        for spec in specs:
            if placed := _find_all(saved, model._replace(spec=spec), apart, finder):
                return placed
    raise InputError(
        f"Its buckets do not fit this model's parameters at {model.layout}, under either layer spec. Some may be "
        "missing, in FP8, or held by another kind of module."
    )


def _count_listed(store: Reader, index: dcp.Index) -> int:
    """How many buckets the ranks say that they have."""

    def count(blob: Blob) -> int:
        sizes = dcp.read_object(store, blob).value
        return _count_numbers(sizes, depth=4)

    return sum(for_each(store, count, [blob for key, blob in index.objects.items() if _SIZES.fullmatch(key)]))


def _count_numbers(value: Any, depth: int) -> int:
    if type(value) is int:
        return 1
    if depth == 0 or not isinstance(value, dict | list):
        return 0
    items = value.values() if isinstance(value, dict) else value
    return sum(_count_numbers(item, depth - 1) for item in items)


def _buffers(tensors: Mapping[str, dcp.Chunked]) -> dict[tuple[int, ...], Buffer]:
    """The saved buffers, by their optimizer's place in the chain, their rank and their number."""
    buckets: dict[tuple[int, ...], Bucket] = {}
    for key, tensor in tensors.items():
        match = _BUCKET.fullmatch(key)
        if not match or match["role"] not in SUFFIX or len(tensor.shape) != 1:
            raise InputError(f"It holds {key!r}, which is no part of an optimizer's state.")
        place = tuple(int(number or 0) for number in match.group("link", "rank", "buffer", "bucket"))
        runs = [FlatRun(offsets[0], blob) for offsets, blob in tensor.chunks]
        bucket = buckets.setdefault(place, Bucket(tensor.shape[0], {}))
        bucket.roles[SUFFIX[match["role"]]] = sorted(runs, key=lambda run: run.start)
    grouped: dict[tuple[int, ...], Buffer] = {}
    for place in sorted(buckets):
        grouped.setdefault(place[:-1], []).append(buckets[place])
    return grouped


def _place_all(saved: Mapping[BufferOwner, list[Buffer]], model: BuiltModel, apart: bool) -> list[Placed] | None:
    """Where each share of the model lies. None if the saved buffers are not this model's."""
    placed = []
    left = dict(saved)
    for optimizer in model.optimizers(apart):
        owner = optimizer.owner
        chunks = [_not_elsewhere(chunk, model) for chunk in optimizer.chunks]
        expected = buffers(chunks, owner.experts, apart)
        owned = left.pop(owner, [])
        if len(owned) != len(expected):
            return None
        for shares, buffer in zip(expected, owned, strict=True):
            in_buffer = _place(shares, buffer)
            if in_buffer is None:
                return None
            placed += in_buffer
    return None if left else placed


def _find_all(
    saved: Mapping[BufferOwner, list[Buffer]], model: BuiltModel, apart: bool, finder: Finder
) -> list[Placed] | None:
    """Where those shares lie that the buffers hold. None if they hold anything else."""
    placed = []
    left = dict(saved)
    for optimizer in model.optimizers(apart):
        owner = optimizer.owner
        if owner not in left:  # all its weights are frozen
            continue
        on_rank = itertools.chain(*optimizer.chunks, model.tower(owner.rank % model.layout.tp))
        shares = of_optimizer(_not_elsewhere(on_rank, model), owner.experts, apart)
        buckets = list(itertools.chain(*left.pop(owner)))
        found = finder.place(shares, buckets)
        if found is None:
            return None
        placed += found
    return None if left else placed


def _not_elsewhere(shares: Iterable[Share], model: BuiltModel) -> list[Share]:
    return [share for share in shares if share.weight not in model.elsewhere]


def _place(shares: Sequence[Share], buffer: Buffer) -> list[Placed] | None:
    """Where each share lies, or None. Megatron cuts a chunk at both ends of a parameter, which tells specs apart."""
    placed = []
    waiting = deque(shares)
    for bucket in buffer:
        edges = bucket.edges()
        start = 0
        while start < bucket.size:
            if not waiting:
                return None
            share = waiting.popleft()
            if not {start, start + share.size} <= edges:
                return None
            placed.append(Placed(share, start, bucket))
            start = aligned(start + share.size)
    return None if waiting else placed
