"""How Megatron holds Kimi delta attention."""

import dataclasses
from collections.abc import Iterator

from reshard import gap_names
from reshard.blocks import attention
from reshard.blocks.flag_forms import no_flag
from reshard.blocks.kda import Kda
from reshard.blocks.megatron import BlockGap, HybridRole, MegatronBlock, ModuleNames, Support, When, undivided
from reshard.blocks.parameters import as_named, column_weight, row_parallel
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Always, Args, Computed, OnlyValue, UnlessDefault
from reshard.sharding import Param, whole

UNFUSED_HEADS = "kimi_linear_num_heads"  # a run that saved this has the block of full_kda/, under the same letter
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
_STATEFUL = ("beta", "decay_down", "decay_up", "gate_down", "gate_up", "norm")
_CUT = ("dt_bias", "a_log", "beta", "decay_up", "gate_up")
_SECTIONS = {"kda.q": ".query", "kda.k": ".key", "kda.v": ".value"}
_ORDER = "dt_bias A_log in_proj conv1d out_norm out_proj beta_proj f_a_proj f_b_proj g_a_proj g_b_proj"


class MegatronKda(MegatronBlock[Kda]):
    SETTINGS = (
        Computed("hybrid_layer_pattern", "kda.layers", "the list of linear layers in layer_types"),
        UnlessDefault("linear_num_key_heads", "kda.count"),
        UnlessDefault("linear_key_head_dim", "kda.size"),
        UnlessDefault("linear_conv_kernel_dim", "kda.taps"),
        UnlessDefault("kda_lower_bound", "kda.lower_bound", flag=no_flag),
        OnlyValue("kda_safe_gate", value=True, flag=no_flag),
        OnlyValue("kda_two_stage_gates", value=True, flag=no_flag),
        Computed("linear_num_value_heads"),
        Computed("linear_value_head_dim"),
        Always("position_embedding_type", value="none"),
    )
    MODULES = ModuleNames(
        registered=tuple(f"self_attention.{start}" for start in _ORDER.split()), input_norm=attention.SEPARATE_NORM
    )
    HYBRID = HybridRole("K")
    SUPPORT = Support(local_spec=False, gpt_model=False, stacked=False)

    def params(self) -> list[Param]:
        block = self.block
        rows = block.count * block.size
        inputs = [whole(tensor, rows, suffix) for tensor, suffix in _SECTIONS.items()]
        channels = tuple(whole(f"{tensor}_conv", rows, suffix) for tensor, suffix in _SECTIONS.items())
        in_proj = column_weight("self_attention.in_proj", inputs, block.hidden)
        return [
            dataclasses.replace(in_proj, keys_apart=True),
            Param("self_attention.conv1d.weight", channels, (1, block.taps), "column", keys_apart=True),
            *as_named(block, _NAMES, "self_attention.", stateful=_STATEFUL, cut=_CUT),
            *row_parallel("self_attention.out_proj", "kda.out", (block.hidden, rows)),
        ]

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"heads of the delta attention": self.block.count})

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        names = ", ".join(setting.argument for setting in self.SETTINGS if setting.flag is no_flag)
        sentence = f"Megatron-LM has no flags for {names}: set them in your script."
        yield BlockGap(gap_names.KDA_TWO_STAGE_GATES, When.COMMAND_LINE, sentence)

    def computed_args(self) -> Args:
        return {"linear_num_value_heads": self.block.count, "linear_value_head_dim": self.block.size}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return bool(saved.lettered(cls.HYBRID.letters)) and not saved.given(UNFUSED_HEADS)

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if saved.letters and not saved.given(UNFUSED_HEADS):
            yield "kda.layers", saved.lettered(cls.HYBRID.letters)


MEGATRON = MegatronKda
