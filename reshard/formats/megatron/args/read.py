"""The architecture that a checkpoint's saved arguments describe."""

from collections.abc import Mapping
from typing import Any

from reshard.blocks import yarn
from reshard.blocks.megatron import kinds
from reshard.blocks.saved_args import MAX_LAYERS, SavedArgs
from reshard.blocks.settings import read_all
from reshard.errors import InputError
from reshard.families import rope
from reshard.formats.megatron.args import table, trunk
from reshard.model import Arch

# Megatron sizes the embedding by its tokenizer, and only these take their size from --vocab-size.
SIZED_BY_FLAG = ("", "NullTokenizer", "NullMultimodalTokenizer", "TikTokenizer")


def read_arch(args: Mapping[str, Any], tokens: int = 0) -> Arch | None:
    """The saved model's architecture, or None if the arguments hold none. `tokens` are its tokenizer's, if known.

    What no block computes is left out. `conflicts` refuses that.
    """
    saved = SavedArgs(args)
    fields = saved_fields(saved)
    if not fields.keys() >= {"layers", "hidden", "heads"}:
        return None
    fields["vocab"] = _vocabulary(saved, tokens)
    fields["max_positions"] = saved.count("max_position_embeddings") or saved.count("seq_length")
    _require_complete(fields, saved)
    if fields["rope_scaling"].get("rope_type") == "yarn":
        # The one key whose default is not the same in transformers.
        fields["rope_scaling"].setdefault(yarn.ORIGINAL, yarn.DEFAULTS[yarn.ORIGINAL])
    fields["mtp_layers"] = saved.count("mtp_num_layers", MAX_LAYERS)
    return Arch.of(fields)


def saved_fields(saved: SavedArgs) -> dict[str, Any]:
    """The fields of Arch that the arguments really give."""
    fields = dict(read_all(trunk.SETTINGS, saved))
    fields.update(trunk.computed_fields(saved))
    for kind in kinds():
        fields.update(kind.computed_fields(saved))
        if kind.chosen_by(saved):
            fields.update(read_all(kind.SETTINGS, saved))
    scaling = _config_scaling(saved)
    if scaling is not None:
        fields["rope_scaling"] = scaling
    return fields


def is_as_transformers(saved: SavedArgs) -> bool:
    """Whether the run could use scalings that Megatron's own arguments cannot say."""
    return _config_scaling(saved) is not None or saved.given("old_context_len")


def trained_context(args: Mapping[str, Any]) -> int:
    """The longest context that the arguments name, or 0."""
    lengths = (args.get(name) for name in ("max_position_embeddings", "seq_length", "max_length"))
    return max((length for length in lengths if type(length) is int and length < 2**40), default=0)


def _require_complete(fields: Mapping[str, Any], saved: SavedArgs) -> None:
    absent = [table.saved_name(field) for field in table.needed_fields(saved) if field not in fields]
    if not fields["vocab"]:
        absent.append("padded_vocab_size")
    if not fields["max_positions"]:
        absent.append("max_position_embeddings")
    if absent:
        raise InputError(
            f"The checkpoint's saved arguments lack {', '.join(absent)}, so they do not describe its model. "
            "Give --like with the folder of the Hugging Face model that it was trained from."
        )


def _config_scaling(saved: SavedArgs) -> dict[str, Any] | None:
    """A config's own rope_scaling, which ms-swift saves and has transformers compute."""
    scaling = saved.raw("rope_scaling")
    if not isinstance(scaling, dict) or not scaling:
        return None
    try:
        return rope.read_scaling(scaling, saved.count("max_position_embeddings"))
    except (ValueError, ArithmeticError) as error:
        raise saved.damaged("rope_scaling", "a config's RoPE scaling") from error


def _vocabulary(saved: SavedArgs, tokens: int) -> int:
    """How many of the embedding's rows are tokens.

    Trusting a --vocab-size that the tokenizer ignored, or that padding cannot explain, would cut off trained rows.
    """
    declared = saved.count("vocab_size")
    padded = saved.count("padded_vocab_size")
    step = (saved.count("make_vocab_size_divisible_by") or 128) * (saved.count("tensor_model_parallel_size") or 1)
    if not (declared and padded):
        return declared or padded
    tokenizer_fits = tokens > 0 and padded - tokens < step
    heeded = tokenizer_fits or (saved.raw("tokenizer_type") or "") in SIZED_BY_FLAG
    if heeded and 0 <= padded - declared < step:
        return declared
    return padded
