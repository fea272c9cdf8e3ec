"""Megatron Bridge's settings where they are lists, with a value for each layer and then for each MTP layer."""

from reshard.blocks.saved_args import SavedArgs
from reshard.blocks.settings import Args

SLIDING_SIZES = "sliding_attention_setting"
# For each list, the arguments that hold the value of the full layers and that of the sliding ones.
_BY_KIND = {
    "rotary_base_per_layer": ("rotary_base", "sliding_rotary_base"),
    "rotary_percents": ("rotary_percent", "sliding_rotary_percent"),
}


def by_kind(saved: SavedArgs) -> Args:
    """The arguments that say the same by kind of layer. What they replace is None, so that it counts as known."""
    sizes = saved.section(SLIDING_SIZES)
    marks = _sliding_marks(saved)
    args: Args = {
        "window_size": sizes.raw("window_size") if any(marks) else None,
        "window_attn_skip_freq": marks,
        "swa_num_attention_heads": sizes.count("num_attention_heads") if any(marks) else None,
        "rotary_percent": 1.0,
        "sliding_rotary_base": saved.number("rotary_base"),
        "sliding_rotary_percent": 1.0,
        **dict.fromkeys((SLIDING_SIZES, "layer_types", "attention_other_setting")),
    }
    for name, arguments in _BY_KIND.items():
        values = saved.numbers(name)
        for slides, argument in enumerate(arguments):
            of_kind = {value for value, mark in zip(values, marks, strict=False) if mark == slides}
            if len(of_kind) > 1:
                raise saved.unsupported(name, "layers of one kind with different RoPE")
            if of_kind:
                args[argument] = of_kind.pop()
        args[name] = None
    if not any(marks):  # then no layer has shown these
        args["sliding_rotary_base"] = None
    return args


def _sliding_marks(saved: SavedArgs) -> list[int]:
    kinds = saved.raw("layer_types") or ["full_attention"] * saved.layers
    if not isinstance(kinds, list) or len(kinds) < saved.layers:
        raise saved.damaged("layer_types", f"a list of {saved.layers} kinds of layer")
    return [int(kind == "sliding_attention") for kind in kinds[: saved.layers]]
