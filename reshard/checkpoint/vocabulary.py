"""Keep every row of a padded embedding that a tokenizer gives an id to."""

from collections.abc import Sequence
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.describe import with_text_keys, with_warning
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tokenizer import Tokenizer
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
        """Whether these rows are known to hold only zeros. A quantised one is not."""
        for top, blob in self.chunks:
            rows, columns = matrix(blob.shape)
            start = max(first - top, 0) * columns
            stop = min(end - top, rows) * columns
            if start < stop and blob.dtype not in PLAIN_FLOATS:
                return False
            for slab in range(start, stop, SLAB):
                if read_elements(self.store, blob, slab, min(slab + SLAB, stop)).any():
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
    run_tokens = Tokenizer(run).count
    carried_tokens = Tokenizer(carried).count
    like_tokens = Tokenizer(like or SideFiles()).count
    tokens = max(run_tokens, carried_tokens, like_tokens)
    needed = min(tokens, embedding.rows)
    if needed <= vocab:
        return model
    # Some releases have more tokens than rows. Their copies gain nothing but our own padding.
    as_released = run_tokens <= vocab and carried_tokens == tokens and carried.config()
    if as_released and embedding.is_zero(vocab, needed):
        return with_warning(
            model, f"The tokenizer has {tokens} tokens, but the model has only {vocab}: the other rows are zeros."
        )
    if like is not None:
        whose = "of --like" if like_tokens > max(run_tokens, carried_tokens) else f"in {where}"
        raise InputError(
            f"The tokenizer {whose} has {tokens} tokens, but the config of --like has vocab_size {vocab}, which would "
            f"lose trained rows. Set vocab_size to {needed} in that config."
        )
    return with_warning(
        with_text_keys(model, vocab_size=needed),
        f"vocab_size was raised from {vocab} to {needed}, to keep the rows of the tokenizer's {tokens} tokens.",
    )
