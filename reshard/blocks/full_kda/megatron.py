"""How Megatron Bridge holds Kimi delta attention with a full-rank gate: as Hugging Face does, with nothing fused."""

from reshard.blocks import attention
from reshard.blocks.flag_forms import no_flag
from reshard.blocks.full_kda import FullKda
from reshard.blocks.kda.megatron import UNFUSED_HEADS
from reshard.blocks.megatron import HybridRole, MegatronBlock, ModuleNames, Support, undivided
from reshard.blocks.parameters import as_named, row_parallel
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Computed, UnlessDefault
from reshard.sharding import Param

# In the order that they are registered.
_NAMES = {
    "kda.a_log": "A_log",
    "kda.dt_bias": "dt_bias",
    **{f"kda.{x}": f"{x}_proj.weight" for x in "qkv"},
    **{f"kda.{x}_conv": f"{x}_conv1d.weight" for x in "qkv"},
    "kda.decay_down": "f_a_proj.weight",
    "kda.decay_up": "f_b_proj.weight",
    "kda.beta": "b_proj.weight",
    "kda.gate": "g_proj.weight",
    "kda.norm": "o_norm.weight",
}
_COLUMN_LINEARS = ("q", "k", "v", "decay_up", "beta", "gate")
_CUT = (*_COLUMN_LINEARS, "a_log", "dt_bias", "q_conv", "k_conv", "v_conv")


class MegatronFullKda(MegatronBlock[FullKda]):
    SETTINGS = (
        Computed("hybrid_layer_pattern", "full_kda.layers", "the list of linear layers, counted from 0,"),
        UnlessDefault(UNFUSED_HEADS, "full_kda.count", "linear_attn_config's num_heads", flag=no_flag),
        UnlessDefault("kimi_linear_head_dim", "full_kda.size", "linear_attn_config's head_dim", flag=no_flag),
        UnlessDefault("kimi_linear_conv_kernel_size", "full_kda.taps", "short_conv_kernel_size", flag=no_flag),
        UnlessDefault("kimi_kda_gate_lower_bound", "full_kda.lower_bound", "gate_lower_bound", flag=no_flag),
        Computed("kimi_kda_layers", flag=no_flag),  # only saved: Bridge builds the layers by the pattern
    )
    MODULES = ModuleNames(
        registered=tuple(f"self_attention.{name}" for name in (*_NAMES.values(), "o_proj.")),
        input_norm=attention.SEPARATE_NORM,
    )
    HYBRID = HybridRole("K")
    SUPPORT = Support(local_spec=False, gpt_model=False, stacked=False, provider=False)

    def params(self) -> list[Param]:
        block = self.block
        return [
            *as_named(block, _NAMES, "self_attention.", stateful=("decay_down", *_COLUMN_LINEARS), cut=_CUT),
            *row_parallel("self_attention.o_proj", "kda.out", (block.hidden, block.count * block.size)),
        ]

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"heads of the delta attention": self.block.count})

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.given(UNFUSED_HEADS)

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if saved.letters and cls.chosen_by(saved):
            yield "full_kda.layers", saved.lettered(cls.HYBRID.letters)


MEGATRON = MegatronFullKda
