"""How many tasks go to a mover in one call. Calls are what a driver pays for, and so what limits a large cluster."""

from reshard.planner.budget import LANES

WINDOW = LANES + 1  # the most calls in each mover
LARGEST = 16
FEW_CALLS = 500  # this many cost the driver about a second, and a lost call then loses little of the job


def bundle_size(left: int, total: int, movers: int) -> int:
    """It shrinks towards the end, so that the lanes finish together."""
    return max(min(LARGEST, total // FEW_CALLS, -(-left // (2 * WINDOW * movers))), 1)


def calls(total: int, movers: int) -> int:
    left, count = total, 0
    while left > 0:
        left, count = left - bundle_size(left, total, movers), count + 1
    return count
