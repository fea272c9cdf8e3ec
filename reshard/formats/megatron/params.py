"""A model's parameters as Megatron holds them: each layer's from its blocks, and those at both ends."""

import dataclasses
import functools
import re
from collections.abc import Container, Iterable, Iterator
from typing import Any, NamedTuple

from reshard.blocks.base import Block, Layer
from reshard.blocks.megatron import MegatronBlock, megatron_block, megatron_blocks
from reshard.blocks.mtp.megatron import INNER_LAYERS
from reshard.blocks.norm import Norm
from reshard.blocks.parameters import norm
from reshard.checkpoint.run_state import PADDING_ROWS
from reshard.errors import InputError
from reshard.layout import Layout, Stage
from reshard.loaders import LOADERS, USUAL, Build
from reshard.model import Arch
from reshard.pieces import PADDING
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


def vocabulary(name: str, arch: Arch, rows: int, held: Container[str] | None = ()) -> Param:
    """The embedding or the output layer, with padding up to this many rows.

    The padding is a tensor of its own if it is among the tensors that are `held`. A reader gives None, to find it.
    """
    if name == OUTPUT and arch.labels:
        return plain(name, "head", (arch.labels, arch.hidden))
    tensor = "embed" if name == EMBEDDING or arch.tied else "head"
    rest = tensor + PADDING_ROWS
    if held is not None and rest not in held:
        rest = PADDING
    return Param(name, (padded(tensor, arch.vocab, rows, rest),), (arch.hidden,), "column")


def _as_norm(param: Param, arch: Arch) -> list[Param]:
    """A norm's weight, as the model's switches for all its norms make it: stored minus one, or with a bias."""
    weight = param
    if arch.get("norm.minus_one"):
        weight = dataclasses.replace(param, encoding="minus_one")
    if not arch.get("norm.bias"):
        return [weight]
    bias = Param(
        _bias_name(param.name),
        param.suffixed(".bias").sections,
        (),
        param.parallel,
        local_name=_bias_name(param.local_name),
        local_key=_bias_name(param.local_key),
    )
    return [weight, bias]


def _bias_name(weight: str) -> str:
    return re.sub("weight$", "bias", weight)


class TransformerLayer:
    """The parameters that all of Megatron's layers of the same blocks have."""

    def __init__(self, blocks: list[MegatronBlock[Any]]) -> None:
        self.blocks = blocks
        self.letter = next((block.letter() for block in blocks if block.letter()), "")  # in a hybrid model's pattern
        self.inner = "".join(dict.fromkeys(block.MODULES.inner for block in blocks))  # where a wrapper holds the rest
        self.registered: list[str] = []  # the starts of the names, in Megatron's order
        params: list[Param] = []
        before = None
        for block in blocks:
            params += self._register(block, before)
            before = block.block
        self.registered.sort(key=lambda start: not start.startswith(self.inner))  # a wrapper's own come last
        for block in blocks:
            params = block.amend(params)
        self.params = self._with_norms(self._with_local_keys(params))
        self.expert = [param for block in blocks for param in block.expert_params()]

    def _register(self, block: MegatronBlock[Any], before: Block | None) -> list[Param]:
        """Note a block's modules, and return its parameters. Megatron fuses a norm into the block that follows it."""
        params = block.params()
        starts = list(block.MODULES.registered)
        if isinstance(before, Norm):
            if not block.MODULES.input_norm:
                raise InputError(f"Megatron has no norm before {block.block.title}. Use --to hf.")
            fused, module = block.MODULES.input_norm
            params = [norm(fused, before.name, before.hidden, module), *params]
            starts = [module.removesuffix("weight"), *starts]
        if self.inner and not block.MODULES.inner:
            params = [param.renamed(self.inner + param.name) for param in params]
            starts = [self.inner + start for start in starts]
        self.registered += starts
        return params

    def _with_local_keys(self, params: list[Param]) -> list[Param]:
        """Give each the key that torch_dist has for it under the local spec."""
        keys: dict[str, str] = {}
        for block in self.blocks:
            keys.update(block.MODULES.local_keys)
        return [dataclasses.replace(param, local_key=keys.get(param.local.name, param.local.name)) for param in params]

    def _with_norms(self, params: list[Param]) -> list[Param]:
        """Apply the model's switches for all its norms."""
        norms = set()
        for block in self.blocks:
            norms |= {weight.name for weight in block.block.weights() if weight.norm}
        switched = []
        for param in params:
            if param.strips[0].tensor in norms:
                switched += _as_norm(param, self.blocks[0].arch)
            else:
                switched.append(param)
        return switched

    @functools.cached_property
    def named(self) -> dict[str, Param]:
        """The parameters by every name that rank files may give them."""
        named = by_name(self.params)
        aliases: dict[str, Param] = {}
        for block in self.blocks:
            aliases.update(block.aliases(named))
        return named | aliases

    @functools.cached_property
    def keyed(self) -> dict[str, Param]:
        """The parameters by their keys in torch_dist."""
        return by_key(self.named)

    def stateful_modules(self) -> list[str]:
        """The modules with no parameter, whose _extra_state a rank file holds. One that wraps another has none."""
        stateless = {module for block in self.blocks for module in block.MODULES.stateless}
        stateful = [module for block in self.blocks for module in block.MODULES.stateful]
        modules = [self.inner + module for module in stateful if module not in stateless]
        return [module for module in modules if not any(other.startswith(f"{module}.") for other in modules)]

    def routed(self, count: int, fused: bool) -> list[tuple[int, Param]]:
        """The parameters of `count` experts, in the order of the model's release, so that reads either way are long."""
        if fused:
            return [(expert, param) for param in self.expert for expert in range(count)]
        return [(expert, param) for expert in range(count) for param in self.expert]


class Site(NamedTuple):
    """One of Megatron's layers."""

    layer: int  # the logical one that it is all or half of
    module: TransformerLayer

    @property
    def logical(self) -> str:
        return f"layers.{self.layer}."


class Params:
    """The parameters of one architecture, as one loader builds it."""

    def __init__(self, arch: Arch, build: Build = USUAL) -> None:
        self.arch = arch
        self.build = build
        self.blocks = megatron_blocks(arch, build)
        self.first = [param for block in self.blocks for param in block.first_params()]
        self.final = self._final_params()
        self._built: dict[Layer, TransformerLayer] = {}  # equal layers share one
        layers = functools.cache(self._layers)
        paired = build.hybrid and not any(block.HYBRID.unpaired for block in self.blocks)
        self.decoder: list[Site] = []
        for number, layer in enumerate(arch.stack[: arch.layers]):
            self.decoder += [Site(number, part) for part in layers(layer, paired)]
        self.mtp: list[list[Site]] = []  # of each MTP layer: what lies around its inner layers, then those
        for number, layer in enumerate(arch.stack[arch.layers :], arch.layers):
            parts = [self._layer(layer[:1]), *layers(layer[1:], build.hybrid)]
            self.mtp.append([Site(number, part) for part in parts])
        self.listed = (build.lists_layers or LOADERS[build.loader].lists_layers) and bool(arch.moe_layers)
        self.stackable = self._is_stackable()
        self.needs_te = self._what_needs_te()

    def _final_params(self) -> list[Param]:
        """Those after the last layer, but for the output layer's weight."""
        arch = self.arch
        of_blocks = [param for block in self.blocks for param in block.final_params()]
        final = list(by_name(of_blocks).values())
        if arch.final_norm:
            final_norm = norm(HYBRID_FINAL_NORM if self.build.hybrid else FINAL_NORM, "norm", arch.hidden)
            if arch.get("norm.plain_final"):  # megatron-core has one switch for all norms
                final_norm = dataclasses.replace(final_norm, encoding="minus_one")
            final += _as_norm(final_norm, arch)
        if arch.head_bias:
            final.append(plain(OUTPUT_BIAS, "head.bias", (arch.labels,)))
        return final

    def _layer(self, layer: Layer) -> TransformerLayer:
        if layer not in self._built:
            self._built[layer] = TransformerLayer([megatron_block(block, self.arch, self.build) for block in layer])
        return self._built[layer]

    def _layers(self, layer: Layer, apart: bool) -> list[TransformerLayer]:
        """Megatron's layers for a logical one. If `apart`, each has one block with a letter, as in a hybrid model."""
        parts: list[list[Block]] = [[]]
        has_letter = False
        for block in layer:
            in_megatron = megatron_block(block, self.arch, self.build)
            if apart and has_letter and (in_megatron.HYBRID.leads or in_megatron.letter()):
                parts.append([])
                has_letter = False
            parts[-1].append(in_megatron.block)
            if in_megatron.letter():
                has_letter = True
        return [self._layer(tuple(part)) for part in parts]

    def _is_stackable(self) -> bool:
        """Whether torch_dist can hold each parameter of all the layers in one array."""
        if self.build.hybrid or not all(block.SUPPORT.stacked for block in self.blocks):
            return False
        shapes = {tuple((param.name, param.shape) for param in site.module.params) for site in self.decoder}
        return len(shapes) <= 1 or any(block.SUPPORT.stacked_unlike for block in self.blocks)

    def _what_needs_te(self) -> str | None:
        """For a message: what Megatron builds only with Transformer Engine, if anything."""
        for block in self.blocks:
            if not block.SUPPORT.local_spec:
                return str(block.block.title)
        return "a hybrid model" if self.build.hybrid else None

    def stages(self, layout: Layout) -> list[Stage]:
        return layout.stages(len(self.decoder), len(self.mtp))

    def has_final(self, stage: Stage) -> bool:
        """Whether a stage has the final norm. With MTP, a GPTModel's stays with the last layer, wherever that is."""
        if self.mtp and not self.build.hybrid:
            return len(self.decoder) - 1 in stage.layers
        return stage.output

    def mtp_sites(self, module: str = OLD_MTP_MODULE) -> Iterator[tuple[str, Site]]:
        """The layers of MTP, each with the prefix of its keys."""
        for number, (outer, *inner) in enumerate(self.mtp):
            yield f"mtp.layers.{number}.", outer
            for i, site in enumerate(inner):
                within = f"{NEW_MTP_MODULE}.layers.{i}" if self.build.hybrid else module
                yield f"mtp.layers.{number}.{within}.", site

    def sites(self) -> Iterator[tuple[str, Site]]:
        """Every layer, with the prefix of its keys."""
        for number, site in enumerate(self.decoder):
            yield f"decoder.layers.{number}.", site
        yield from self.mtp_sites()

    @functools.cached_property
    def holders(self) -> dict[str, list[Site]]:
        """For each key within a layer, and for the experts, the layers that a stacked array holds."""
        holders: dict[str, list[Site]] = {}
        for site in self.decoder:
            keys = list(site.module.keyed)
            if site.module.expert:
                keys.append(EXPERTS)
            for key in keys:
                holders.setdefault(key, []).append(site)
        return holders

    def encodings(self) -> dict[str, str]:
        """The logical tensors that Megatron stores in an encoding, each with that one's name."""
        encodings = _encodings("", self.final)
        for _, site in self.sites():
            encodings |= _encodings(site.logical, site.module.params)
        return encodings


def _encodings(prefix: str, params: Iterable[Param]) -> dict[str, str]:
    encodings: dict[str, str] = {}
    for param in params:
        if param.encoding:
            encodings |= {prefix + strip.tensor: param.encoding for strip in param.strips}
    return encodings


def by_name(params: Iterable[Param]) -> dict[str, Param]:
    """The parameters under their names in both layer specs."""
    named = {}
    for param in params:
        for name in (param.name, param.local_name, param.local_key):
            if name:
                named[name] = param
    return named


def by_key(named: dict[str, Param]) -> dict[str, Param]:
    """The parameters under their keys in torch_dist, which has some of them a section at a time."""
    keyed = {param.key or name: param for name, param in named.items() if not param.keys_apart}
    for param in named.values():
        keyed |= {section.name: section for section in param.apart}
    return keyed
