"""The command line: a thin skin over the functions in reshard.api."""

import gc
import os

from reshard.gc import SELDOM


def main() -> None:
    # Workers are the unit of parallelism, and numpy's own threads spin for a tenth of a second at import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.set_threshold(SELDOM)  # imports and plans make many objects, and few of them are garbage
    from reshard.cli.app import app

    try:
        app(prog_name="reshard")
    finally:
        gc.freeze()  # or Python scans them all once more on its way out
