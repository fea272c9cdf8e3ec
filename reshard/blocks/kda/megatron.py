"""How Megatron holds Kimi delta attention."""

import dataclasses
from collections.abc import Iterator
from typing import ClassVar

from reshard.blocks.kda import Kda
from reshard.blocks.megatron import (
    Args,
    MegatronBlock,
    as_named,
    column_parallel,
    row_parallel,
)
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.gaps import Gap
from reshard.sharding import Param, whole

_NAMES = {
    "kda.dt_bias": "dt_bias",
    "kda.a_log": "A_log",
    "kda.beta": "beta_proj.weight",
    "kda.decay_down": "f_a_proj.weight",
    "kda.decay_up": "f_b_proj.weight",
    "kda.gate_down": "g_a_proj.weight",
    "kda.gate_up": "g_b_proj.weight",
    "kda.norm": "out_norm.weight",
}
_ORDER = "dt_bias A_log in_proj conv1d out_norm out_proj beta_proj f_a_proj f_b_proj g_a_proj g_b_proj"


class Megatron(MegatronBlock[Kda]):
    REGISTERED = tuple(f"self_attention.{start}" for start in _ORDER.split())
    INPUT_NORM = ("input_layernorm.weight", "input_layernorm.weight")
    LETTER = "K"
    LOCAL_SPEC = STACKS = IN_GPT = False
    SETTINGS: ClassVar = {
        "count": "linear_num_key_heads",
        "size": "linear_key_head_dim",
        "taps": "linear_conv_kernel_dim",
        "lower_bound": "kda_lower_bound",
    }
    REQUIRED: ClassVar = {"kda_safe_gate": True, "kda_two_stage_gates": True}
    NO_FLAG = (*REQUIRED, "kda_lower_bound")
    NAMES: ClassVar = {"kda.layers": ("the list of linear layers in layer_types", "hybrid_layer_pattern")}

    def params(self) -> list[Param]:
        block = self.block
        rows = self.block.count * self.block.size
        inputs, channels = (
            tuple(whole(f"kda.{x[0]}{end}", rows, f".{x}") for x in ("query", "key", "value")) for end in ("", "_conv")
        )
        (in_proj,) = column_parallel("self_attention.in_proj", inputs, block.hidden)
        names = {ours: f"self_attention.{theirs}" for ours, theirs in _NAMES.items()}
        return [
            dataclasses.replace(in_proj, keys_apart=True),
            Param("self_attention.conv1d.weight", channels, (1, block.taps), "column", keys_apart=True),
            *as_named(
                block,
                names,
                stateful="beta decay_down decay_up gate_down gate_up norm",
                cut="dt_bias a_log beta decay_up gate_up",
            ),
            *row_parallel("self_attention.out_proj", "kda.out", (block.hidden, rows)),
        ]

    def tp_sizes(self, te: bool) -> dict[str, int]:
        return {"heads of the delta attention": self.block.count}

    def args(self) -> Args:
        values = {"linear_num_value_heads": self.block.count, "linear_value_head_dim": self.block.size}
        return super().args() | values | {"position_embedding_type": "none"}

    def without_flags(self) -> Iterator[Gap]:
        names = ", ".join(self.NO_FLAG)
        yield Gap("kda_two_stage_gates", f"Megatron-LM has no flags for {names}: set them in your script.")

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return bool(saved.lettered(cls.LETTER))

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        yield from super().from_args(saved)
        if saved.letters:
            yield "kda.layers", saved.lettered(cls.LETTER)
