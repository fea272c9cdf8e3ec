"""Keep the garbage collector from scanning what cannot be garbage."""

import contextlib
import gc
from collections.abc import Iterator

MANY = 20_000  # new objects
SELDOM = 50_000  # new objects between two collections, where Python's own number is 700


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """An index or a plan is millions of tuples with no cycles, and scanning them would double its time."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            # Thawed objects join the oldest generation unscanned. What the caller froze must stay frozen.
            if gc.get_count()[0] > MANY and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()


@contextlib.contextmanager
def gc_seldom() -> Iterator[None]:
    """Collect seldom, for work that is too long to pause for.

    A task's records would outlive frequent collections, and so set off full ones, each of which scans the whole plan.
    """
    usual = gc.get_threshold()
    too_often = 0 < usual[0] < SELDOM
    if too_often:
        gc.set_threshold(SELDOM)
    try:
        yield
    finally:
        if too_often:
            gc.set_threshold(*usual)
