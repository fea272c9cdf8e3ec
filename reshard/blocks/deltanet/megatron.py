"""How Megatron holds a gated DeltaNet."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reshard.blocks import attention
from reshard.blocks.deltanet import DeltaNet
from reshard.blocks.megatron import HybridRole, InputNorm, MegatronBlock, ModuleNames, Support, undivided
from reshard.blocks.parameters import column_weight, norm, row_parallel
from reshard.blocks.saved_args import Fields, SavedArgs, marked_layers, marks_of
from reshard.blocks.settings import Args, Computed, Dimension, UnlessDefault
from reshard.loaders import SWIFT
from reshard.sharding import Param, Rows, Section, joined, plain

HeadRows = dict[str, list[Rows]]  # for each section, the rows of each key head
_VARIANT = attention.variant("gated_delta_net", "gdn", provided=True)
_PATTERN = "linear_attention_freq"
_LETTER = "G"
_QKV = ("query", "key", "value")
_SPEC = (
    "megatron.core.models.gpt.experimental_attention_variant_module_specs."
    "get_transformer_block_with_experimental_attention_variant_spec"
)


class MegatronDeltaNet(MegatronBlock[DeltaNet]):
    SETTINGS = (
        _VARIANT,
        Computed(_PATTERN, "deltanet.layers", "the list of linear layers in layer_types", provided=True, needed=True),
        Dimension("linear_num_key_heads", "deltanet.key_heads", provided=True, needed=True),
        Dimension("linear_num_value_heads", "deltanet.value_heads", provided=True, needed=True),
        Dimension("linear_key_head_dim", "deltanet.key_dim", provided=True, needed=True),
        Dimension("linear_value_head_dim", "deltanet.value_dim", provided=True, needed=True),
        Dimension("linear_conv_kernel_dim", "deltanet.taps", provided=True, needed=True),
        UnlessDefault("linear_attention_output_gate_activation", "deltanet.gate"),
    )
    MODULES = ModuleNames(
        registered=tuple(
            f"self_attention.{start}" for start in ("dt_bias", "A_log", "in_proj", "conv1d", "out_norm", "out_proj")
        ),
        input_norm=InputNorm(te="self_attention.in_proj.layer_norm_weight", local="input_layernorm.weight"),
    )
    HYBRID = HybridRole(_LETTER)
    SUPPORT = Support(local_spec=False, stacked=False)

    def params(self) -> list[Param]:
        block = self.block
        of_core = self.loader != SWIFT
        in_proj = column_weight("self_attention.in_proj", self._sections(self._inputs()), block.hidden)
        channels = self._sections(self._by_section("conv", _QKV))
        out_norm = norm("self_attention.out_norm.weight", "deltanet.norm", block.value_dim)
        if of_core and self.arch.get("norm.zero_centered"):  # it has one switch for all norms, so it adds one here too
            out_norm = dataclasses.replace(out_norm, encoding="minus_one")
        out_shape = (block.hidden, block.value_heads * block.value_dim)
        return [
            dataclasses.replace(in_proj, keys_apart=of_core),
            Param("self_attention.conv1d.weight", channels, (1, block.taps), "column", keys_apart=of_core),
            plain("self_attention.dt_bias", "deltanet.dt_bias", (block.value_heads,), "column"),
            plain("self_attention.A_log", "deltanet.a_log", (block.value_heads,), "column"),
            out_norm,
            *row_parallel("self_attention.out_proj", "deltanet.out", out_shape),
        ]

    def _sections(self, rows: HeadRows) -> tuple[Section, ...]:
        """megatron-core cuts each section by itself. ms-swift keeps a key head's rows together, and cuts the whole."""
        if self.loader != SWIFT:
            return tuple(joined(heads, f".{section}") for section, heads in rows.items())
        by_head: list[Rows] = []
        for head in zip(*rows.values(), strict=True):
            by_head += head
        return (joined(by_head),)

    def _inputs(self) -> HeadRows:
        if not self.block.apart:
            return self._by_head("qkvz", (*_QKV, "z")) | self._by_head("ba", ("beta", "alpha"))
        return {
            **self._by_section("qkv", _QKV),
            **self._by_section("z", ("z",)),
            **self._by_section("b", ("beta",)),
            **self._by_section("a", ("alpha",)),
        }

    def _by_section(self, tensor: str, sections: tuple[str, ...]) -> HeadRows:
        """The rows of a tensor that has each of these sections whole, one after another."""
        rows: HeadRows = {section: [] for section in sections}
        first = 0
        for section in sections:
            size = self._head_size(section)
            for _ in range(self.block.key_heads):
                rows[section].append(Rows(f"deltanet.{tensor}", first, size))
                first += size
        return rows

    def _by_head(self, tensor: str, sections: tuple[str, ...]) -> HeadRows:
        """The rows of a tensor that has all of these sections for one key head, and then for the next."""
        rows: HeadRows = {section: [] for section in sections}
        first = 0
        for _ in range(self.block.key_heads):
            for section in sections:
                size = self._head_size(section)
                rows[section].append(Rows(f"deltanet.{tensor}", first, size))
                first += size
        return rows

    def _head_size(self, section: str) -> int:
        """How many of a section's rows go with one key head."""
        block = self.block
        value_heads = block.value_heads // block.key_heads
        if section in ("query", "key"):
            return block.key_dim
        if section in ("value", "z"):
            return value_heads * block.value_dim
        return value_heads

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"key heads of the gated DeltaNet": self.block.key_heads})

    def computed_args(self) -> Args:
        return {_PATTERN: marks_of(self.block.layers, self.arch.layers)}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        layers = _linear_layers(saved)
        return _VARIANT.matches(saved) if layers is None else bool(layers)

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        layers = _linear_layers(saved)
        if layers is not None:
            yield "deltanet.layers", layers

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        if not _VARIANT.matches(SavedArgs(args)):
            return {}
        return super().provider(args) | {
            "transformer_layer_spec": {"_target_": _SPEC, "_call_": False},
            "hetereogenous_dist_checkpoint": True,
        }


def _linear_layers(saved: SavedArgs) -> tuple[int, ...] | None:
    """The layers that have a DeltaNet. None if the arguments do not say."""
    if saved.letters:
        return saved.lettered(_LETTER)
    if not saved.layers or _VARIANT.argument not in saved:
        return None
    if not _VARIANT.matches(saved):
        return ()
    marks = saved.pattern(_PATTERN, saved.layers)
    if marks is None:
        return None
    if isinstance(marks, int):  # each period ends with a layer of attention
        marks = [(layer + 1) % marks for layer in range(saved.layers)]
    return marked_layers(marks)


MEGATRON = MegatronDeltaNet
