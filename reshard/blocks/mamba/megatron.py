"""How Megatron holds Mamba-2."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import ClassVar

from reshard.blocks.mamba import Mamba
from reshard.blocks.megatron import (
    Args,
    MegatronBlock,
    as_named,
    column_parallel,
    row_parallel,
)
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.gaps import Gap
from reshard.layout import Layout
from reshard.loaders import SWIFT
from reshard.sharding import Param, Section, joined

_NAMES = {"mamba.dt_bias": "dt_bias", "mamba.a_log": "A_log", "mamba.skip": "D", "mamba.norm": "norm.weight"}


class Megatron(MegatronBlock[Mamba]):
    REGISTERED = tuple(f"mixer.{x}" for x in ("conv1d", "dt_bias", "A_log", "D", "in_proj", "norm", "out_proj"))
    INPUT_NORM = ("mixer.in_proj.layer_norm_weight", "norm.weight")
    LETTER = "M"
    UNPAIRED = True
    LOCAL_SPEC = STACKS = IN_GPT = False
    SETTINGS: ClassVar = {
        "count": "mamba_num_heads",
        "size": "mamba_head_dim",
        "state": "mamba_state_dim",
        "state_groups": "mamba_num_groups",
    }
    NAMES: ClassVar = {
        f"mamba.{field}": ("layers_block_type", "hybrid_layer_pattern") for field in ("layers", "attention_layers")
    }

    def params(self) -> list[Param]:
        block = self.block
        inner = self.block.count * self.block.size
        inputs = _sections("mamba.in", {"z": inner, **block.channels, "dt": block.count})
        (in_proj,) = column_parallel("mixer.in_proj", inputs, block.hidden)
        conv = Param("mixer.conv1d_weight", _sections("mamba.conv", block.channels), (1, block.taps), "column")
        conv = dataclasses.replace(conv, key="mixer.conv1d.weight", keys_apart=True)
        return [
            dataclasses.replace(in_proj, keys_apart=True),
            conv,
            dataclasses.replace(conv.suffixed(".bias"), name="mixer.conv1d_bias", key="mixer.conv1d.bias", columns=()),
            *as_named(block, {x: f"mixer.{name}" for x, name in _NAMES.items()}, cut="dt_bias a_log skip norm"),
            *row_parallel("mixer.out_proj", "mamba.out", (block.hidden, inner)),
        ]

    def amend(self, params: list[Param]) -> list[Param]:
        """ms-swift keeps the layer's norm a module of its own."""
        first = params[0].renamed(self.INPUT_NORM[1], extra_state="te") if self.loader == SWIFT else params[0]
        return [dataclasses.replace(first, local_name=""), *params[1:]]

    def aliases(self, named: Mapping[str, Param]) -> dict[str, Param]:
        """Up to megatron-core 0.16, the convolution is a module."""
        return {f"mixer.conv1d.{x}": named[f"mixer.conv1d_{x}"] for x in ("weight", "bias")}

    def tp_sizes(self, te: bool) -> dict[str, int]:
        return {"Mamba groups": self.block.state_groups}

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        taken = len(self.block.layers) + len(self.block.attention_layers) + len(self.arch.moe_layers)
        if self.loader == SWIFT and taken < self.arch.layers:
            return "ms-swift skips the weights of a layer that is a dense MLP. Use --loader bridge."
        return "Megatron's Mamba-2 has a convolution of 4 taps only. Use --to hf." if self.block.taps != 4 else None

    def gaps(self) -> Iterator[Gap]:
        if self.arch.norm_eps != 1e-5:
            yield Gap(
                "layer_norm_epsilon",
                f"layer_norm_epsilon is {self.arch.norm_eps}, but the norm in Megatron's Mamba-2 always has 1e-05.",
            )

    def args(self) -> Args:
        return super().args() | {"position_embedding_type": "none"}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        """Its `join` also serves a model without Mamba whose MLPs are not paired with attention."""
        return bool({"M", "E", "-"} & {*saved.letters})

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        if cls.chosen_by(saved):
            # With no count of heads, Megatron makes the layer twice as wide as the model.
            yield "mamba.count", 2 * saved.count("hidden_size") // (saved.count("mamba_head_dim") or 1)
            yield from super().from_args(saved)
            yield from (("mamba.layers", saved.lettered("M")), ("mamba.attention_layers", saved.lettered("*+DGK")))
            yield "mtp.mlp", "sparse" if saved.lettered("E") else "dense"


def _sections(tensor: str, rows: Mapping[str, int]) -> tuple[Section, ...]:
    tops = itertools.accumulate(rows.values(), initial=0)
    return tuple(joined([(tensor, top, rows[name])], f".{name}") for name, top in zip(rows, tops, strict=False))
