"""The arguments of a model that belong to no block: its sizes, its activation and its linear biases."""

from reshard.blocks.flag_forms import turned_off_by
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Always, Args, Computed, Copied, Dimension
from reshard.formats.megatron.args import mup
from reshard.model import Arch

# The switch for each activation but SiLU. Only Megatron Bridge's Gemma has the last, so its name is reshard's own.
ACTIVATIONS = {
    "clamped_glu": "quick_geglu",
    "quick_gelu": "quick_geglu",
    "squared_relu": "squared_relu",
    "geglu": "geglu",
}
_CLAMP = "activation_func_clamp_value"
UNTIED = "untie_embeddings_and_output_weights"

SETTINGS = (
    Dimension("num_layers", "layers", "num_hidden_layers", provided=True),
    Dimension("hidden_size", "hidden", provided=True),
    Dimension("ffn_hidden_size", "ffn", "intermediate_size", provided=True, needed=True),
    Computed("max_position_embeddings"),
    Computed("vocab_size", provided=True),
    Computed(UNTIED, "tied", "tie_word_embeddings", needed=True),
    Always("normalization", value="RMSNorm", provided=True),
    Copied("norm_epsilon", "norm_eps", "rms_norm_eps", needed=True),
    Computed("swiglu", "activation", "hidden_act", needed=True),
    Computed("quick_geglu"),
    Computed("squared_relu"),
    Computed("geglu"),
    Computed("glu_linear_offset", default=0.0, provided=True),
    Computed(_CLAMP, "glu_limit", "swiglu_limit", provided=True),
    Computed("add_bias_linear", "mlp_bias", "mlp_bias", flag=turned_off_by("--disable-bias-linear"), provided=True),
    Computed("add_bias_linear", "out_bias", "the attention output's bias"),
    Computed("add_qkv_bias", "qkv_bias", "attention_bias", provided=True),
    Always("hidden_dropout", value=0.0, provided=True, kept=True),  # Megatron's default is 0.1 for both
    Always("attention_dropout", value=0.0, provided=True, kept=True),
    # These are only read.
    Computed("rope_scaling", "rope_scaling", needed=True),
    Computed("mrope_section", "image_settings"),
    *(Computed(key, field) for field, key in mup.CONFIG_KEYS.items()),
)


def computed_args(arch: Arch) -> Args:
    args: Args = {
        "max_position_embeddings": arch.max_positions,
        "vocab_size": arch.vocab,
        UNTIED: not arch.tied,
        "swiglu": False,
        "quick_geglu": False,
        "glu_linear_offset": 1.0 if arch.activation == "clamped_glu" else 0.0,
        _CLAMP: arch.glu_limit,
        "add_bias_linear": arch.out_bias or arch.mlp_bias or arch.router_bias,
        "add_qkv_bias": arch.qkv_bias,
    }
    args[ACTIVATIONS.get(arch.activation, "swiglu")] = True
    return args


def computed_fields(saved: SavedArgs) -> Fields:
    for field, key in mup.CONFIG_KEYS.items():
        if saved.given(key):
            yield field, saved.number(key)
    if saved.given(UNTIED):
        yield "tied", not saved.flag(UNTIED)
    yield from _activation_fields(saved)
    all_biased = saved.flag("add_bias_linear")
    if saved.given("add_bias_linear"):
        yield "out_bias", all_biased
        yield "mlp_bias", all_biased
    if all_biased or saved.given("add_qkv_bias"):
        yield "qkv_bias", all_biased or saved.flag("add_qkv_bias")


def _activation_fields(saved: SavedArgs) -> Fields:
    if saved.flag("quick_geglu"):
        if limit := saved.number(_CLAMP):
            yield "activation", "clamped_glu"
            yield "glu_limit", limit
        else:
            yield "activation", "quick_gelu"
    elif saved.flag("swiglu"):
        yield "activation", "silu"
        if _CLAMP in saved:
            yield "glu_limit", saved.number(_CLAMP) or None
    else:
        for activation, switch in ACTIVATIONS.items():
            if saved.flag(switch):
                yield "activation", activation
