"""Run many draws, and forward-check each fourth:  scripts/offline python -m tests.search newest|oldest 0-199,250"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.forward.installs import group_with, overlay
from tests.search.draws import draw
from tests.search.judge import IllegalError, assert_forward_check_passes, judge
from tests.search.megatrons import Newest, Oldest

newest, counts = sys.argv[1] == "newest", Counter()
runs = ([int(end) for end in run.split("-")] for run in sys.argv[2].split(","))
with (
    tempfile.TemporaryDirectory() as logs,
    (Newest if newest else Oldest)(Path(logs)) as megatron,
    group_with(*[overlay("megatron-newest")] * newest) as group,
):
    for seed in (seed for run in runs for seed in range(run[0], run[-1] + 1)):
        with tempfile.TemporaryDirectory() as folder:
            try:
                family = judge(draw(seed, newest), megatron, Path(folder))
                if seed % 4 == 0:
                    assert_forward_check_passes(group, Path(folder))
                counts["with a family" if family else "with none"] += 1
            except IllegalError as error:
                counts["refused by Megatron"] += 1
                print(f"{seed} is illegal: {error!s:.200}", flush=True)
            except Exception as error:
                counts["failed"] += 1
                print(f"{seed} FAILED: {type(error).__name__} {error!s:.3000}", flush=True)
print(dict(counts))
sys.exit(bool(counts["failed"]))
