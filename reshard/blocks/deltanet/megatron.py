"""How Megatron holds a gated DeltaNet."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any, ClassVar

from reshard.blocks.deltanet import DeltaNet
from reshard.blocks.megatron import SWIFT, Args, MegatronBlock, column_parallel, given, norm, row_parallel
from reshard.blocks.saved_args import MAX_LAYERS, Fields, SavedArgs
from reshard.sharding import Param, Section, joined, plain

Runs = dict[str, list[tuple[str, int, int]]]  # for each section, the rows of each key head
_VARIANT, _CHOICES = "experimental_attention_variant", ("gated_delta_net", "gdn")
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
    VARIANTS: ClassVar = {_VARIANT: _CHOICES}
    NAMES: ClassVar = {
        "deltanet.layers": ("the list of linear layers in layer_types", "linear_attention_freq"),
        **{f"deltanet.{field}": (name, name) for field, name in _SIZES.items()},
    }

    def params(self) -> list[Param]:
        block, apart = self.block, self.loader != SWIFT
        (in_proj,) = column_parallel("self_attention.in_proj", self._sections(self._inputs()), block.hidden)
        conv = Param("self_attention.conv1d.weight", self._sections(self._channels()), (1, block.taps), "column")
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
        block, runs = self.block, {}
        share = block.value_heads // block.key_heads
        keys, values = block.key_dim, share * block.value_dim
        for tensor, rows in (
            ("deltanet.qkvz", {"query": keys, "key": keys, "value": values, "z": values}),
            ("deltanet.ba", {"beta": share, "alpha": share}),
        ):
            first, step = 0, sum(rows.values())
            for name, count in rows.items():
                runs[name] = [(tensor, first + head * step, count) for head in range(block.key_heads)]
                first += count
        return runs

    def _channels(self) -> Runs:
        heads, keys = self.block.key_heads, self.block.key_dim
        rows = {"query": keys, "key": keys, "value": self.block.value_heads // heads * self.block.value_dim}
        return {
            name: [("deltanet.conv", number * heads * keys + head * count, count) for head in range(heads)]
            for number, (name, count) in enumerate(rows.items())
        }

    def tp_sizes(self, te: bool) -> dict[str, int]:
        return {"key heads of the gated DeltaNet": self.block.key_heads}

    def args(self) -> Args:
        marks = [int(layer in self.block.layers) for layer in range(self.arch.layers)]
        sizes = {name: getattr(self.block, field) for field, name in _SIZES.items()}
        return {_VARIANT: _CHOICES[0], "linear_attention_freq": marks, **sizes}

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        layers = saved.count("num_layers", MAX_LAYERS)
        if _VARIANT not in saved or not layers:
            return
        period = saved.pattern("linear_attention_freq", layers) if saved.raw(_VARIANT) in _CHOICES else 1
        if period is None:
            return
        marks = [(layer + 1) % period for layer in range(layers)] if isinstance(period, int) else period
        yield "deltanet.layers", tuple(layer for layer, mark in enumerate(marks) if mark)
        if any(marks):
            yield from saved.counts(**{f"deltanet.{field}": name for field, name in _SIZES.items()})

    @classmethod
    def needed(cls, saved: SavedArgs) -> list[str]:
        unused = saved.raw(_VARIANT) not in _CHOICES or dict(cls.from_args(saved)).get("deltanet.layers") == ()
        return [] if unused else list(cls.NAMES)

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        if args.get(_VARIANT) not in _CHOICES:
            return {}
        spec = {"_target_": f"{_SPEC}get_transformer_block_with_experimental_attention_variant_spec", "_call_": False}
        fields = given(args, " ".join([_VARIANT, "linear_attention_freq", *_SIZES.values()]))
        return fields | {"transformer_layer_spec": spec, "hetereogenous_dist_checkpoint": True}

    @classmethod
    def loader_of(cls, keys: Collection[str]) -> str | None:
        return SWIFT if any(key.endswith("self_attention.in_proj.weight") for key in keys) else None
