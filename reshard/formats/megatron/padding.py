"""What a run's saved arguments say of the embedding rows beyond the config's vocabulary."""

from collections.abc import Mapping
from typing import Any

from reshard import gap_names
from reshard.blocks.saved_args import SavedArgs
from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.describe import with_text_keys, with_warning
from reshard.checkpoint.tokenizer import Tokenizer
from reshard.checkpoint.vocabulary import Embedding
from reshard.errors import InputError, some
from reshard.gaps import Gap

USUAL_PADDING = 4096  # more spare rows than this suggest that tokens were added
TOKEN_FLAGS = (gap_names.SPECIAL_TOKENS, gap_names.NEW_SPECIAL_TOKENS)  # Megatron-LM's, and ms-swift's


def require_rows(model: Description, rows: int, args: Mapping[str, Any], where: str) -> None:
    """Refuse a config that wants more rows than there are, or that would drop tokens. `rows` is 0 if unknown."""
    vocab = model.arch.vocab
    trained = args.get("vocab_size")
    if 0 < rows < vocab:
        raise InputError(f"The embedding in {where} has {rows} rows, but vocab_size is {vocab}. Use the right config.")
    if type(trained) is int and vocab < trained <= rows and trained != args.get("padded_vocab_size", rows):
        raise InputError(
            f"{where} was trained with vocab_size {trained}, but the config has {vocab}, which would lose tokens. "
            f"Give --like a config with vocab_size {trained} or more."
        )
    added = [token for tokens in _added_by_flags(model, args).values() for token in tokens]
    if not added or trained == vocab:
        return
    needed = Tokenizer(model.side_files).count + len(added)
    if vocab < needed <= rows:
        raise InputError(
            f"{where} was trained with {some(added)} added, so it has {needed} tokens, but the config has "
            f"vocab_size {vocab}. Give --like a config with vocab_size {needed}."
        )


def with_trained_rows(model: Description, embedding: Embedding, rows: int, args: Mapping[str, Any]) -> Description:
    """Keep the rows beyond the vocabulary, where the run may have had tokens in them."""
    require_rows(model, rows, args, embedding.store.url)
    vocab = model.arch.vocab
    trained = args.get("vocab_size")
    if trained == vocab or rows <= vocab:
        return model
    if trained != rows and rows - vocab <= _most_padding(SavedArgs(args)):
        return model
    if embedding.rows == rows and embedding.is_zero(vocab, rows):
        return model
    return with_warning(
        with_text_keys(model, vocab_size=rows),
        f"vocab_size was raised from {vocab} to {rows}, since the run may have had tokens in those rows. "
        f"To drop them, give --vocab-size {vocab}.",
    )


def unsaved_tokens(model: Description, args: Mapping[str, Any]) -> list[Gap]:
    """The gaps for a target that does not keep the run's flags, and so has only the tokenizer's files."""
    gaps = []
    for flag, tokens in _added_by_flags(model, args).items():
        sentence = (
            f"The run added {some(token[:40] for token in tokens)} to its tokenizer, and the one that is carried lacks "
            "them. Give --like a tokenizer that has them, in that order."
        )
        gaps.append(Gap(flag, sentence))
    return gaps


def _most_padding(saved: SavedArgs) -> int:
    step = saved.count("make_vocab_size_divisible_by") * saved.count("tensor_model_parallel_size")
    return step - 1 if step else USUAL_PADDING


def _added_by_flags(model: Description, args: Mapping[str, Any]) -> dict[gap_names.Name, list[str]]:
    """The tokens that the run added by each flag, and that the model's tokenizer lacks, since the run saved none."""
    tokenizer = Tokenizer(model.side_files)
    added = {}
    for flag in TOKEN_FLAGS:
        listed = args.get(flag)
        if not isinstance(listed, list):
            continue
        tokens = tokenizer.lacking([token for token in listed if isinstance(token, str)])
        if tokens and tokenizer.count:
            added[flag] = tokens
    return added
