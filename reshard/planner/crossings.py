"""Find the arrays that are transposed on their way from the source to the target.

Any part of such an array takes a little from every row that the source stores. So its parts belong in one unit, or
each of them reads all those rows again.
"""

from reshard.checkpoint.target import OutArray
from reshard.checkpoint.tensors import Part, Sources
from reshard.pieces import PADDING
from reshard.planner.recipes import SharedRecipes

SourceRows = tuple[str, int, int]  # a blob's path and offset, and the first of the rows in it


class Crossings:
    """Says which of a target's arrays cross the source's rows."""

    def __init__(self, recipes: SharedRecipes, stored: Sources) -> None:
        self._recipes = recipes
        self._stored = stored
        self._known: dict[int, bool] = {}  # by geometry, which equal layers and experts share

    def crosses(self, array: OutArray) -> bool:
        key = id(array.geometry)
        if key not in self._known:
            part = self._first_input(array)
            self._known[key] = part is not None and part.piece.transposed != array.geometry[0].transposed
        return self._known[key]

    def rows(self, array: OutArray) -> SourceRows | None:
        """The rows that it crosses, if any. A gate and its up projection may share theirs."""
        part = self._first_input(array) if self.crosses(array) else None
        if part is None:
            return None
        blob, piece = part
        return blob.path, blob.offset, piece.offset // max(piece.row_step, piece.column_step, 1)

    def _first_input(self, array: OutArray) -> Part | None:
        """The first stored part of the array's first tensor."""
        if not array.geometry or array.geometry[0].tensor == PADDING:
            return None
        for source, tensor in self._recipes.inputs(array.name_of(array.geometry[0])):
            for part in self._stored.tensors[source][tensor].parts:
                return part
        return None
