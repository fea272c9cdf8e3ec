"""Keep the garbage collector from scanning what cannot be garbage."""

import contextlib
import gc
from collections.abc import Iterator

MANY = 20_000  # new objects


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
