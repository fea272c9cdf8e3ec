"""Find one layer's or one expert's chunks in a torch_dist tensor that stacks them."""

import itertools
from collections.abc import Iterator, Sequence


def leading_places(offsets: Sequence[int], shape: Sequence[int], axes: int) -> Iterator[tuple[int, ...]]:
    """Every index along the tensor's first axes that a chunk has values for."""
    spans = zip(offsets[:axes], shape[:axes], strict=True)
    return itertools.product(*(range(start, start + size) for start, size in spans))
