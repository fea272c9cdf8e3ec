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
    sides: tuple[Side, Side], stored_bytes: tuple[int, int], values: int, dtype: str, capacity: Capacity
) -> dict[str, Any]:
    """What `reshard plan` says of the check. The pairs have the reference first, and either side has `values`."""
    reference, target = sides
    reference_bytes, target_bytes = stored_bytes
    runs = sizing.plan_pair(reference, target, dtype, capacity)
    whole_bytes = values * SIZE["fp32"]
    fits = whole_bytes <= capacity.memory * MEMORY_SHARE / capacity.machines  # the reference runs whole on one machine
    passes = 2 if fits else 1
    step_bytes = max(sizing.step_bytes(reference, runs.reference), sizing.step_bytes(target, runs.target))
    # The reference is traced from end to end, so one stage of one team is at work. The target's all are.
    seconds = _pass_seconds(reference_bytes, values, runs.reference.ranks // runs.reference.layout.pp, capacity)
    seconds += _pass_seconds(target_bytes, values, runs.target.all_ranks, capacity)
    return {
        "read_bytes": (reference_bytes + target_bytes) * passes,
        "ranks": max(run.all_ranks for run in runs),
        "layout": str(runs.target.layout),
        "rank_bytes": RANK_BYTES + step_bytes,
        "whole_model": fits,
        "whole_model_bytes": whole_bytes,
        "seconds": math.ceil(START_SECONDS + seconds * passes),
    }


def _pass_seconds(stored_bytes: int, values: int, ranks: int, capacity: Capacity) -> float:
    """How long so many ranks take to read one side and run it. A rank fetches on one core, and computes on all."""
    fetching_cores = min(ranks, capacity.cpus)
    computing_cores = min(ranks * capacity.cpus / capacity.machines, capacity.cpus)
    return stored_bytes / 1e9 * FETCH_SECONDS / fetching_cores + values / 1e9 * RUN_SECONDS / computing_cores
