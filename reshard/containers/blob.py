"""Where an array's bytes are."""

import math
from typing import Any, NamedTuple

from reshard.dtypes import SIZE
from reshard.errors import InputError

MAX_AXES = 32
Shape = tuple[int, ...]
new = tuple.__new__  # makes a NamedTuple in half the time, where an index has a hundred thousand


class LimitError(ValueError):
    """Input that may be sound, but is past what reshard reads. The text completes "The file ..."."""


def past_limit(name: str, error: LimitError) -> InputError:
    return InputError(f"{name} {error}, which is past reshard's limit. Save the model without what it does not use.")


def opaque_error(what: str, dtype: str) -> InputError:
    """The refusal of a tensor whose values are needed, and of a type that reshard does not read."""
    return InputError(f"{what} has the type {dtype!r}, which reshard does not read. Save the model in a float type.")


class Blob(NamedTuple):
    path: str
    offset: int
    length: int  # from the first element to the end of the last; for an item, the whole item
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None = None  # in elements; None when row-major
    item: bool = False  # a torch zip of its own, whose header says where the elements are and how they lie
    version: str | None = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * SIZE[self.dtype]


def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = []
    step = 1
    for size in reversed(shape):
        strides.append(step)
        step *= size
    return tuple(reversed(strides))


def whole_numbers(values: Any) -> tuple[int, ...]:
    """A shape, offset or stride from a file. Raises ValueError for anything else."""
    if isinstance(values, (list, tuple)):
        if len(values) > MAX_AXES:
            raise LimitError(f"has a tensor of more than {MAX_AXES} axes")
        for value in values:  # a plain loop, since an index has millions
            if type(value) is not int or not 0 <= value < 2**63:
                break
        else:
            return tuple(values)
    raise ValueError("a shape or an offset is not a list of whole numbers")
