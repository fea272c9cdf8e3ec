"""A digest of a logical tensor that does not depend on how the tensor is cut.

Each row's bytes are read as little-endian 32-bit words, and the digest is the sum of word * a(row) * b(word's
position), modulo 2**64, with a and b odd splitmix64 values. The digests of boxes add up in any order. It shows
accidents, not forgeries.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from reshard import kernels
from reshard.dtypes import Pattern, Values
from reshard.pieces import Box, new

Key = TypeVar("Key")
VERSION = 1
MODULUS = 1 << 64


def digest(bits: Values, box: Box) -> int:
    """The share of the digest that comes from this box, given its elements."""
    return kernels.loops.digest(kernels.rows(bits), box.top, box.left * bits.itemsize)


class Tally(NamedTuple):
    """A share of a digest, and what the same pass has seen of the values."""

    digest: int = 0
    nonzero: bool = False
    not_finite: bool = False

    def __add__(self, other: "Tally") -> "Tally":  # type: ignore[override]
        total = (self.digest + other.digest) % MODULUS
        return new(Tally, (total, self.nonzero or other.nonzero, self.not_finite or other.not_finite))


def tally(bits: Values, box: Box, pattern: Pattern) -> Tally:
    return new(Tally, kernels.loops.scan(kernels.rows(bits), box.top, box.left * bits.itemsize, pattern))


def summed(shares: Iterable[Mapping[Key, int]]) -> dict[Key, int]:
    sums: dict[Key, int] = {}
    for share in shares:
        for key, value in share.items():
            sums[key] = (sums.get(key, 0) + value) % MODULUS
    return sums


def text(value: int) -> str:
    return f"{value % MODULUS:016x}"
