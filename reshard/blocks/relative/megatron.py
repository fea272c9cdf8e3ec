"""How Megatron Bridge holds attention with relative logits. No two of its matrices are fused."""

from reshard.blocks import attention
from reshard.blocks.megatron import HybridRole, MegatronBlock, ModuleNames, Support, undivided
from reshard.blocks.parameters import as_named, row_parallel
from reshard.blocks.relative import Relative
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Always, Args, Computed, OnlyValue, UnlessDefault
from reshard.sharding import Param, plain

_SIZE = "inkling2_rel_dim"
_SLIDING = "inkling2_local_layers"
_LINEARS = {"q": "q", "k": "k", "v": "v", "distance": "r", "sink": "sink", "gate": "gate"}
_CUT_PARAMETERS = {
    "q_scale": "q_clip_scale",
    "distance_scale": "r_clip_scale",
    "k_conv": "k_conv_weight",
    "v_conv": "v_conv_weight",
    "k_token_taps": "k_conv_proj",
    "v_token_taps": "v_conv_proj",
}
_NAMES = {
    **{f"attn.{name}": f"linear_{module}.weight" for name, module in _LINEARS.items()},
    **{f"attn.{name}": parameter for name, parameter in _CUT_PARAMETERS.items()},
    "attn.distance_table": "rel_proj",
}
_INPUT_NORMS = {name: f"{name}.weight" for name in ("k_input_norm", "v_input_norm")}


class MegatronRelative(MegatronBlock[Relative]):
    SETTINGS = (
        Computed(_SLIDING, "relative.sliding_layers", "local_layer_ids"),
        UnlessDefault("inkling2_sliding_window", "relative.window", "sliding_window_size"),
        UnlessDefault(_SIZE, "relative.size", "d_rel"),
        UnlessDefault("inkling2_rel_extent", "relative.extent", "rel_extent"),
        UnlessDefault("inkling2_sconv_kernel_size", "relative.taps", "sconv_kernel_size"),
        UnlessDefault("inkling2_qk_clip_threshold", "relative.key_clip", "qk_l2_clip_threshold"),
        UnlessDefault("inkling2_rel_clip_threshold", "relative.clip", "rel_l2_clip_threshold"),
        UnlessDefault("inkling2_log_scaling_n_floor", "relative.heat_after", "log_scaling_n_floor"),
        UnlessDefault("inkling2_log_scaling_alpha", "relative.heat", "log_scaling_alpha"),
        OnlyValue("inkling2_value_norm", value=True),
        Always("position_embedding_type", value="none"),
    )
    MODULES = ModuleNames(input_norm=attention.SEPARATE_NORM)
    HYBRID = HybridRole("*")
    SUPPORT = Support(local_spec=False, gpt_model=False, stacked=False, provider=False)

    def params(self) -> list[Param]:
        block = self.block
        params = [
            *as_named(block, _INPUT_NORMS, stateful=_INPUT_NORMS),
            *as_named(block, _NAMES, "self_attention.", stateful=_LINEARS, cut=(*_LINEARS, *_CUT_PARAMETERS)),
            *row_parallel("self_attention.linear_proj", "attn.out", (block.hidden, block.heads * block.head_dim)),
        ]
        if not block.slides:
            shape = (block.taps, block.kv_heads * block.head_dim)
            for part in ("k", "v"):
                params.append(plain(f"self_attention.{part}_conv_static", f"attn.{part}_fixed_taps", shape, "row"))
        return params

    def query_weights(self) -> list[str] | None:
        return None  # a query is clipped

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"attention heads": self.block.heads, "KV heads": self.block.kv_heads})

    def computed_args(self) -> Args:
        return {_SLIDING: list(self.block.sliding_layers)}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.given(_SIZE)

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if cls.chosen_by(saved):
            yield "relative.sliding_layers", tuple(sorted(saved.integers(_SLIDING)))


MEGATRON = MegatronRelative
