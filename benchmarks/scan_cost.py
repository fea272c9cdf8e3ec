"""The CPU that a verified conversion takes, against another tree of reshard.

    python -m benchmarks.scan_cost OTHER_TREE [ROUNDS]

The other tree needs its kernels built. The two take turns, and write below out/.
"""

import compileall
import shutil
import statistics
import sys
from pathlib import Path

from benchmarks.harness import GRANITE_LAYOUT, convert, granite, timed

TARGETS = {"hf": ("hf",), "megatron": ("megatron", *GRANITE_LAYOUT), "cast": ("hf", "--dtype", "fp16")}


def main(other: str, rounds: str = "15") -> None:
    trees = {"other": Path(other).resolve(), "this": Path(__file__).parents[1]}
    # A tree without bytecode would spend more on compiling than the scan costs.
    for tree in trees.values():
        compileall.compile_dir(tree / "reshard", quiet=1)
    source = granite()
    target = Path("out/scan-cost").resolve()
    for name, flags in TARGETS.items():
        python, *words = convert(source, target, *flags, verify="bytes")
        seconds: dict[str, list[float]] = {tree: [] for tree in trees}
        for number in range(int(rounds)):
            for tree in sorted(trees, reverse=number % 2 == 1):
                seconds[tree].append(timed([python, "-P", *words], target, PYTHONPATH=str(trees[tree]))["cpu"])
        before = statistics.median(seconds["other"])
        after = statistics.median(seconds["this"])
        print(f"{name}: {before:.3f} s, then {after:.3f} s of CPU ({after / before - 1:+.1%}); all runs: {seconds}")
    shutil.rmtree(target)


if __name__ == "__main__":
    main(*sys.argv[1:])
