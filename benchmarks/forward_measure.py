"""Time a forward check, and watch the memory of all of its processes."""

import contextlib
import os
import threading
import time
from pathlib import Path

from reshard.api._forward import open_group, side_of
from reshard.forward.driver.check import check
from reshard.layout import Layout
from reshard.sources.open import SourceSpec


def tree_bytes(pid: int) -> int:
    """The proportional set size of a process and its descendants, which counts a shared page once."""
    total = 0
    with contextlib.suppress(OSError, IndexError):
        total += int(Path(f"/proc/{pid}/smaps_rollup").read_text().split("Pss:")[1].split()[0]) << 10
        for children in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(tree_bytes(int(child)) for child in children.read_text().split())
    return total


def measured(a: Path, b: Path, dtype: str, layout: Layout | None = None, whole_model: bool = True) -> dict:
    """The check's result, with `seconds` (start-up included) and `peak_gib` (sampled five times a second)."""
    peak = 0
    done = threading.Event()

    def watch() -> None:
        nonlocal peak
        while not done.wait(0.2):
            peak = max(peak, tree_bytes(os.getpid()))

    threading.Thread(target=watch, daemon=True).start()
    started = time.monotonic()
    before = os.getloadavg()[0]
    sides = side_of(SourceSpec(a).open()), side_of(SourceSpec(b).open(), layout)
    with open_group("local", print) as group:
        result = check(group, *sides, dtype, None, lambda text: None, whole_model)
    done.set()
    seconds = time.monotonic() - started
    verdict = "passed" if result["ok"] else "FAILED"
    print(f"{verdict} in {seconds:.0f} s, peak {peak / 2**30:.2f} GiB, load before {before:.1f}")
    print(f"  Largest rank: {result['peak_rank_bytes'] / 2**30:.2f} GiB")
    for line in (*result["summary"], *(mismatch["message"] for mismatch in result["mismatches"][:3])):
        print(f"  {line}", flush=True)
    return result | {"seconds": seconds, "peak_gib": peak / 2**30}
