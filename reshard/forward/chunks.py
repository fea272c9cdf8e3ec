"""Find one layer's or one expert's chunks in a torch_dist tensor that stacks them."""

import itertools
from collections.abc import Iterator

from reshard.containers.dcp import Chunk


def leading_places(chunk: Chunk, axes: int) -> Iterator[tuple[int, ...]]:
    """Every index along the tensor's first axes that this chunk has values for."""
    spans = zip(chunk.offsets[:axes], chunk.blob.shape[:axes], strict=True)
    return itertools.product(*(range(start, start + size) for start, size in spans))
