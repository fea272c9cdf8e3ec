"""One process of the section `serving`: python -m benchmarks.open_reads first|all|plain FOLDER"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path

BUFFER = 32 << 20


def imported() -> Callable:
    """reshard.open, with all that it imports."""
    import ml_dtypes  # noqa: F401  (numpy's bf16)

    import reshard

    return reshard.open


def first_tensor(folder: Path) -> dict:
    open_model = imported()
    started = time.perf_counter()
    with open_model(folder, "np") as model:
        next(model.items())
        return {"seconds": time.perf_counter() - started}


def every_tensor(folder: Path) -> dict:
    open_model = imported()
    started = time.perf_counter()
    with open_model(folder, "np") as model:
        largest = max(tensor.nbytes for _, tensor in model.items())
    return {"seconds": time.perf_counter() - started, "largest_mib": largest / 2**20}


def plain_read(folder: Path) -> dict:
    """The least that any reader does: every byte goes into one reused buffer, and nothing looks at it."""
    started = time.perf_counter()
    buffer = bytearray(BUFFER)
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb", 0) as file:
                while file.readinto(buffer):
                    pass
    return {"seconds": time.perf_counter() - started}


if __name__ == "__main__":
    job = {"first": first_tensor, "all": every_tensor, "plain": plain_read}[sys.argv[1]]
    print(json.dumps(job(Path(sys.argv[2]))))
