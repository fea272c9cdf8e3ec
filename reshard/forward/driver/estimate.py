"""What a forward check will need, and how long it may take. docs/benchmarks.md gives the basis of the projection."""

import math
from typing import Any

from reshard.dtypes import SIZE
from reshard.forward.driver import sizing
from reshard.forward.group import MEMORY_SHARE, RANK_BYTES, Capacity
from reshard.forward.request import Side

# Measured on CPU ranks: seconds of one core to fetch a GB as stored, and to run the prompt through 1e9 weights.
FETCH_SECONDS = 2.5
RUN_SECONDS = 3.5
START_SECONDS = 15.0


def estimate(
    sides: tuple[Side, Side], sizes: tuple[int, int], values: int, dtype: str, capacity: Capacity
) -> dict[str, Any]:
    """`sizes` are the stored bytes of each side, and `values` the elements of either."""
    runs = sizing.plan_pair(*sides, dtype, capacity)
    whole = values * SIZE["fp32"]
    fits = whole <= capacity.memory * MEMORY_SHARE / capacity.machines  # the reference runs whole on one machine
    steps = [
        sizing.step_elements(side) * SIZE[run.dtype] // run.layout.tp for side, run in zip(sides, runs, strict=True)
    ]
    # The reference is traced from end to end, so one stage of one team is at work. The target's all are.
    working = runs[0].ranks // runs[0].layout.pp, runs[1].ranks * runs[1].teams
    seconds = sum(
        size / 1e9 * FETCH_SECONDS / min(ranks, capacity.cpus)
        + values / 1e9 * RUN_SECONDS / min(ranks * capacity.cpus / capacity.machines, capacity.cpus)
        for size, ranks in zip(sizes, working, strict=True)
    )
    return {
        "read_bytes": sum(sizes) * (1 + fits),
        "ranks": max(run.ranks * run.teams for run in runs),
        "layout": str(runs[1].layout),
        "rank_bytes": RANK_BYTES + max(steps),
        "whole_model": fits,
        "whole_model_bytes": whole,
        "seconds": math.ceil(START_SECONDS + seconds * (1 + fits)),
    }
