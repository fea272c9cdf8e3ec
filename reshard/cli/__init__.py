"""The command line: a thin skin over the functions in reshard.api."""

import os


def main() -> None:
    # Workers are the unit of parallelism, and numpy's own threads spin for a tenth of a second at import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    from reshard.cli.app import app

    app(prog_name="reshard")
