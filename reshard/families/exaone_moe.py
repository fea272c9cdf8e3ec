"""K-EXAONE: DeepSeek-V3's experts, and sliding windows between full layers that have no RoPE."""

from reshard.engines import SGLANG, VLLM
from reshard.errors import ConfigValueError
from reshard.families import engine_keys, fields, names
from reshard.families.deepseek_v2 import SHARED_NAMES
from reshard.families.family import Config, Family, Field, InMemory, Reading
from reshard.families.qwen3_next import QWEN3_NEXT
from reshard.loaders import BRIDGE, Build
from reshard.model import Arch

_WIDTH = 4096
_WINDOW = fields.window(_WIDTH, layers=lambda i, config: (i + 1) % config.get("sliding_window_pattern", 4) > 0)


def _read_rope_layers(config: Config, known: Config) -> Config:
    """Once sliding_window is set, transformers gives RoPE only to the layers that slide, even if none does."""
    if config.get("sliding_window", _WIDTH) is None:
        return {}
    return {"gqa.no_rope": tuple(i for i in range(known["layers"]) if i not in known["window_layers"])}


def _write_rope_layers(arch: Arch) -> Config:
    if arch.get("gqa.no_rope") and not arch.window:
        return {"sliding_window": _WIDTH}
    return {}


def _widths(arch: Arch) -> list[int]:
    return [arch.window if layer in arch.window_layers else 0 for layer in range(arch.layers)]


def _widths_hold(config: Config, arch: Arch) -> bool:
    """vLLM prefers sliding_windows to sliding_window, for the layers that slide."""
    given = config.get("sliding_windows")
    if given is None:
        return True
    return isinstance(given, list) and all(given[layer : layer + 1] == [arch.window] for layer in arch.window_layers)


def _read_mtp_attention(config: Config, known: Config) -> Config:
    """Without mtp_layer_types, the engines give the MTP layer the first layer's attention.

    A config from which the layer was dropped keeps its width, for when it is filled in again.
    """
    kinds = config.get("mtp_layer_types")
    widths = config.get("mtp_sliding_windows")
    if not kinds and (known["mtp_layers"] or not widths):
        return {"mtp.attention": "first"}
    width = widths[0] if widths else 0
    attention = "sliding" if width else "full"
    if type(width) is not int or width < 0 or (kinds and kinds[0] != f"{attention}_attention"):
        raise ConfigValueError(
            "config.json needs mtp_sliding_windows with a width for a sliding layer of mtp_layer_types, and 0 for a "
            "full one."
        )
    return {"mtp.attention": attention, "mtp.window": width}


def _write_mtp_attention(arch: Arch) -> Config:
    """Megatron Bridge builds a layer for each of mtp_layer_types, and refuses steps without a layer."""
    steps = {"mtp_num_speculative_steps": arch.mtp_layers}
    attention = arch.get("mtp.attention")
    if attention not in ("sliding", "full"):
        return steps
    kinds = [f"{attention}_attention"] * arch.mtp_layers
    return steps | {"mtp_layer_types": kinds or None, "mtp_sliding_windows": [arch.get("mtp.window")]}


EXAONE_MOE = Family(
    "exaone_moe",
    "ExaoneMoeForCausalLM",
    fields=(
        *fields.sizes(max_positions=2048, norm_eps=1e-5),
        fields.heads(kv_heads=32),
        fields.rope(whole_head=True),
        _WINDOW,
        Field(_read_rope_layers, _write_rope_layers),
        *fields.keys(experts="num_experts", top_k="num_experts_per_tok", expert_ffn="moe_intermediate_size"),
        *fields.keys(normalise_top_k=("norm_topk_prob", True), routed_scale=("routed_scaling_factor", 2.5)),
        *fields.keys(groups=("n_group", 1), top_groups=("topk_group", 1)),
        fields.shared_experts(1, "num_shared_experts"),
        fields.sparse_layers(lambda i, config: i >= config.get("first_k_dense_replace", 1)),
        fields.fixed(qk_norm=True, scoring="sigmoid", score_bias=True),
        fields.only("scoring_func", "sigmoid"),
        fields.ignored("first_k_dense_replace", "sliding_window_pattern", "sliding_windows", "is_moe_layer"),
        fields.key("mtp_layers", fields.MTP_KEY, default=0),
        fields.fixed(mtp__mlp="dense"),
        Field(_read_mtp_attention, _write_mtp_attention),
        fields.ignored("mtp_share_layers", "mtp_loss_scaling_factor"),  # only training reads these
    ),
    names={
        **SHARED_NAMES,
        **names.BIAS_BESIDE,
        **{name: key for name, key in QWEN3_NEXT.names.items() if name.startswith("mtp.")},
    },
    prefixes=QWEN3_NEXT.prefixes,
    in_memory=InMemory({r"\.mlp\.e_score": ".mlp.gate.e_score"}),
    other_names=(names.IN_MEMORY, names.BIAS_INSIDE),
    builds=(
        Build(
            BRIDGE,
            saved_as="ExaoneMoeModelConfig",
            own_settings="transformer_layer_spec layer_types sliding_windows mtp_layer_types mtp_sliding_windows",
        ),
    ),
    readings=(
        engine_keys.marks("is_moe_layer", "moe_layers", [SGLANG]),
        Reading([VLLM], _widths_hold, lambda config, arch: {"sliding_windows": _widths(arch)}),
        engine_keys.fixed(
            engine_keys.BOTH,
            lambda config, arch: bool(arch.window_layers) or not arch.get("gqa.no_rope"),
            "gives RoPE to every layer unless one of them slides",
        ),
    ),
)
