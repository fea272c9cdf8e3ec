"""Read dp_reshardable state: flat buckets that name no parameter.

Their layout is rebuilt from the order in which Megatron registers a rank's parameters.
"""

import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from reshard.blocks.mtp.megatron import INNER_LAYERS
from reshard.containers import dcp
from reshard.encodings.base import ArrayHeader
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.roles import SUFFIX
from reshard.formats.megatron.optimizer.shares import FlatRun, Share, StateGatherer, aligned, buffers
from reshard.formats.megatron.optimizer.state_dict import Pickled, for_experts, only_item, plain
from reshard.formats.megatron.params import EMBEDDING, EXPERTS, OUTPUT, OUTPUT_BIAS, Param, Params, Site, vocabulary
from reshard.layout import Layout, Stage
from reshard.storage import Reader
from reshard.storage.parallel import for_each

_RANK = r"(?:chained_(?P<link>\d{1,3})\.)?optimizer\.distributed\.dp_group_idx_(?P<rank>\d{1,7})\."
_BUCKET = re.compile(_RANK + r"gbuf_idx_(?P<buffer>\d{1,4})\.dtype_.+\.bucket_idx_(?P<bucket>\d{1,6})\.(?P<role>\w+)")
_GROUPS = re.compile(_RANK + r"optimizer/shard_0_1")


class LayerSpec(NamedTuple):
    te: bool
    grouped: bool


SPECS = (LayerSpec(True, True), LayerSpec(True, False), LayerSpec(False, False))


class BuiltModel(NamedTuple):
    """The model as the saving job built it."""

    params: Params
    layout: Layout
    vocab_rows: int
    weights: Mapping[str, ArrayHeader]
    spec: LayerSpec
    trained: Callable[[str], bool]

    def chunk(self, stage: Stage, tp: int, ep: int) -> Iterator[Share]:
        """One rank's shares of one stage, in the order in which Megatron registers them."""
        arch = self.params.arch
        final = self.params.final if self.params.has_final(stage) else []
        output_biases = [param for param in final if param.name == OUTPUT_BIAS]
        final = [param for param in final if param.name != OUTPUT_BIAS]
        if stage.embedding or stage.mtp:
            yield from self._outside_layers([vocabulary(EMBEDDING, arch, self.vocab_rows), *self.params.first], tp)
        # The decoder's own parameters come before those of its modules.
        yield from self._outside_layers([param for param in final if param.name.count(".") == 1], tp)
        for number in stage.layers:
            yield from self._layer(f"decoder.layers.{number}.", self.params.decoder[number], tp, ep)
        yield from self._outside_layers([param for param in final if param.name.count(".") > 1], tp)
        if stage.mtp:
            for number, (outer, *_) in enumerate(self.params.mtp):
                yield from self._layer(f"mtp.layers.{number}.", outer, tp, ep)
        if stage.output and not (arch.tied and stage.embedding):
            yield from self._outside_layers([vocabulary(OUTPUT, arch, self.vocab_rows)], tp)
        yield from self._outside_layers(output_biases, tp)

    def _outside_layers(self, params: list[Param], tp: int) -> list[Share]:
        return [self._share("", param, "", tp, self.layout.tp) for param in params]

    def _layer(self, key: str, site: Site, tp: int, ep: int) -> Iterator[Share]:
        left = [param for param in site.module.params if self.trained(param.name)]
        if not self.spec.te:
            left = [param.local for param in left]
        for module in site.module.registered:
            if module == site.module.inner + EXPERTS:
                yield from self._experts(key + module, site, tp % self.layout.etp, ep)
            if module == INNER_LAYERS:
                for prefix, inner in self.params.mtp_sites():
                    if inner.layer == site.layer and inner is not site:
                        yield from self._layer(prefix, inner, tp, ep)
            in_module = [param for param in left if param.name.startswith(module)]
            for param in in_module:
                left.remove(param)
                yield self._share(key, param, site.logical, tp, self.layout.tp)
        if left:
            raise InputError(f"reshard does not know where in its buffers Megatron puts {key}{left[0].name}.")

    def _experts(self, key: str, site: Site, etp: int, ep: int) -> Iterator[Share]:
        count = self.params.arch.experts // self.layout.ep
        routed = [(ep * count + local, param) for local, param in site.module.routed(count, fused=False)]
        if self.spec.grouped:
            routed.sort(key=lambda pair: pair[1].name.startswith("linear_fc2"))
        for expert, param in routed:
            yield self._share(f"{key}{expert}.", param, f"{site.logical}experts.{expert}.", etp, self.layout.etp)

    def _share(self, key: str, param: Param, logical: str, rank: int, ranks: int) -> Share:
        weight = logical + param.strips[0].tensor
        dtype = self.weights.get(weight, self.weights["embed"]).dtype  # a dropped MTP layer has no weights to ask
        pieces = param.pieces(logical, param.windows(rank, ranks))
        return Share(key + param.name, param.shard_shape(ranks), dtype, pieces, weight)


class Bucket(NamedTuple):
    size: int
    roles: dict[str, list[FlatRun]]


Buffer = list[Bucket]


class _Placed(NamedTuple):
    share: Share
    start: int
    bucket: Bucket


class _RankOptimizer(NamedTuple):
    """One rank's optimizer of its dense parameters, or of its experts."""

    experts: bool
    rank: int  # among the model-parallel ranks


def read_entries(store: Reader, index: dcp.Index) -> dict[tuple[int, int], Pickled]:
    """Each optimizer's state dict, by its place in the chain and its model-parallel rank."""

    def read(key: str) -> Pickled:
        archive = dcp.read_object(store, index.objects[key])
        entry = {"optimizer": only_item(archive.value)}
        if blob := index.objects.get(key.replace(".optimizer/", ".grad_scaler/")):
            scaler = dcp.read_object(store, blob)
            entry["grad_scaler"] = plain(store, scaler, only_item(scaler.value))
        return Pickled(archive, entry)

    places = {}
    for key in index.objects:
        if match := _GROUPS.fullmatch(key):
            places[key] = int(match["link"] or 0), int(match["rank"])
    entries = dict(zip(places.values(), for_each(store, read, places), strict=True))
    return {place: entries[place] for place in sorted(entries)}


def gather(
    tensors: Mapping[str, dcp.Chunked],
    entries: Mapping[tuple[int, int], Pickled],
    model: BuiltModel,
    gatherer: StateGatherer,
) -> None:
    """Give the gatherer every share's state, under the first spec whose parameters end where the chunks do.

    `model.spec` is the likeliest, and is tried first.
    """
    expert_links = {link for (link, _), entry in entries.items() if for_experts(entry.value)}
    saved: dict[_RankOptimizer, list[Buffer]] = {}
    for (link, rank, _), buffer in _buffers(tensors).items():
        saved.setdefault(_RankOptimizer(link in expert_links, rank), []).append(buffer)
    for spec in sorted(SPECS, key=lambda spec: (spec.te != model.spec.te, spec.grouped != model.spec.grouped)):
        placed = _place_all(saved, model._replace(spec=spec), apart=bool(expert_links))
        if placed is not None:
            for share, start, bucket in placed:
                gatherer.add(share, start, bucket.roles)
            return
    raise InputError(
        f"Its buckets do not fit this model's parameters at {model.layout}, under either layer spec. Some may be "
        "missing, frozen, in FP8, or held by another kind of module."
    )


def likeliest_spec(args: Mapping[str, Any]) -> LayerSpec:
    return LayerSpec(args.get("transformer_impl") != "local", args.get("moe_grouped_gemm") is not False)


def _buffers(tensors: Mapping[str, dcp.Chunked]) -> dict[tuple[int, ...], Buffer]:
    """The saved buffers, by their optimizer's place in the chain, their rank and their number."""
    buckets: dict[tuple[int, ...], Bucket] = {}
    for key, tensor in tensors.items():
        match = _BUCKET.fullmatch(key)
        if not match or match["role"] not in SUFFIX or len(tensor.shape) != 1:
            raise InputError(f"It holds {key!r}, which is no part of Adam's state.")
        place = tuple(int(number or 0) for number in match.group("link", "rank", "buffer", "bucket"))
        runs = [FlatRun(offsets[0], blob) for offsets, blob in tensor.chunks]
        bucket = buckets.setdefault(place, Bucket(tensor.shape[0], {}))
        bucket.roles[SUFFIX[match["role"]]] = sorted(runs, key=lambda run: run.start)
    grouped: dict[tuple[int, ...], Buffer] = {}
    for place in sorted(buckets):
        grouped.setdefault(place[:-1], []).append(buckets[place])
    return grouped


def _place_all(saved: Mapping[_RankOptimizer, list[Buffer]], model: BuiltModel, apart: bool) -> list[_Placed] | None:
    """Where each share of the model lies. None if the saved buffers are not this model's."""
    placed = []
    left = dict(saved)
    for owner, expected in _expected(model, apart):
        owned = left.pop(owner, [])
        if len(owned) != len(expected):
            return None
        for shares, buffer in zip(expected, owned, strict=True):
            in_buffer = _place(shares, buffer)
            if in_buffer is None:
                return None
            placed += in_buffer
    return None if left else placed


def _expected(model: BuiltModel, apart: bool) -> Iterator[tuple[_RankOptimizer, list[list[Share]]]]:
    """The buffers of each rank's optimizers."""
    for owner, _, chunks in rank_optimizers(model, apart):
        yield owner, buffers(chunks, owner.experts, apart)


def rank_optimizers(model: BuiltModel, apart: bool) -> Iterator[tuple[_RankOptimizer, int, list[Iterator[Share]]]]:
    """Each rank's dense optimizer, then each one of experts if those are `apart`, with its stage and model chunks."""
    layout = model.layout
    stages = model.params.stages(layout)
    grids = [(False, layout.tp, 1)]
    if apart:
        grids.append((True, layout.etp, layout.ep))
    for experts, width, depth in grids:
        places = itertools.product(range(layout.pp), range(depth), range(width))
        for rank, (pp, ep, tp) in enumerate(places):
            chunks = [model.chunk(stage, tp, ep) for stage in stages if stage.pp == pp]
            yield _RankOptimizer(experts, rank), pp, chunks


def _place(shares: Sequence[Share], buffer: Buffer) -> list[_Placed] | None:
    """Where each share lies, or None. Megatron cuts a chunk at both ends of a parameter, which tells specs apart."""
    placed = []
    waiting = deque(shares)
    for bucket in buffer:
        edges: set[int] = set()
        for run in itertools.chain(*bucket.roles.values()):
            edges.update((run.start, run.stop))
        start = 0
        while start < bucket.size:
            if not waiting:
                return None
            share = waiting.popleft()
            if not {start, start + share.size} <= edges:
                return None
            placed.append(_Placed(share, start, bucket))
            start = aligned(start + share.size)
    return None if waiting else placed
