"""How Megatron holds a gated DeltaNet."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

from reshard.blocks.deltanet import DeltaNet
from reshard.blocks.megatron import Args, MegatronBlock, column_parallel, given, norm, row_parallel
from reshard.blocks.saved_args import MAX_LAYERS, Fields, SavedArgs
from reshard.loaders import SWIFT
from reshard.sharding import Param, Section, joined, plain

Runs = dict[str, list[tuple[str, int, int]]]  # for each section, the rows of each key head
_VARIANT = "experimental_attention_variant"
_CHOICES = ("gated_delta_net", "gdn")
_SIZES = {
    "key_heads": "linear_num_key_heads",
    "value_heads": "linear_num_value_heads",
    "key_dim": "linear_key_head_dim",
    "value_dim": "linear_value_head_dim",
    "taps": "linear_conv_kernel_dim",
}
_SPEC = "megatron.core.models.gpt.experimental_attention_variant_module_specs."


class Megatron(MegatronBlock[DeltaNet]):
    REGISTERED = tuple(f"self_attention.{x}" for x in ("dt_bias", "A_log", "in_proj", "conv1d", "out_norm", "out_proj"))
    INPUT_NORM = ("self_attention.in_proj.layer_norm_weight", "input_layernorm.weight")
    LOCAL_SPEC = STACKS = False
    LETTER = "G"
    SETTINGS: ClassVar = {"gate": "linear_attention_output_gate_activation"}
    VARIANTS: ClassVar = {_VARIANT: _CHOICES}
    NAMES: ClassVar = {
        "deltanet.layers": ("the list of linear layers in layer_types", "linear_attention_freq"),
        **{f"deltanet.{field}": (name, name) for field, name in _SIZES.items()},
    }

    def params(self) -> list[Param]:
        block = self.block
        apart = self.loader != SWIFT
        (in_proj,) = column_parallel("self_attention.in_proj", self._sections(self._inputs()), block.hidden)
        channels = self._sections(self._runs("conv", "query key value"))
        conv = Param("self_attention.conv1d.weight", channels, (1, block.taps), "column")
        # megatron-core has one switch for all norms, so it adds one to this weight too.
        shifted = "minus_one" if apart and self.arch.get("norm.zero_centered") else ""
        out_norm = norm("self_attention.out_norm.weight", "deltanet.norm", block.value_dim)
        values = block.value_heads * block.value_dim
        return [
            *(dataclasses.replace(param, keys_apart=apart) for param in (in_proj, conv)),
            plain("self_attention.dt_bias", "deltanet.dt_bias", (block.value_heads,), "column"),
            plain("self_attention.A_log", "deltanet.a_log", (block.value_heads,), "column"),
            dataclasses.replace(out_norm, encoding=shifted),
            *row_parallel("self_attention.out_proj", "deltanet.out", (block.hidden, values)),
        ]

    def _sections(self, runs: Runs) -> tuple[Section, ...]:
        """megatron-core cuts each section by itself. ms-swift keeps a key head's rows together, and cuts the whole."""
        if self.loader == SWIFT:
            return (joined(run for head in zip(*runs.values(), strict=True) for run in head),)
        return tuple(joined(heads, f".{name}") for name, heads in runs.items())

    def _inputs(self) -> Runs:
        if self.block.apart:
            own = self._runs("z", "z") | self._runs("b", "beta") | self._runs("a", "alpha")
            return self._runs("qkv", "query key value") | own
        return self._runs("qkvz", "query key value z", by_head=True) | self._runs("ba", "beta alpha", by_head=True)

    def _runs(self, tensor: str, sections: str, by_head: bool = False) -> Runs:
        """The tensor has these sections one after another: within each key head, or else each of them whole."""
        block = self.block
        runs = {}
        first = 0
        share = block.value_heads // block.key_heads
        keys = block.key_dim
        values = share * block.value_dim
        rows = {"query": keys, "key": keys, "value": values, "z": values, "beta": share, "alpha": share}
        for name in sections.split():
            step = sum(map(rows.__getitem__, sections.split())) if by_head else rows[name]
            runs[name] = [(f"deltanet.{tensor}", first + head * step, rows[name]) for head in range(block.key_heads)]
            first += rows[name] * (1 if by_head else block.key_heads)
        return runs

    def tp_sizes(self, te: bool) -> dict[str, int]:
        return {"key heads of the gated DeltaNet": self.block.key_heads}

    def args(self) -> Args:
        marks = [int(layer in self.block.layers) for layer in range(self.arch.layers)]
        sizes = {name: getattr(self.block, field) for field, name in _SIZES.items()}
        return {_VARIANT: _CHOICES[0], "linear_attention_freq": marks, **sizes, **super().args()}

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        if (marks := _marks(saved)) is None:
            return
        yield "deltanet.layers", tuple(layer for layer, mark in enumerate(marks) if mark)
        if any(marks):
            yield from super().from_args(saved)
            yield from saved.counts(**{f"deltanet.{field}": name for field, name in _SIZES.items()})

    @classmethod
    def needed(cls, saved: SavedArgs) -> list[str]:
        marks = _marks(saved)
        return list(cls.NAMES) * (saved.raw(_VARIANT) in _CHOICES if marks is None else any(marks))

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        if args.get(_VARIANT) not in _CHOICES:
            return {}
        spec = {"_target_": f"{_SPEC}get_transformer_block_with_experimental_attention_variant_spec", "_call_": False}
        fields = given(args, " ".join([_VARIANT, "linear_attention_freq", *_SIZES.values()]))
        return fields | {"transformer_layer_spec": spec, "hetereogenous_dist_checkpoint": True}


def _marks(saved: SavedArgs) -> list[int] | None:
    """For each layer, whether it has a DeltaNet. None if the arguments do not say."""
    if saved.letters:
        return [Megatron.LETTER in letters for letters in saved.letters]
    layers = saved.count("num_layers", MAX_LAYERS)
    if _VARIANT not in saved or not layers:
        return None
    period = saved.pattern("linear_attention_freq", layers) if saved.raw(_VARIANT) in _CHOICES else 1
    return [(layer + 1) % period for layer in range(layers)] if isinstance(period, int) else period
