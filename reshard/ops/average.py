"""The weighted mean of a tensor in several checkpoints."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reshard.dtypes import Values
from reshard.ops.base import Fetch, Need, Op, ValuesOf, floats, rounded
from reshard.pieces import Box


@dataclass(frozen=True)
class Mean:
    shares: tuple[float, ...]  # they add up to 1

    def __call__(self, base: Op, operands: Sequence[ValuesOf], dtype: str) -> Op:
        return Average((base, *(values("fp32") for values in operands)), self.shares, dtype)


@dataclass(frozen=True, slots=True)
class Average(Op):
    terms: tuple[Op, ...]
    shares: tuple[float, ...]
    dtype: str

    reduces = True  # bands of rows suit every source's layout, and the first's parts may suit no other

    def needs(self, box: Box) -> list[Need]:
        return [need for term in self.terms for need in term.needs(box)]

    def origin(self, box: Box) -> Need | None:
        return self.terms[0].origin(box)

    def apply(self, box: Box, fetch: Fetch) -> Values:
        with np.errstate(invalid="ignore", over="ignore"):
            weighted = zip(self.terms, self.shares, strict=True)
            products = (floats(term, box, fetch) * np.float32(share) for term, share in weighted)
            total = next(products)
            for product in products:
                total += product
        return rounded(total, self)
