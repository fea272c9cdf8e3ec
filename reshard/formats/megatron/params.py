"""A model's parameters as Megatron holds them: each layer's from its blocks, and those at both ends."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from reshard.blocks.base import Layer
from reshard.blocks.megatron import MegatronBlock, megatron_block, megatron_blocks
from reshard.blocks.mtp.megatron import INNER_LAYERS
from reshard.blocks.norm import Norm
from reshard.blocks.parameters import norm
from reshard.errors import InputError
from reshard.layout import Layout, Stage
from reshard.loaders import LOADERS, USUAL, Build
from reshard.model import Arch
from reshard.sharding import Param as Param
from reshard.sharding import padded, plain

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
OUTPUT_BIAS = "output_layer.bias"
FINAL_NORM = "decoder.final_layernorm.weight"
HYBRID_FINAL_NORM = "decoder.final_norm.weight"
OLD_MTP_MODULE = "transformer_layer"
NEW_MTP_MODULE = INNER_LAYERS.rstrip(".")
EXPERTS = "mlp.experts."


def vocabulary(name: str, arch: Arch, rows: int) -> Param:
    """The embedding or the output layer, with padding up to this many rows."""
    if name == OUTPUT and arch.labels:
        return plain(name, "head", (arch.labels, arch.hidden))
    tensor = "embed" if name == EMBEDDING or arch.tied else "head"
    return Param(name, (padded(tensor, arch.vocab, rows),), (arch.hidden,), "column")


def _as_norm(param: Param, arch: Arch) -> list[Param]:
    """With what the model's switches for all its norms make of it."""
    weight = dataclasses.replace(param, encoding="minus_one") if arch.get("norm.minus_one") else param
    name, local, key = (re.sub("weight$", "bias", name) for name in (param.name, param.local_name, param.local_key))
    bias = Param(name, param.suffixed(".bias").sections, (), param.parallel, local_name=local, local_key=key)
    return [weight, bias] if arch.get("norm.bias") else [weight]


class TransformerLayer:
    """The parameters that all of Megatron's layers of the same blocks have."""

    def __init__(self, blocks: list[MegatronBlock[Any]]) -> None:
        self.blocks = blocks
        params = []
        before = None
        self.letter = next((one.letter() for one in blocks if one.letter()), "")
        self.inner = "".join(dict.fromkeys(one.MODULES.inner for one in blocks))
        self.registered: list[str] = []  # the starts of the names, in Megatron's order
        for one in blocks:
            own = one.params()
            starts = list(one.MODULES.registered)
            if isinstance(before, Norm):
                if not one.MODULES.input_norm:
                    raise InputError(f"Megatron has no norm before {one.block.title}. Use --to hf.")
                fused, module = one.MODULES.input_norm
                own = [norm(fused, before.name, before.hidden, module), *own]
                starts = [module.removesuffix("weight"), *starts]
            inner = "" if one.MODULES.inner else self.inner
            params += [param.renamed(inner + param.name) for param in own] if inner else own
            self.registered += [inner + start for start in starts]
            before = one.block
        self.registered.sort(key=lambda start: not start.startswith(self.inner))  # a wrapper's own come last
        for one in blocks:
            params = one.amend(params)
        renamed = {local: key for one in blocks for local, key in one.MODULES.local_keys.items()}
        params = [dataclasses.replace(p, local_key=renamed.get(p.local.name, p.local.name)) for p in params]
        norms = {weight.name for one in blocks for weight in one.block.weights() if weight.norm}
        self.params = [
            part for p in params for part in (_as_norm(p, blocks[0].arch) if p.strips[0].tensor in norms else [p])
        ]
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

    def stateful_modules(self) -> list[str]:
        """Those with no parameter, whose _extra_state a rank file holds. One that wraps another has none."""
        modules = [self.inner + module for one in self.blocks for module in one.MODULES.stateful]
        return [module for module in modules if not any(other.startswith(f"{module}.") for other in modules)]

    def routed(self, count: int, fused: bool) -> list[tuple[int, Param]]:
        """The parameters of `count` experts, in the order of the model's release, so that reads either way are long."""
        if fused:
            return [(expert, param) for param in self.expert for expert in range(count)]
        return [(expert, param) for expert in range(count) for param in self.expert]


class Site(NamedTuple):
    """One of Megatron's layers."""

    layer: int  # the logical one that it is all or half of
    held: TransformerLayer

    @property
    def logical(self) -> str:
        return f"layers.{self.layer}."


class Params:
    """The parameters of one architecture, as one loader builds it."""

    def __init__(self, arch: Arch, build: Build = USUAL) -> None:
        self.arch = arch
        self.build = build
        self.blocks = megatron_blocks(arch, build)
        final_norm = norm(HYBRID_FINAL_NORM if build.hybrid else FINAL_NORM, "norm", arch.hidden)
        if arch.get("norm.plain_final"):  # megatron-core has one switch for all norms
            final_norm = dataclasses.replace(final_norm, encoding="minus_one")
        self.final = [*by_name(p for one in self.blocks for p in one.final_params()).values()]
        self.final += _as_norm(final_norm, arch) * arch.final_norm
        self.final += [plain(OUTPUT_BIAS, "head.bias", (arch.labels,))] * arch.head_bias
        self.first = [param for one in self.blocks for param in one.first_params()]
        self._paired = build.hybrid and not any(one.HYBRID.unpaired for one in self.blocks)
        built = functools.cache(lambda layer: TransformerLayer([megatron_block(block, arch, build) for block in layer]))
        split = functools.cache(lambda layer, apart: [built(part) for part in self._parts(layer, apart)])
        decoder = arch.stack[: arch.layers]
        mtp = arch.stack[arch.layers :]
        self.decoder = [Site(n, part) for n, layer in enumerate(decoder) for part in split(layer, self._paired)]
        # Of each MTP layer: what lies around its inner layers, then those.
        self.mtp = [
            [Site(n, part) for part in (built(layer[:1]), *split(layer[1:], build.hybrid))]
            for n, layer in enumerate(mtp, arch.layers)
        ]
        shapes = {tuple((param.name, param.shape) for param in site.held.params) for site in self.decoder}
        alike = len(shapes) <= 1 or any(one.SUPPORT.stacked_unlike for one in self.blocks)
        self.listed = LOADERS[build.loader].lists_layers and bool(arch.moe_layers)
        self.stackable = alike and not build.hybrid and all(one.SUPPORT.stacked for one in self.blocks)
        self.needs_te = next((one.block.title for one in self.blocks if not one.SUPPORT.local_spec), None)
        self.needs_te = self.needs_te or ("a hybrid model" if build.hybrid else None)

    def _parts(self, layer: Layer, apart: bool) -> list[Layer]:
        """A hybrid model's layer has one block with a letter."""
        parts = [layer[:0]]
        lettered = False
        for one in (megatron_block(block, self.arch, self.build) for block in layer):
            if apart and lettered and (one.HYBRID.leads or one.letter()):
                parts = [*parts, ()]
                lettered = False
            parts[-1] = (*parts[-1], one.block)
            lettered = lettered or bool(one.letter())
        return parts

    def stages(self, layout: Layout) -> list[Stage]:
        return layout.stages(len(self.decoder), len(self.mtp))

    def has_final(self, stage: Stage) -> bool:
        """With MTP, a GPTModel's final norm stays with the last layer, which may be before the last stage."""
        return len(self.decoder) - 1 in stage.layers if self.mtp and not self.build.hybrid else stage.output

    def mtp_sites(self, module: str = OLD_MTP_MODULE) -> Iterator[tuple[str, Site]]:
        """Each with the prefix of its keys."""
        for number, (outer, *inner) in enumerate(self.mtp):
            yield f"mtp.layers.{number}.", outer
            for i, site in enumerate(inner):
                within = f"{NEW_MTP_MODULE}.layers.{i}" if self.build.hybrid else module
                yield f"mtp.layers.{number}.{within}.", site

    def sites(self) -> Iterator[tuple[str, Site]]:
        yield from ((f"decoder.layers.{number}.", site) for number, site in enumerate(self.decoder))
        yield from self.mtp_sites()

    @functools.cached_property
    def holders(self) -> dict[str, list[Site]]:
        """For each key within a layer, and for the experts, the layers that a stacked array holds."""
        holders: dict[str, list[Site]] = {}
        for site in self.decoder:
            keys = list(site.held.keyed)
            if site.held.expert:
                keys.append(EXPERTS)
            for key in keys:
                holders.setdefault(key, []).append(site)
        return holders

    def encodings(self) -> dict[str, str]:
        """The logical tensors that Megatron stores in an encoding, each with that one's name."""
        held = [("", self.final), *((site.logical, site.held.params) for _, site in self.sites())]
        return {at + s.tensor: p.encoding for at, params in held for p in params if p.encoding for s in p.strips}


def by_name(params: Iterable[Param]) -> dict[str, Param]:
    return {name: param for param in params for name in (param.name, param.local_name, param.local_key) if name}


def by_key(named: dict[str, Param]) -> dict[str, Param]:
    together = {param.key or name: param for name, param in named.items() if not param.keys_apart}
    return together | {section.name: section for param in named.values() for section in param.apart}
