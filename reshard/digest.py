"""A digest of a logical tensor that does not depend on how the tensor is cut.

Each row's bytes are read as little-endian 32-bit words, and the digest is the sum of word * a(row) * b(word's
position), modulo 2**64, with a and b odd splitmix64 values. The digests of boxes add up in any order. It shows
accidents, not forgeries.
"""

import functools

import numpy as np

from reshard.dtypes import Values
from reshard.pieces import Box

VERSION = 1
MODULUS = 1 << 64
_ROW_SEED, _WORD_SEED = 0x7265736861726421, 0x776F726473212121


def digest(bits: Values, box: Box) -> int:
    """The share of the digest that comes from this box, given its elements."""
    size = bits.itemsize
    start, stop = box.left * size, box.right * size
    if start % 4 or stop % 4 or bits.strides[1] != size or not bits.flags.aligned:
        words = np.zeros((len(bits), -(-stop // 4) - start // 4), "<u4")
        words.view(bits.dtype)[:, start % 4 // size :][:, : bits.shape[1]] = bits
    else:
        words = bits.view("<u4")
    by_row = np.einsum("rw,w->r", words, _weights(_WORD_SEED, start // 4, words.shape[1]), dtype=np.uint64)
    return int(np.dot(by_row, _weights(_ROW_SEED, box.top, len(bits))))


def text(value: int) -> str:
    return f"{value % MODULUS:016x}"


@functools.lru_cache(32)
def _weights(seed: int, first: int, count: int) -> Values:
    mixed = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    weights: Values = mixed ^ (mixed >> np.uint64(31)) | np.uint64(1)
    return weights
