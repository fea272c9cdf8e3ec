"""The loops over every value: in C where that was built, and else in numpy. Both give the same bits.

RESHARD_KERNELS may name `numpy`, or an instruction set to stop at: `portable` or `avx2`.
"""

import contextlib
import importlib
import itertools
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

import numpy as np

from reshard.dtypes import Values
from reshard.kernels import twin

TYPES = ("bf16", "fp16", "fp32")
NUMPY = "numpy"
TILE = 128  # a transposed copy is three times as fast in tiles
Ties = Literal["even", "down", "up"]

loops = twin
NAME = NUMPY
_asked = os.environ.get("RESHARD_KERNELS", "")
if not TYPE_CHECKING and _asked != NUMPY:
    with contextlib.suppress(ImportError):
        loops = importlib.import_module("reshard.kernels._native")
        NAME = loops.choose(_asked)


def gapless(bits: Values) -> bool:
    return bits.shape[1] < 2 or bits.strides[1] == bits.itemsize


def rows(bits: Values) -> Values:
    """The matrix as a kernel takes it, copied if its rows have gaps."""
    if gapless(bits):
        return bits
    packed = np.empty(bits.shape, bits.dtype)
    copy(packed, bits)
    return packed


def copy(destination: Values, source: Values) -> None:
    """Copy a matrix, in tiles if one of the two is transposed."""
    down, across = destination.strides
    source_down, source_across = source.strides
    if (down < across) == (source_down < source_across) or 1 in source.shape:
        np.copyto(destination, source)
        return
    for top, left in itertools.product(range(0, len(source), TILE), range(0, source.shape[1], TILE)):
        tile = slice(top, top + TILE), slice(left, left + TILE)
        destination[tile] = source[tile]


def grid(codes: Sequence[int], top: float, least: float, mantissa: int, ties: Ties) -> Values:
    """For `encode`, a form of eight magnitudes up to `top`, and their codes when positive and then when negative.

    From `least` on each power of two has `mantissa` bits, and below it the steps stay as they are there.
    """
    limits = np.array([top, least], np.float32).view(np.uint32)
    return np.array([*codes, *limits, ties == "down", ties != "even", mantissa], np.uint32)
