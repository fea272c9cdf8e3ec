"""The order in which Megatron's GPTModel registers a rank's parameters. It decides their places in the buffers."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from reshard.errors import InputError
from reshard.formats.megatron.optimizer.roles import trained
from reshard.formats.megatron.optimizer.shares import Share
from reshard.formats.megatron.params import EMBEDDING, OUTPUT, Param, Params, vocabulary
from reshard.formats.stored import Stored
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

    def chunk(self, stage: Stage, tp: int, ep: int) -> Iterator[Share]:
        arch = self.params.arch
        if stage.embedding or stage.mtp:
            yield self._share("", vocabulary(EMBEDDING, arch, self.vocab_rows), "", tp, self.layout.tp)
        for layer in stage.layers:
            yield from self._layer(f"decoder.layers.{layer}.", layer, tp, ep)
        if arch.layers - 1 in stage.layers if arch.mtp_layers else stage.output:
            yield self._share("", self.params.final_norm, "", tp, self.layout.tp)
        for number in range(arch.mtp_layers * stage.mtp):
            key, layer = f"mtp.layers.{number}.", arch.layers + number
            *before, norm = (self._share(key, p, f"layers.{layer}.", tp, self.layout.tp) for p in self.params.mtp)
            yield from (*before, *self._layer(f"{key}transformer_layer.", layer, tp, ep), norm)
        if stage.output and not (arch.tied and stage.embedding):
            yield self._share("", vocabulary(OUTPUT, arch, self.vocab_rows), "", tp, self.layout.tp)

    def _layer(self, key: str, layer: int, tp: int, ep: int) -> Iterator[Share]:
        held = self.params.layers[layer]
        left = [param if self.spec.te else param.local for param in held.params if trained(param.name)]
        for start in held.registered:
            if start == "mlp.experts.":
                yield from self._experts(key, layer, tp % self.layout.etp, ep)
            for param in [param for param in left if param.name.startswith(start)]:
                left.remove(param)
                yield self._share(key, param, f"layers.{layer}.", tp, self.layout.tp)
        if left:
            raise InputError(f"reshard does not know where in its buffers Megatron puts {key}{left[0].name}.")

    def _experts(self, key: str, layer: int, etp: int, ep: int) -> Iterator[Share]:
        count = self.params.arch.experts // self.layout.ep
        held = [(expert, param) for expert in range(ep * count, (ep + 1) * count) for param in self.params.expert]
        if self.spec.grouped:
            held.sort(key=lambda pair: pair[1].name.startswith("linear_fc2"))
        for expert, param in held:
            logical = f"layers.{layer}.experts.{expert}."
            yield self._share(f"{key}mlp.experts.{expert}.", param, logical, etp, self.layout.etp)

    def _share(self, key: str, param: Param, logical: str, rank: int, ranks: int) -> Share:
        # A dropped MTP layer has no weights to ask.
        dtype = self.weights.get(logical + param.strips[0].tensor, self.weights["embed"]).dtype
        pieces = param.pieces(logical, param.windows(rank, ranks))
        return Share(key + param.name, param.shard_shape(ranks), dtype, pieces)
