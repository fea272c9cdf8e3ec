"""The order in which Megatron registers a rank's parameters. It decides their places in the buffers."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from reshard.blocks.mtp.megatron import INNER_LAYERS
from reshard.checkpoint.tensors import Stored
from reshard.errors import InputError
from reshard.formats.megatron.optimizer.shares import Share
from reshard.formats.megatron.params import EMBEDDING, EXPERTS, OUTPUT, OUTPUT_BIAS, Param, Params, Site, vocabulary
from reshard.layout import Layout, Stage


class Spec(NamedTuple):
    te: bool
    grouped: bool


SPECS = (Spec(True, True), Spec(True, False), Spec(False, False))


class Model(NamedTuple):
    """The model as the saving job built it."""

    params: Params
    layout: Layout
    vocab_rows: int
    weights: Mapping[str, Stored]
    spec: Spec
    trained: Callable[[str], bool]

    def chunk(self, stage: Stage, tp: int, ep: int) -> Iterator[Share]:
        arch = self.params.arch
        if stage.embedding or stage.mtp:
            yield self._share("", vocabulary(EMBEDDING, arch, self.vocab_rows), "", tp, self.layout.tp)
            yield from (self._share("", param, "", tp, self.layout.tp) for param in self.params.first)
        final = self.params.final if self.params.has_final(stage) else []
        final, biases = ([p for p in final if (p.name == OUTPUT_BIAS) == last] for last in (False, True))
        # The decoder's own parameters come before those of its modules.
        yield from (self._share("", p, "", tp, self.layout.tp) for p in final if p.name.count(".") == 1)
        for number in stage.layers:
            yield from self._layer(f"decoder.layers.{number}.", self.params.decoder[number], tp, ep)
        yield from (self._share("", p, "", tp, self.layout.tp) for p in final if p.name.count(".") > 1)
        for number, (outer, *_) in enumerate(self.params.mtp if stage.mtp else ()):
            yield from self._layer(f"mtp.layers.{number}.", outer, tp, ep)
        if stage.output and not (arch.tied and stage.embedding):
            yield self._share("", vocabulary(OUTPUT, arch, self.vocab_rows), "", tp, self.layout.tp)
        yield from (self._share("", p, "", tp, self.layout.tp) for p in biases)

    def _layer(self, key: str, site: Site, tp: int, ep: int) -> Iterator[Share]:
        left = [param if self.spec.te else param.local for param in site.module.params if self.trained(param.name)]
        for start in site.module.registered:
            if start == site.module.inner + EXPERTS:
                yield from self._experts(key + start, site, tp % self.layout.etp, ep)
            for prefix, inner in self.params.mtp_sites() if start == INNER_LAYERS else ():
                if inner.layer == site.layer and inner is not site:
                    yield from self._layer(prefix, inner, tp, ep)
            for param in [param for param in left if param.name.startswith(start)]:
                left.remove(param)
                yield self._share(key, param, site.logical, tp, self.layout.tp)
        if left:
            raise InputError(f"reshard does not know where in its buffers Megatron puts {key}{left[0].name}.")

    def _experts(self, key: str, site: Site, etp: int, ep: int) -> Iterator[Share]:
        count = self.params.arch.experts // self.layout.ep
        held = [(ep * count + local, param) for local, param in site.module.routed(count, fused=False)]
        if self.spec.grouped:
            held.sort(key=lambda pair: pair[1].name.startswith("linear_fc2"))
        for expert, param in held:
            yield self._share(f"{key}{expert}.", param, f"{site.logical}experts.{expert}.", etp, self.layout.etp)

    def _share(self, key: str, param: Param, logical: str, rank: int, ranks: int) -> Share:
        # A dropped MTP layer has no weights to ask.
        dtype = self.weights.get(logical + param.strips[0].tensor, self.weights["embed"]).dtype
        pieces = param.pieces(logical, param.windows(rank, ranks))
        return Share(key + param.name, param.shard_shape(ranks), dtype, pieces)
