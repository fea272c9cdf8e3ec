"""Keep every row of a padded embedding that a tokenizer gives an id to."""

from collections.abc import Sequence
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.describe import with_text_keys, with_warning
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tokens import token_count
from reshard.containers.blob import Blob
from reshard.containers.elements import SLAB, read_elements
from reshard.dtypes import PLAIN_FLOATS
from reshard.errors import InputError
from reshard.model import matrix
from reshard.storage import Reader


class Embedding(NamedTuple):
    """As it is stored, padding included."""

    store: Reader
    chunks: Sequence[tuple[int, Blob]]  # each with its first row

    @property
    def rows(self) -> int:
        return max((top + matrix(blob.shape)[0] for top, blob in self.chunks), default=0)

    def is_zero(self, first: int, end: int) -> bool:
        for top, blob in self.chunks:
            rows, columns = matrix(blob.shape)
            stop = min(end - top, rows) * columns
            for start in range(max(first - top, 0) * columns, stop, SLAB):
                if (
                    blob.dtype not in PLAIN_FLOATS
                    or read_elements(self.store, blob, start, min(start + SLAB, stop)).any()
                ):
                    return False
        return True


def keep_tokens(
    model: Description, embedding: Embedding, run: SideFiles, carried: SideFiles, like: SideFiles | None
) -> Description:
    """Grow the vocabulary to the tokenizers', or refuse a --like that is smaller.

    `run` is the tokenizer that training saved, and `carried` the files of the model that the checkpoint was made from.
    """
    vocab = model.arch.vocab
    where = embedding.store.url
    if not model.arch.layers or vocab >= embedding.rows:
        return model
    trained, own, given = (token_count(files or {}) for files in (run, carried, like))
    tokens = max(trained, own, given)
    needed = min(tokens, embedding.rows)
    if needed <= vocab:
        return model
    # Some releases have more tokens than rows. Their copies gain nothing but our own padding.
    if trained <= vocab and own == tokens and carried.config() and embedding.is_zero(vocab, needed):
        return with_warning(
            model, f"The tokenizer has {tokens} tokens, but the model has only {vocab}: the other rows are zeros."
        )
    if like is not None:
        whose = "of --like" if given > max(trained, own) else f"in {where}"
        raise InputError(
            f"The tokenizer {whose} has {tokens} tokens, but the config of --like has vocab_size {vocab}, which would "
            f"lose trained rows. Set vocab_size to {needed} in that config."
        )
    return with_warning(
        with_text_keys(model, vocab_size=needed),
        f"vocab_size was raised from {vocab} to {needed}, to keep the rows of the tokenizer's {tokens} tokens.",
    )
