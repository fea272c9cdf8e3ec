"""What a Megatron checkpoint's tensors show of its model, before any config or setting is believed."""

from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from reshard.containers.blob import Blob
from reshard.formats.megatron.params import EMBEDDING, OUTPUT, OUTPUT_BIAS
from reshard.model import Shape, matrix


class StoredHead(NamedTuple):
    """An output layer, as far as it is unlike a language model's."""

    rows: int = 0  # 0 unless they are fewer than the embedding's
    bias: bool = False

    @property
    def is_value_head(self) -> bool:
        """Any other short one may be a damaged output layer."""
        return self.rows == 1 or (self.rows > 0 and self.bias)


class Evidence(NamedTuple):
    format: str
    arrays: Callable[[], list[list[Blob]]]  # the chunks of each stored key, asked for only if no model is found
    mtp_layers: int = 0
    vocab_rows: int = 0  # 0 if unknown
    tower: Mapping[str, Shape] = {}
    tp: int = 1  # how many ranks share the tower's shapes
    embedding: Sequence[tuple[int, Blob]] = ()  # its chunks, each with its first row
    keys: Collection[str] = ()
    head: StoredHead = StoredHead()


def head_of(shapes: Mapping[str, Shape]) -> StoredHead:
    rows = matrix(shapes.get(OUTPUT, (0,)))[0]
    tokens = matrix(shapes.get(EMBEDDING, (0,)))[0]
    return StoredHead(rows if rows < tokens else 0, OUTPUT_BIAS in shapes)
