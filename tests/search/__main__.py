"""Run many draws:  scripts/offline python -m tests.search newest|oldest FIRST_SEED END_SEED"""

import sys
import tempfile
from collections import Counter
from pathlib import Path

from tests.search.draws import draw
from tests.search.judge import IllegalError, judge
from tests.search.megatrons import Newest, Oldest

newest, counts = sys.argv[1] == "newest", Counter()
with tempfile.TemporaryDirectory() as logs, (Newest if newest else Oldest)(Path(logs)) as megatron:
    for seed in map(int, sys.argv[2].split(",")) if len(sys.argv) == 3 else range(*map(int, sys.argv[2:])):
        with tempfile.TemporaryDirectory() as folder:
            try:
                counts["with a family" if judge(draw(seed, newest), megatron, Path(folder)) else "with none"] += 1
            except IllegalError as error:
                counts["refused by Megatron"] += 1
                print(f"{seed} is illegal: {error!s:.200}", flush=True)
            except Exception as error:
                counts["failed"] += 1
                print(f"{seed} FAILED: {type(error).__name__} {str(error)[-500:]}", flush=True)
print(dict(counts))
sys.exit(bool(counts["failed"]))
