"""Read dp_reshardable state: flat buckets that name no parameter, so their layout is rebuilt."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard.containers import dcp, unpickle
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.order import SPECS, Model, Spec
from reshard.formats.megatron.optimizer.progress import Saved
from reshard.formats.megatron.optimizer.roles import SUFFIX
from reshard.formats.megatron.optimizer.shares import Gatherer, Run, Share, aligned, buffers
from reshard.formats.megatron.optimizer.state_dict import for_experts, plain
from reshard.storage import Reader
from reshard.storage.parallel import for_each

_RANK = r"(?:chained_(\d{1,3})\.)?optimizer\.distributed\.dp_group_idx_(\d{1,7})\."
_BUCKET = re.compile(_RANK + r"gbuf_idx_(\d{1,4})\.dtype_.+\.bucket_idx_(\d{1,6})\.(\w+)")
_GROUPS = re.compile(_RANK + r"optimizer/shard_0_1")


class Bucket(NamedTuple):
    size: int
    roles: dict[str, list[Run]]


Buffer = list[Bucket]
Placed = list[tuple[Share, int, Bucket]]


def read_entries(store: Reader, index: dcp.Index) -> dict[tuple[int, int], Saved]:
    """Each optimizer's state dict, by its place in the chain and its model-parallel rank."""

    def read(key: str) -> Saved:
        archive = dcp.read_object(store, index.objects[key])
        entry = {"optimizer": _only(archive.value)}
        if blob := index.objects.get(key.replace(".optimizer/", ".grad_scaler/")):
            scaler = dcp.read_object(store, blob)
            entry["grad_scaler"] = plain(store, scaler, _only(scaler.value))
        return Saved(archive, entry)

    places = {key: (int(found[1] or 0), int(found[2])) for key in index.objects if (found := _GROUPS.fullmatch(key))}
    return dict(sorted(zip(places.values(), for_each(store, read, places), strict=True), key=lambda pair: pair[0]))


def _only(value: Any) -> dict[str, Any]:
    return unpickle.fields(value[0] if isinstance(value, list) and value else value)


def gather(
    tensors: Mapping[str, dcp.Chunked], entries: Mapping[tuple[int, int], Saved], model: Model, gatherer: Gatherer
) -> None:
    """`model.spec` is the likeliest. The first spec whose parameters end where the chunks do is taken."""
    expert_links = {link for (link, _), entry in entries.items() if for_experts(entry.value)}
    held: dict[tuple[bool, int], list[Buffer]] = {}
    for (link, rank, _), buffer in _buffers(tensors).items():
        held.setdefault((link in expert_links, rank), []).append(buffer)
    for spec in sorted(SPECS, key=lambda spec: (spec.te != model.spec.te, spec.grouped != model.spec.grouped)):
        if (placed := _place_all(held, model._replace(spec=spec), bool(expert_links))) is not None:
            for share, start, bucket in placed:
                gatherer.add(share, start, bucket.roles)
            return
    raise InputError(
        f"Its buckets do not fit this model's parameters at {model.layout}, under either layer spec. Some may be "
        "missing, frozen, in FP8, or held by another kind of module."
    )


def likeliest_spec(args: Mapping[str, Any]) -> Spec:
    return Spec(args.get("transformer_impl") != "local", args.get("moe_grouped_gemm") is not False)


def _buffers(tensors: Mapping[str, dcp.Chunked]) -> dict[tuple[int, ...], Buffer]:
    buckets: dict[tuple[int, ...], Bucket] = {}
    for key, tensor in tensors.items():
        found = _BUCKET.fullmatch(key)
        if not found or found[5] not in SUFFIX or len(tensor.shape) != 1:
            raise InputError(f"It holds {key!r}, which is no part of Adam's state.")
        place = tuple(int(number or 0) for number in found.groups()[:4])
        runs = sorted((Run(offsets[0], blob) for offsets, blob in tensor.chunks), key=lambda run: run.start)
        buckets.setdefault(place, Bucket(tensor.shape[0], {})).roles[SUFFIX[found[5]]] = runs
    grouped: dict[tuple[int, ...], Buffer] = {}
    for place in sorted(buckets):
        grouped.setdefault(place[:3], []).append(buckets[place])
    return grouped


def _place_all(held: Mapping[tuple[bool, int], list[Buffer]], model: Model, apart: bool) -> Placed | None:
    placed: Placed = []
    left = dict(held)
    for owner, expected in _expected(model, apart):
        found = left.pop(owner, [])
        if len(found) != len(expected):
            return None
        for shares, buffer in zip(expected, found, strict=True):
            if (more := _place(shares, buffer)) is None:
                return None
            placed += more
    return None if left else placed


def _expected(model: Model, apart: bool) -> Iterator[tuple[tuple[bool, int], list[list[Share]]]]:
    """The buffers of each rank's dense optimizer, then of each rank's optimizer of experts."""
    layout = model.layout
    stages = model.params.stages(model.layout)
    for experts in (False, True)[: 1 + apart]:
        width, depth = (layout.etp, layout.ep) if experts else (layout.tp, 1)
        for rank in range(width * depth * layout.pp):
            tp = rank % width
            ep = rank // width % depth
            pp = rank // (width * depth)
            chunks = (model.chunk(stage, tp, ep) for stage in stages if stage.pp == pp)
            own = ([share for share in chunk if (apart and share.expert) == experts] for chunk in chunks)
            yield (experts, rank), [buffer for chunk in own for buffer in buffers(chunk)]


def _place(shares: Sequence[Share], buffer: Buffer) -> Placed | None:
    """Megatron cuts a chunk at both ends of every parameter, which tells the specs apart."""
    placed: Placed = []
    for bucket in buffer:
        edges = {edge for runs in bucket.roles.values() for run in runs for edge in (run.start, run.stop)}
        start = 0
        while start < bucket.size:
            share = shares[len(placed)] if len(placed) < len(shares) else None
            if share is None or not {start, start + share.size} <= edges:
                return None
            placed.append((share, start, bucket))
            start = aligned(start + share.size)
    return placed if len(placed) == len(shares) else None
