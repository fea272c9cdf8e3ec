"""The shares of each rank of a job, in the order in which Megatron registers its parameters."""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

from reshard.blocks.mtp.megatron import INNER_LAYERS
from reshard.encodings.base import ArrayHeader
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.shares import Share
from reshard.formats.megatron.params import EMBEDDING, EXPERTS, OUTPUT, OUTPUT_BIAS, Param, Params, Site, vocabulary
from reshard.formats.megatron.towers.tower import Tower
from reshard.layout import Layout, Stage


class LayerSpec(NamedTuple):
    te: bool
    grouped: bool


SPECS = (LayerSpec(True, True), LayerSpec(True, False), LayerSpec(False, False))


class BufferOwner(NamedTuple):
    """Whose buffers some are: one rank's optimizer of its dense parameters, or of its experts."""

    experts: bool
    rank: int  # among the model-parallel ranks


class RankOptimizer(NamedTuple):
    owner: BufferOwner
    pp: int
    chunks: list[Iterator[Share]]  # all the rank's shares of each virtual stage. Each can be walked once


class BuiltModel(NamedTuple):
    """The model as the saving job built it."""

    params: Params
    layout: Layout
    vocab_rows: int
    weights: Mapping[str, ArrayHeader]
    spec: LayerSpec
    trained: Callable[[str], bool]
    elsewhere: Container[str] = ()  # the weights of another optimizer, which has buffers of its own

    def optimizers(self, apart: bool) -> Iterator[RankOptimizer]:
        """Each rank's dense optimizer, and then each one of experts if those are `apart`."""
        yield from self._optimizers(experts=False, ep_size=1, tp_size=self.layout.tp)
        if apart:
            yield from self._optimizers(experts=True, ep_size=self.layout.ep, tp_size=self.layout.etp)

    def _optimizers(self, experts: bool, ep_size: int, tp_size: int) -> Iterator[RankOptimizer]:
        stages = self.params.stages(self.layout)
        places = itertools.product(range(self.layout.pp), range(ep_size), range(tp_size))
        for rank, (pp, ep, tp) in enumerate(places):
            chunks = [self._chunk(stage, tp, ep) for stage in stages if stage.pp == pp]
            yield RankOptimizer(BufferOwner(experts, rank), pp, chunks)

    def _chunk(self, stage: Stage, tp: int, ep: int) -> Iterator[Share]:
        """One rank's shares of one stage, in the order in which Megatron registers them."""
        arch = self.params.arch
        final = self.params.final if self.params.has_final(stage) else []
        output_biases = [param for param in final if param.name == OUTPUT_BIAS]
        final = [param for param in final if param.name != OUTPUT_BIAS]
        if stage.embedding or stage.mtp:
            embedding = vocabulary(EMBEDDING, arch, self.vocab_rows, self.weights)
            yield from self._outside_layers([embedding, *self.params.first], tp)
        # The decoder's own parameters come before those of its modules.
        yield from self._outside_layers([param for param in final if param.name.count(".") == 1], tp)
        for number in stage.layers:
            yield from self._layer(f"decoder.layers.{number}.", self.params.decoder[number], tp, ep)
        yield from self._outside_layers([param for param in final if param.name.count(".") > 1], tp)
        if stage.mtp:
            for number, (outer, *_) in enumerate(self.params.mtp):
                yield from self._layer(f"mtp.layers.{number}.", outer, tp, ep)
        if stage.output and not (arch.tied and stage.embedding):
            yield from self._outside_layers([vocabulary(OUTPUT, arch, self.vocab_rows, self.weights)], tp)
        yield from self._outside_layers(output_biases, tp)

    def tower(self, tp: int) -> Iterator[Share]:
        """One rank's shares of what lies outside the language model, in no order that can be relied on."""
        for key, param, logical in Tower(self.params, self.layout.tp).parameters():
            yield self._share(key, param, logical, tp, self.layout.tp)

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


def likeliest_spec(args: Mapping[str, Any]) -> LayerSpec:
    return LayerSpec(args.get("transformer_impl") != "local", args.get("moe_grouped_gemm") is not False)
