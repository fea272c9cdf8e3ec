"""Probe a layer's attention where no prompt reaches: at far positions, and at the edge of a window.

The inputs are seeded and are no activations, so both sides get the same in every pass.
"""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch

from reshard.forward.modules import Framework, children
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import LAST_BIT, Tensor, seeded, to_numpy
from reshard.forward.records import FarRows, LongContext

# One ulp in a frequency moves an angle by 2^-23 of itself, and two right implementations may differ by a few.
# Positions are shrunk by so much to see what that costs. Stretched ones could cross the start of a scaling.
SHRINK = 1 - 2 * LAST_BIT
QUERIES = 2  # the last token that a window or a chunk does not limit, and the first that it does


class _Stop(Exception):
    """Ends a layer after its attention."""


class Prober(ABC):
    """Probes the layers of one model. Each framework has a subclass."""

    framework: ClassVar[Framework]

    def __init__(self, plan: LongContext, device: Any) -> None:
        self._plan = plan
        self._device = device
        self._positions = far_positions(plan).to(device)
        # An indexer chooses all of so few tokens. A layer that reuses another's choice is given this.
        self._picks = torch.arange(plan.rows, device=device).expand(plan.rows, -1)
        self._picks = self._picks.minimum(self._picks.T)[None]

    def probe(self, number: int, layer: Any, hidden: Tensor, tap: Tap, unit: float = 1.0) -> None:
        """Record both probes of a layer that holds its weights. It takes rows like those of `hidden`, in this unit."""
        if not tap.is_compared:
            return
        for path, kind in children(layer, self.framework).items():
            if kind.module != "attention":
                continue
            attention = layer.get_submodule(path)
            seeded_rows = torch.randn(self._plan.rows, hidden.shape[-1], generator=seeded()) * unit
            rows = tap.disturb(seeded_rows.to(hidden.device, hidden.dtype))
            values = to_numpy(self._attend_far(number, layer, attention, rows, 1.0))
            shrunk = to_numpy(self._attend_far(number, layer, attention, rows, SHRINK)) if tap.is_tracing else None
            tap.seen.far = FarRows(self._positions.tolist(), values, shrunk)
            if kind.windowed:
                tap.seen.reach = self._reach(number, attention)

    def _reach(self, number: int, attention: Any) -> dict[int, int]:
        """By position, how many tokens the token there attends to."""
        counts: dict[int, int] = {}
        for size in self._plan.windows:
            length = size + 1
            positions = range(length - QUERIES, length)
            counts.update(zip(positions, self._count_visible(number, attention, length), strict=True))
        return counts

    @abstractmethod
    def _attend_far(self, number: int, layer: Any, attention: Any, rows: Tensor, scale: float) -> Tensor:
        """The attention's output where the layer is given these rows, at the far positions times `scale`."""

    @abstractmethod
    def _count_visible(self, number: int, attention: Any, length: int) -> list[int]:
        """How many tokens each of the last QUERIES tokens of a sequence attends to."""


def far_positions(plan: LongContext) -> Tensor:
    """Zero, and then positions that grow by a fixed ratio. Rounding blurs the farthest, and the nearer stay sharp."""
    last = plan.positions - 1
    falling = np.geomspace(last, math.sqrt(last), plan.rows - 1).round()
    return torch.tensor([0, *falling[::-1]], dtype=torch.long)


def output_of(module: Any, run: Callable[[], Any]) -> Any:
    """Run a layer as far as this module of it. Returns what the module does."""
    outputs = []

    def stop(module: Any, args: Any, output: Any) -> None:
        outputs.append(output)
        raise _Stop

    with module.register_forward_hook(stop), contextlib.suppress(_Stop):
        run()
    return outputs[0]
