"""Reads that prove where optimizer state was inferred to lie: each master weight beside the model's weight."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from reshard.dtypes import BITS, Values, numeric
from reshard.formats.stored import Stored
from reshard.formats.training import MASTER, Inferred
from reshard.ops.base import Fetch, Op
from reshard.pieces import Box
from reshard.planner import reads
from reshard.planner.budget import Budget


@dataclass(frozen=True, slots=True)
class Rounded(Op):
    """A master weight in the model's type. It also fetches the weight, for the two to be compared."""

    tensor: str
    dtype: str

    def needs(self, box: Box) -> list[tuple[str, Box]]:
        return [(self.tensor + MASTER, box), (self.tensor, box)]

    def apply(self, box: Box, fetch: Fetch) -> Values:
        with np.errstate(over="ignore", invalid="ignore"):
            return fetch(self.tensor + MASTER, box).view(np.float32).astype(numeric(self.dtype)).view(BITS[self.dtype])


def probes(inferred: list[Inferred], stored: Mapping[str, Stored], budget: Budget) -> list[reads.Batch]:
    """Each move's purpose is its share's number, and its piece of that share."""
    wants = (
        reads.Want(Rounded(piece.tensor, stored[piece.tensor].dtype), piece.box, (number, piece))
        for number, share in enumerate(inferred)
        for piece in share.pieces
    )
    return list(reads.schedule(wants, stored, budget.reads))
