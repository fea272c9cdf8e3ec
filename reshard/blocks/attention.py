"""What Megatron's kinds of attention share: heads, windows, sinks, the softmax's scale and plain RoPE."""

from collections.abc import Iterator

from reshard import gap_names
from reshard.blocks import yarn
from reshard.blocks.flag_forms import no_flag, turned_off_by, whole_number, with_commas
from reshard.blocks.megatron import BlockGap, InputNorm, When
from reshard.blocks.saved_args import Fields, SavedArgs, marked_layers, marks_of
from reshard.blocks.settings import Args, Chooses, Computed, Dimension, Nullable
from reshard.model import Arch

CORE_ATTENTION = "self_attention.core_attention"
SEPARATE_NORM = InputNorm(te="input_layernorm.weight", local="input_layernorm.weight")

HEAD_SETTINGS = (
    Dimension("num_attention_heads", "heads", provided=True),
    Computed("group_query_attention"),
    Computed("num_query_groups", "kv_heads", "num_key_value_heads", provided=True),
)
SOFTMAX_SETTINGS = (
    Computed("softmax_type", "sinks", "the use of attention sinks", default="vanilla", provided=True),
    # On a command line, muP's settings give the scale.
    Nullable("softmax_scale", "attention_scale", "the attention scale", off=None, flag=no_flag, provided=True),
    Computed("window_size", "window", "sliding_window", flag=with_commas, provided=True),
    Computed("window_attn_skip_freq", "window_layers", "the list of sliding layers in layer_types", provided=True),
)
ROPE_SETTINGS = (
    Computed("position_embedding_type", provided=True),
    Computed("rotary_base", "rope_theta", "rope_theta", flag=whole_number, provided=True),
    Computed("rotary_percent", "rope_fraction", "partial_rotary_factor", default=1.0, provided=True),
)
ROPE_FUSION = Computed("apply_rope_fusion", flag=turned_off_by("--no-rope-fusion"), provided=True)


def variant(name: str, *synonyms: str, provided: bool = False) -> Chooses:
    """The row that chooses a kind of attention other than the usual two."""
    return Chooses("experimental_attention_variant", value=name, synonyms=synonyms, provided=provided)


def computed_args(arch: Arch) -> Args:
    """The values of the shared rows, without RoPE scaling."""
    args: Args = {
        "group_query_attention": arch.kv_heads != arch.heads,
        "num_query_groups": arch.kv_heads,
        "softmax_type": "learnable" if arch.sinks else "vanilla",
        "window_size": None,
        "window_attn_skip_freq": None,
        "position_embedding_type": "rope",
        "rotary_base": yarn.as_written(arch.rope_theta),
        "rotary_percent": arch.rope_fraction,
    }
    marks = marks_of(arch.window_layers, arch.layers)
    if arch.window and any(marks):
        # Hugging Face counts the token itself in the window, and Megatron does not.
        args["window_size"] = (arch.window - 1, 0)
        if not all(marks):
            args["window_attn_skip_freq"] = marks
    return args


def computed_fields(saved: SavedArgs, has_rope: bool) -> Fields:
    """The fields of the shared rows. Megatron saves RoPE's arguments for a model without RoPE too."""
    if has_rope and saved.given("rotary_base"):
        yield "rope_theta", saved.number("rotary_base")
    if has_rope and saved.given("rotary_percent"):
        yield "rope_fraction", saved.number("rotary_percent")
    if saved.given("softmax_type"):
        yield "sinks", saved.text("softmax_type") == "learnable"
    if saved.layers and "window_size" in saved:
        yield from _window_fields(saved)


def _window_fields(saved: SavedArgs) -> Fields:
    before = _tokens_before(saved)
    marks = saved.pattern("window_attn_skip_freq", saved.layers) or [1] * saved.layers
    if isinstance(marks, int):  # each period ends with a full layer
        marks = [(layer + 1) % marks for layer in range(saved.layers)]
    if before >= 0 and any(marks):
        yield "window", before + 1
        yield "window_layers", marked_layers(marks)
    else:
        yield "window", 0
        yield "window_layers", ()


def _tokens_before(saved: SavedArgs) -> int:
    """How many earlier tokens the window holds. Below zero there is no window."""
    size = saved.raw("window_size")
    if not size:
        return -1
    if not isinstance(size, list | tuple) or [type(side) for side in size] != [int, int]:
        raise saved.damaged("window_size", "a pair of whole numbers")
    before, after = size
    if after > 0:
        raise saved.unsupported("window_size", "attention to later tokens")
    return int(before)


def rope_gaps(arch: Arch, scalings: tuple[str, ...]) -> Iterator[BlockGap]:
    """Where Megatron's RoPE is not the config's. `scalings` are the types that this kind of attention computes."""
    scaling = arch.rope_scaling
    rope_type = scaling.get("rope_type")
    if rope_type not in (None, *scalings):
        yield BlockGap(
            gap_names.ROPE_SCALING,
            When.MEGATRON_ROPE,
            f"rope_scaling is of type {rope_type!r}, which Megatron lacks for this model: it uses unscaled positions.",
        )
    if rope_type == "yarn" and arch.rope_fraction != 1:
        yield BlockGap(
            gap_names.PARTIAL_ROTARY_FACTOR,
            When.MEGATRON_ROPE,
            f"partial_rotary_factor is {arch.rope_fraction}, but Megatron's YaRN always rotates the whole head.",
        )
    if rope_type == "yarn" and yarn.factor_of(arch) < 1 and scaling.get("attention_factor", 1) != 1:
        yield BlockGap(
            gap_names.ROPE_SCALING,
            When.MEGATRON_ROPE,
            f"rope_scaling's attention_factor is {scaling['attention_factor']}, but Megatron applies none "
            "where YaRN's factor is below 1.",
        )
    if arch.rope_theta % 1:
        yield BlockGap(
            gap_names.ROTARY_BASE,
            When.COMMAND_LINE,
            f"rope_theta is {arch.rope_theta}, but Megatron-LM's --rotary-base takes whole numbers only.",
        )
