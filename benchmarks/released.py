"""The first release, installed beside the checkout by benchmarks/install, to be timed in the same run."""

from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).parents[1] / ".tools/released"


def released(command: Sequence[object]) -> list[object]:
    """A command that starts `python -m reshard`, on the release. The two share every dependency."""
    return ["env", f"PYTHONPATH={FOLDER}", command[0], "-P", *command[1:]]
