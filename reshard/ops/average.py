"""The weighted mean of a tensor in several checkpoints."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reshard import kernels
from reshard.dtypes import BITS, Values
from reshard.ops.base import Fetch, InPlace, Need, Op, ValuesOf, for_kernel, round_into
from reshard.pieces import Box


@dataclass(frozen=True)
class Mean:
    shares: tuple[float, ...]  # they add up to 1

    def __call__(self, base: Op, operands: Sequence[ValuesOf], dtype: str) -> Op:
        return Average((base, *(values("fp32") for values in operands)), self.shares, dtype)


@dataclass(frozen=True, slots=True)
class Average(InPlace):
    terms: tuple[Op, ...]
    shares: tuple[float, ...]
    dtype: str

    lean = False  # the sums so far should stay in the cache
    reduces = True  # bands of rows suit every source's layout, and the first's parts may suit no other

    def needs(self, box: Box) -> list[Need]:
        return [need for term in self.terms for need in term.needs(box)]

    def origin(self, box: Box) -> Need | None:
        return self.terms[0].origin(box)

    def make(self, box: Box, fetch: Fetch, out: Values) -> None:
        sums = np.empty(box.shape, BITS["fp32"])
        total = None
        *earlier, (last_term, last_share) = zip(self.terms, self.shares, strict=True)
        for term, share in earlier:
            kernels.loops.add(*for_kernel(term, box, fetch), share, total, sums, "fp32")
            total = sums
        last = for_kernel(last_term, box, fetch)
        round_into(out, self, functools.partial(kernels.loops.add, *last, last_share, total))
