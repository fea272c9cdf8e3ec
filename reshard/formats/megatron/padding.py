"""What a run's saved arguments say of the embedding rows beyond the config's vocabulary."""

from collections.abc import Mapping
from typing import Any

from reshard.blocks.saved_args import SavedArgs
from reshard.errors import InputError, some
from reshard.formats.checkpoint import Description
from reshard.formats.tokens import lacking, token_count

USUAL_PADDING = 4096  # more spare rows than this suggest that tokens were added
_ADDED = ("special_tokens", "new_special_tokens")  # Megatron-LM's, and ms-swift's


def check_rows(model: Description, rows: int, args: Mapping[str, Any], where: str) -> list[str]:
    """Refuse to drop rows that were tokens, and warn of those that may have been. `rows` is 0 if unknown."""
    vocab, trained = model.arch.vocab, args.get("vocab_size")
    if 0 < rows < vocab:
        raise InputError(f"The embedding in {where} has {rows} rows, but vocab_size is {vocab}. Use the right config.")
    if type(trained) is int and vocab < trained <= rows and trained != args.get("padded_vocab_size", rows):
        raise InputError(
            f"{where} was trained with vocab_size {trained}, but the config has {vocab}, which would lose tokens. "
            f"Give --like a config with vocab_size {trained} or more."
        )
    warnings = _check_added(model, rows, args, where)
    if trained != vocab and rows > vocab and (trained == rows or rows - vocab > _most_padding(SavedArgs(args))):
        warnings.append(
            f"{rows - vocab} embedding rows beyond the config's vocab_size were taken as padding and dropped, though "
            f"the run may have had more tokens. To keep them, give --like a config with vocab_size {rows}."
        )
    return warnings


def _most_padding(saved: SavedArgs) -> int:
    step = saved.count("make_vocab_size_divisible_by") * saved.count("tensor_model_parallel_size")
    return step - 1 if step else USUAL_PADDING


def _check_added(model: Description, rows: int, args: Mapping[str, Any], where: str) -> list[str]:
    """A run can add tokens by its flags, and save no tokenizer."""
    listed = [token for name in _ADDED if isinstance(args.get(name), list) for token in args[name]]
    added = lacking(model.side_files, [token for token in listed if isinstance(token, str)])
    if not added or not (known := token_count(model.side_files)):
        return []
    if model.arch.vocab < known + len(added) <= rows and args.get("vocab_size") != model.arch.vocab:
        raise InputError(
            f"{where} was trained with {some(added)} added, so it has {known + len(added)} tokens, but the config has "
            f"vocab_size {model.arch.vocab}. Give --like a config with vocab_size {known + len(added)}."
        )
    return [
        f"The run added {some(added)} to its tokenizer, and the one that is carried lacks them. Add them, in order."
    ]
