"""How Megatron holds Mamba-2."""

import dataclasses
from collections.abc import Iterator, Mapping

from reshard import gap_names
from reshard.blocks.mamba import Mamba
from reshard.blocks.megatron import (
    BlockGap,
    HybridRole,
    InputNorm,
    MegatronBlock,
    ModuleNames,
    Support,
    When,
    undivided,
)
from reshard.blocks.parameters import as_named, column_weight, row_parallel
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Always, Computed, UnlessDefault
from reshard.layout import Layout
from reshard.loaders import SWIFT
from reshard.sharding import Param, Rows, Section, joined

_NAMES = {"mamba.dt_bias": "dt_bias", "mamba.a_log": "A_log", "mamba.skip": "D", "mamba.norm": "norm.weight"}
_INPUT_NORM = InputNorm(te="mixer.in_proj.layer_norm_weight", local="norm.weight")
_ORDER = ("conv1d", "dt_bias", "A_log", "D", "in_proj", "norm", "out_proj")


class MegatronMamba(MegatronBlock[Mamba]):
    SETTINGS = (
        Computed("hybrid_layer_pattern", "mamba.layers", "layers_block_type"),
        Computed("hybrid_layer_pattern", "mamba.attention_layers", "layers_block_type"),
        UnlessDefault("mamba_num_heads", "mamba.count"),
        UnlessDefault("mamba_head_dim", "mamba.size"),
        UnlessDefault("mamba_state_dim", "mamba.state"),
        UnlessDefault("mamba_num_groups", "mamba.state_groups"),
        Always("position_embedding_type", value="none"),
    )
    MODULES = ModuleNames(registered=tuple(f"mixer.{start}" for start in _ORDER), input_norm=_INPUT_NORM)
    HYBRID = HybridRole("M", unpaired=True)
    SUPPORT = Support(local_spec=False, gpt_model=False, stacked=False)

    def params(self) -> list[Param]:
        block = self.block
        inner = block.count * block.size
        inputs = _sections("mamba.in", {"z": inner, **block.channels, "dt": block.count})
        in_proj = column_weight("mixer.in_proj", inputs, block.hidden)
        channels = _sections("mamba.conv", block.channels)
        conv = Param("mixer.conv1d_weight", channels, (1, block.taps), "column")
        conv_bias = Param("mixer.conv1d_bias", conv.suffixed(".bias").sections, (), "column")
        return [
            dataclasses.replace(in_proj, keys_apart=True),
            dataclasses.replace(conv, key="mixer.conv1d.weight", keys_apart=True),
            dataclasses.replace(conv_bias, key="mixer.conv1d.bias", keys_apart=True),
            *as_named(block, _NAMES, "mixer.", cut=("dt_bias", "a_log", "skip", "norm")),
            *row_parallel("mixer.out_proj", "mamba.out", (block.hidden, inner)),
        ]

    def amend(self, params: list[Param]) -> list[Param]:
        """ms-swift keeps the layer's norm a module of its own."""
        input_norm, *others = params
        if self.loader == SWIFT:
            input_norm = input_norm.renamed(_INPUT_NORM.local, extra_state="te")
        return [dataclasses.replace(input_norm, local_name=""), *others]

    def aliases(self, named: Mapping[str, Param]) -> dict[str, Param]:
        """Up to megatron-core 0.16, the convolution is a module."""
        return {"mixer.conv1d.weight": named["mixer.conv1d_weight"], "mixer.conv1d.bias": named["mixer.conv1d_bias"]}

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"Mamba groups": self.block.state_groups})

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        block = self.block
        dense_layers = self.arch.layers - len(block.layers) - len(block.attention_layers) - len(self.arch.moe_layers)
        if self.loader == SWIFT and dense_layers > 0:
            return "ms-swift skips the weights of a layer that is a dense MLP. Use --loader bridge."
        if block.taps != 4:
            return "Megatron's Mamba-2 has a convolution of 4 taps only. Use --to hf."
        return None

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        if self.arch.norm_eps != 1e-5:
            yield BlockGap(
                gap_names.LAYER_NORM_EPSILON,
                When.ALWAYS,
                f"layer_norm_epsilon is {self.arch.norm_eps}, but the norm in Megatron's Mamba-2 always has 1e-05.",
            )

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        """Its `join` also serves a model without Mamba whose MLPs are not paired with attention."""
        return any(letters in ("M", "E", "-") for letters in saved.letters)

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if not cls.chosen_by(saved):
            return
        # With no count of heads, Megatron makes the layer twice as wide as the model.
        yield "mamba.count", 2 * saved.count("hidden_size") // (saved.count("mamba_head_dim") or 1)
        yield "mamba.layers", saved.lettered("M")
        yield "mamba.attention_layers", saved.lettered("*+DGK")
        yield "mtp.mlp", "sparse" if saved.lettered("E") else "dense"


def _sections(tensor: str, sizes: Mapping[str, int]) -> tuple[Section, ...]:
    """The tensor's rows, cut into sections of these names and sizes."""
    sections = []
    first = 0
    for name, size in sizes.items():
        sections.append(joined([Rows(tensor, first, size)], f".{name}"))
        first += size
    return tuple(sections)


MEGATRON = MegatronMamba
