"""A model's parameters as Megatron holds them: each layer's from its blocks, and those at both ends."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

from reshard.blocks.base import Layer
from reshard.blocks.megatron import CORE, MegatronBlock, held, norm
from reshard.blocks.mtp import Mtp
from reshard.blocks.norm import Norm
from reshard.errors import InputError
from reshard.model import Arch
from reshard.sharding import Param as Param
from reshard.sharding import padded, plain

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
FINAL_NORM = "decoder.final_layernorm.weight"


def vocabulary(name: str, arch: Arch, rows: int) -> Param:
    """The embedding or the output layer, with padding up to this many rows."""
    if name == OUTPUT and arch.labels:
        return plain(name, "head", (arch.labels, arch.hidden))
    tensor = "embed" if name == EMBEDDING or arch.tied else "head"
    return Param(name, (padded(tensor, arch.vocab, rows),), (arch.hidden,), "column")


class TransformerLayer:
    """The parameters that all layers of the same blocks have."""

    def __init__(self, blocks: list[MegatronBlock[Any]]) -> None:
        self.blocks, params, before = blocks, [], None
        self.registered: list[str] = []  # the starts of the names, in Megatron's order
        for one in blocks:
            if isinstance(before, Norm):
                fused, own = one.INPUT_NORM
                if not fused:
                    raise InputError(f"Megatron has no norm before {one.block.title}. Use --to hf.")
                params.append(norm(fused, before.name, before.hidden, own))
                self.registered.append(own)
            params += one.params()
            self.registered += one.REGISTERED
            before = one.block
        renamed = {local: key for one in blocks for local, key in one.LOCAL_KEYS.items()}
        self.params = [dataclasses.replace(p, local_key=renamed.get(p.local.name, p.local.name)) for p in params]
        self.expert = [param for one in blocks for param in one.expert_params()]

    @functools.cached_property
    def named(self) -> dict[str, Param]:
        """As rank files name them."""
        named = by_name(self.params)
        return named | {name: param for one in self.blocks for name, param in one.aliases(named).items()}

    @functools.cached_property
    def keyed(self) -> dict[str, Param]:
        """As torch_dist does."""
        return by_key(self.named)


class Params:
    """The parameters of one architecture, in one loader's order."""

    def __init__(self, arch: Arch, loader: str = CORE) -> None:
        self.arch = arch
        self.final_norm = norm(FINAL_NORM, "norm", arch.hidden)
        self.mtp = held(Mtp(arch.hidden), arch).params()
        inner: list[Layer] = [layer[number >= arch.layers :] for number, layer in enumerate(arch.stack)]
        kinds = {layer: TransformerLayer([held(block, arch, loader) for block in layer]) for layer in set(inner)}
        self.layers = [kinds[layer] for layer in inner]
        self.expert = next((layer.expert for layer in self.layers if layer.expert), [])
        blocks = [one for layer in dict.fromkeys(self.layers) for one in layer.blocks]
        self.stackable = len(set(inner[: arch.layers])) <= 1 and all(one.STACKS for one in blocks)
        self.needs_te = next((one.block.title for one in blocks if not one.LOCAL_SPEC), None)

    def layer(self, layer: int) -> list[Param]:
        """A layer's parameters, apart from its routed experts'."""
        return self.layers[layer].params

    def routed(self, layer: int, count: int, fused: bool) -> list[tuple[int, Param]]:
        """The parameters of `count` experts, in the order of the model's release, so that reads either way are long."""
        params = self.expert if self.layers[layer].expert else []
        if fused:
            return [(expert, param) for param in params for expert in range(count)]
        return [(expert, param) for expert in range(count) for param in params]


def by_name(params: Iterable[Param]) -> dict[str, Param]:
    return {name: param for param in params for name in (param.name, param.local_name, param.local_key) if name}


def by_key(named: dict[str, Param]) -> dict[str, Param]:
    together = {name: param for name, param in named.items() if not param.keys_apart}
    return together | {section.name: section for param in named.values() for section in param.apart}


def stored_encodings(arch: Arch, loader: str = CORE) -> dict[str, str]:
    """The logical tensors that Megatron stores in an encoding, each with that one's name."""
    return {
        f"layers.{number}.{strip.tensor}": param.encoding
        for number, layer in enumerate(Params(arch, loader).layers)
        for param in layer.params
        if param.encoding
        for strip in param.strips
    }
