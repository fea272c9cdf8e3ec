"""How far apart two tensors are, taken band by band."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reshard.dtypes import Values
from reshard.formats.stored import Part, Stored
from reshard.ops.base import Fetch, Op, floats
from reshard.pieces import Box
from reshard.planner.reads import Batch
from reshard.run.mover.stream import Traffic, stream
from reshard.run.mover.worker import Worker

_SECOND = "B:"  # keeps the two checkpoints' tensors apart within one batch


class Distance(NamedTuple):
    largest: float = 0.0
    squared_error: float = 0.0
    squared_norm: float = 0.0
    unequal: int = 0

    def plus(self, other: "Distance") -> "Distance":
        sums = self.squared_error + other.squared_error, self.squared_norm + other.squared_norm
        return Distance(max(self.largest, other.largest), *sums, self.unequal + other.unequal)


@dataclass(frozen=True)
class Both(Op):
    """The values of a tensor in A and in B, stacked."""

    a: Op
    b: Op
    dtype: str = "fp32"

    def needs(self, box: Box) -> list[tuple[str, Box]]:
        return self.a.needs(box) + [(_SECOND + name, needed) for name, needed in self.b.needs(box)]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        return np.stack([floats(self.a, box, fetch), floats(self.b, box, lambda n, at: fetch(_SECOND + n, at))])


def side_by_side(a: Mapping[str, Stored], b: Mapping[str, Stored], names: Iterable[str]) -> dict[str, Stored]:
    """A's tensors, and these of B's under the names that Both asks for."""
    second = {}
    for name in names:
        parts = [Part(blob, piece._replace(tensor=_SECOND + name)) for blob, piece in b[name].parts]
        second[_SECOND + name] = b[name]._replace(parts=parts)
    return {**a, **second}


@dataclass(frozen=True)
class DistanceTask:
    batch: Batch
    band: int

    def run(self, worker: Worker) -> tuple[dict[str, Distance], Traffic]:
        found: dict[str, Distance] = {}
        traffic = Traffic()
        for want, box, fetch in stream(self.batch, worker, self.band // 4, traffic):
            a, b = want.op.apply(box, fetch).astype(np.float64)
            with np.errstate(invalid="ignore"):
                error = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, np.abs(a - b))
            error[np.isnan(error)] = np.inf
            finite = a[np.isfinite(a)]
            here = Distance(float(error.max()), float((error**2).sum()), float(finite @ finite), int((error > 0).sum()))
            found[want.purpose] = found.get(want.purpose, Distance()).plus(here)
        return found, traffic
