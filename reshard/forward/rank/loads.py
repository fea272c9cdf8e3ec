"""The unit in which weights are fetched, and a place to keep them between passes through one step."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from reshard.forward.rank.tensors import Tensor

SLAB_ROWS = 2048  # of the embedding or the head


class WeightLoad(NamedTuple):
    """Weights that are fetched and held together: a layer without its experts, some experts, or a slab of a table."""

    names: tuple[str, ...]  # in the model that runs
    chunk: int = 0  # of a Megatron rank's virtual stages
    expert: int | None = None  # where each of those tensors holds all experts
    rows: range | None = None  # of this rank's share of a table
    picked: tuple[int, ...] = ()  # or those rows of a table that the prompt looks up
    is_shared: bool = False  # fetching it may take a collective, so all TP ranks must fetch it equally often


class Kept:
    """Loads that a further pass will ask for again. What does not fit is fetched again."""

    def __init__(self) -> None:
        self._loads: dict[WeightLoad, dict[str, Tensor]] = {}
        self._room: int | None = None

    @contextlib.contextmanager
    def within(self, room: int) -> Iterator[None]:
        """Keep up to so many bytes, until the block ends."""
        self._room = room
        try:
            yield
        finally:
            self._room = None
            self._loads.clear()

    def get(self, load: WeightLoad) -> dict[str, Tensor] | None:
        return self._loads.get(load)

    def offer(self, load: WeightLoad, tensors: dict[str, Tensor]) -> None:
        if self._room is None:
            return
        size = sum(tensor.nbytes for tensor in tensors.values())
        # A step's first load is held while its others come and go, so keeping it costs nothing.
        if not self._loads or load.is_shared:
            self._loads[load] = tensors
        elif size <= self._room:
            self._room -= size
            self._loads[load] = tensors


def slabs_of(rows: range) -> list[range]:
    return [rows[start : start + SLAB_ROWS] for start in range(0, len(rows), SLAB_ROWS)]
