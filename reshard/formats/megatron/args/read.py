"""What a checkpoint's saved arguments say about its model and its layout."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from reshard.blocks import yarn
from reshard.blocks.megatron import all_held, kinds
from reshard.blocks.saved_args import MAX_LAYERS, Fields, SavedArgs
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.families import rope
from reshard.formats.megatron.args import mup, repeated_mtp
from reshard.formats.megatron.args.refused import refuse_unsupported
from reshard.formats.megatron.args.write import ACTIVATIONS, megatron_args
from reshard.layout import Layout
from reshard.model import Arch

# Each field as a config.json and as Megatron name it.
_NAMES = {
    "layers": ("num_hidden_layers", "num_layers"),
    "hidden": ("hidden_size", "hidden_size"),
    "ffn": ("intermediate_size", "ffn_hidden_size"),
    "tied": ("tie_word_embeddings", "untie_embeddings_and_output_weights"),
    "norm_eps": ("rms_norm_eps", "norm_epsilon"),
    "activation": ("hidden_act", "swiglu"),
    "glu_limit": ("swiglu_limit", "activation_func_clamp_value"),
    "qkv_bias": ("attention_bias", "add_qkv_bias"),
    "out_bias": ("the attention output's bias", "add_bias_linear"),
    "mlp_bias": ("mlp_bias", "add_bias_linear"),
    "image_settings": ("mrope_section", "mrope_section"),
    **{field: (name, name) for field, name in mup.CONFIG_KEYS.items()},
    **{field: (name, name) for kind in kinds() for field, name in kind.dotted().items()},
    **{field: names for kind in kinds() for field, names in kind.NAMES.items()},
}
# Megatron sizes the embedding by its tokenizer, and only these take their size from --vocab-size.
SIZED_BY_FLAG = ("", "NullTokenizer", "NullMultimodalTokenizer", "TikTokenizer")
_LAYOUT_LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}


def read_arch(args: Mapping[str, Any], tokens: int = 0) -> Arch | None:
    """The saved model's architecture, or None if the arguments hold none. `tokens` are its tokenizer's, if known.

    What no block computes is left out. `conflicts` refuses that.
    """
    saved = SavedArgs(args)
    found = saved_fields(saved)
    if not found.keys() >= {"layers", "hidden", "heads"}:
        return None
    needed = ["ffn", "head_dim", "norm_eps", "activation", "tied", "rope_scaling"]
    needed += [field for kind in kinds() for field in kind.needed(saved)]
    absent = [_NAMES[field][1] for field in needed if field not in found]
    vocab = _vocabulary(saved, tokens)
    positions = saved.count("max_position_embeddings") or saved.count("seq_length")
    absent += ["padded_vocab_size"] * (not vocab) + ["max_position_embeddings"] * (not positions)
    if absent:
        raise InputError(
            f"The checkpoint's saved arguments lack {', '.join(absent)}, so they do not describe its model. "
            "Give --like with the folder of the Hugging Face model that it was trained from."
        )
    if found["rope_scaling"].get("rope_type") == "yarn":
        original = "original_max_position_embeddings"  # the one key whose default is not the same in transformers
        found["rope_scaling"].setdefault(original, yarn.DEFAULTS[original])
    mtp = saved.count("mtp_num_layers", MAX_LAYERS)
    return Arch.of(found | {"vocab": vocab, "max_positions": positions, "mtp_layers": mtp})


def saved_fields(saved: SavedArgs) -> dict[str, Any]:
    """The fields of Arch that the arguments really give."""
    found = dict([*_trunk(saved), *(pair for kind in kinds() for pair in kind.from_args(saved))])
    return found if (scaling := _config_scaling(saved)) is None else found | {"rope_scaling": scaling}


def _trunk(saved: SavedArgs) -> Fields:
    yield from saved.counts(layers="num_layers", hidden="hidden_size", ffn="ffn_hidden_size")
    yield from saved.numbers(norm_eps="norm_epsilon", **mup.CONFIG_KEYS)
    if saved.given("untie_embeddings_and_output_weights"):
        yield "tied", not saved.flag("untie_embeddings_and_output_weights")
    if saved.flag("quick_geglu") and not saved.number("activation_func_clamp_value"):
        yield "activation", "quick_gelu"
    elif saved.flag("quick_geglu"):
        yield from (("activation", "clamped_glu"), ("glu_limit", saved.number("activation_func_clamp_value")))
    elif saved.flag("swiglu"):
        yield "activation", "silu"
        if "activation_func_clamp_value" in saved:
            yield "glu_limit", saved.number("activation_func_clamp_value") or None
    else:
        yield from (("activation", name) for name, flag in ACTIVATIONS.items() if saved.flag(flag))
    yield from saved.flags(out_bias="add_bias_linear", mlp_bias="add_bias_linear")
    if saved.flag("add_bias_linear") or saved.given("add_qkv_bias"):
        yield "qkv_bias", saved.flag("add_bias_linear") or saved.flag("add_qkv_bias")


def _config_scaling(saved: SavedArgs) -> dict[str, Any] | None:
    """ms-swift saves a config's own rope_scaling, and has transformers compute it."""
    given = saved.raw("rope_scaling")
    if not isinstance(given, dict) or not given:
        return None
    try:
        positions = saved.count("max_position_embeddings")
        return rope.read_scaling(given, positions)
    except (ValueError, ArithmeticError) as error:
        raise saved.damaged("rope_scaling", "a config's RoPE scaling") from error


def is_as_transformers(saved: SavedArgs) -> bool:
    """Whether the run could use scalings that Megatron's own arguments cannot say."""
    return _config_scaling(saved) is not None or saved.given("old_context_len")


def conflicts(arch: Arch, args: Mapping[str, Any]) -> list[str]:
    """One phrase for each setting in which the saved arguments contradict the architecture."""
    return [
        f"{_NAMES[field][0]}{part} is {a!r} in the config but {b!r} in the checkpoint (Megatron's {_NAMES[field][1]})"
        for field, part, a, b in _contradictions(arch, SavedArgs(args))
    ]


def contradicted(arch: Arch, args: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of those conflicts, with the saved values."""
    saved = SavedArgs(args)
    fields = [field for field, *_ in _contradictions(arch, saved)]
    values = saved_fields(saved)
    values["image_settings"] = {**arch.image_settings, "mrope_section": _sections(saved)}
    return {field: values[field] for field in fields}


def tolerated(arch: Arch, saved: SavedArgs) -> dict[str, str]:
    return dict(pair for block in all_held(arch) for pair in block.tolerated(saved))


def config_name(field: str) -> str:
    return _NAMES[field][0] if field in _NAMES else field


def mapped_arguments() -> set[str]:
    required = (name for kind in kinds() for name in kind.REQUIRED)
    own = (mup.ON, *mup.SETTINGS, repeated_mtp.REPEATED)
    return {*required, *own, *(word for _, words in _NAMES.values() for word in words.split(" or "))}


def saved_name(field: str) -> str:
    return _NAMES[field][1] if field in _NAMES else field


def trained_context(args: Mapping[str, Any]) -> int:
    lengths = (args.get(name) for name in ("max_position_embeddings", "seq_length", "max_length"))
    return max((length for length in lengths if type(length) is int and length < 2**40), default=0)


def _sections(saved: SavedArgs) -> list[Any] | None:
    given = saved.raw("mrope_section") if saved.text("position_embedding_type") == "mrope" else None
    return list(given) if isinstance(given, list | tuple) else None


def _contradictions(arch: Arch, saved: SavedArgs) -> list[tuple[str, str, Any, Any]]:
    own = SavedArgs(megatron_args(arch))
    refuse_unsupported(saved, own, mrope="mrope_section" in arch.image_settings)
    # Both sides go through Megatron's terms, so that what those cannot express is no conflict.
    ours = saved_fields(own)
    theirs = saved_fields(saved)
    ours |= {field: arch.get(field) for field in (*mup.CONFIG_KEYS, *(f for f in theirs if "." in f and f in _NAMES))}
    if saved.flag(mup.ON):  # mup.require_same compares the factors
        ours["norm_eps"] = mup.norm_epsilon(arch)
        ours.pop("attention_scale", None)
    if arch.get("norm.minus_one"):
        ours["norm.zero_centered"] = True
    if is_as_transformers(saved):
        ours["rope_scaling"] = dict(arch.rope_scaling)
        if theirs.get("rope_scaling", {}).get("rope_type") == "yarn":  # here an absent key is a default, not unknown
            theirs["rope_scaling"] = yarn.DEFAULTS | theirs["rope_scaling"]
    if sections := _sections(saved):
        ours["image_settings"] = arch.image_settings["mrope_section"]
        theirs["image_settings"] = sections
    if len(arch.moe_layers) == arch.layers:
        del ours["ffn"]  # no tensor has this width
    if not theirs.get("window") and 0 < saved.count("seq_length") <= arch.window:
        del ours["window"], ours["window_layers"]  # training never saw a sequence longer than the window
    for field in tolerated(arch, saved):
        ours.pop(field, None)
    for side in (ours, theirs):
        if side.get("attention_scale", 0) is None:
            side["attention_scale"] = arch.attention.key_dim**-0.5
        if side.get("groups", 0) == side.get("top_groups"):
            side |= {"groups": 1, "top_groups": 1}
    return [
        (field, part, a, b)
        for field in theirs
        if field in ours
        for part, a, b in _parts(ours[field], theirs[field])
        if not (math.isclose(a, b, rel_tol=1e-6) if isinstance(a, float) and isinstance(b, float) else a == b)
    ]


def read_layout(args: Mapping[str, Any]) -> Layout | None:
    """The layout of the job that saved the checkpoint, or None if the arguments give none."""
    saved = SavedArgs(args)
    if not saved.given("tensor_model_parallel_size"):
        return None
    sizes = Layout(
        tp=saved.count("tensor_model_parallel_size") or 1,
        pp=saved.count("pipeline_model_parallel_size") or 1,
        vpp=saved.count("virtual_pipeline_model_parallel_size") or 1,
        ep=saved.count("expert_model_parallel_size") or 1,
        etp=saved.count("expert_tensor_parallel_size"),
    )
    first, last = (saved.count(f"decoder_{end}_pipeline_num_layers") or None for end in ("first", "last"))
    embedding, loss = (saved.flag(f"account_for_{end}_in_pipeline_split") for end in ("embedding", "loss"))
    text = _layout_text(saved.raw("pipeline_model_parallel_layout"))
    return replace(
        sizes,
        first_stage_layers=first,
        last_stage_layers=last,
        count_embedding=embedding,
        count_loss=loss,
        pipeline_layout=text and repeated_mtp.by_stored_layers(text, args),
    )


def _vocabulary(saved: SavedArgs, tokens: int) -> int:
    true = saved.count("vocab_size")
    padded = saved.count("padded_vocab_size")
    step = (saved.count("make_vocab_size_divisible_by") or 128) * (saved.count("tensor_model_parallel_size") or 1)
    # Trusting a --vocab-size that the tokenizer ignored, or that padding cannot explain, would cut off trained rows.
    heeded = (tokens and padded - tokens < step) or (saved.raw("tokenizer_type") or "") in SIZED_BY_FLAG
    return true if true and (not padded or (heeded and 0 <= padded - true < step)) else padded


def _parts(ours: Any, theirs: Any) -> Iterator[tuple[str, Any, Any]]:
    """The values to compare: one pair, or one for each setting of a RoPE scaling."""
    if not isinstance(ours, dict):
        yield "", ours, theirs
    elif ours.get("rope_type") != theirs.get("rope_type"):
        yield "'s rope_type", ours.get("rope_type", "default"), theirs.get("rope_type", "default")
    else:
        unset = dict.fromkeys(("mscale", "mscale_all_dim", "attention_factor"))
        ours = unset | yarn.DEFAULTS | ours
        yield from ((f"'s {name}", ours.get(name), value) for name, value in (unset | theirs).items())


def _layout_text(value: Any) -> str | None:
    """Megatron takes a string or lists of names, and a config holds an object made from either."""
    value = fields(value).get("input_data", value)
    if isinstance(value, list) and all(isinstance(chunk, list) for chunk in value) and len(value) <= MAX_LAYERS:
        names = ([name if isinstance(name, str) else "" for name in chunk] for chunk in value)
        return "|".join("".join(_LAYOUT_LETTERS.get(name, "?") for name in chunk) for chunk in names)
    return value if isinstance(value, str) else None
