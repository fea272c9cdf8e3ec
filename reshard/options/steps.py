"""The values of --iteration that name steps by their place in a run, and so need a listing of it."""

import re
from collections.abc import Sequence
from typing import NamedTuple

LATEST = "latest"
_NUMBER = "[0-9]{1,18}"


class StepRange(NamedTuple):
    first: int
    last: int | None = None  # inclusive. None goes on to the run's end

    def among(self, steps: Sequence[int]) -> list[int]:
        return [step for step in steps if self.first <= step and (self.last is None or step <= self.last)]


class LastSteps(NamedTuple):
    number: int

    def among(self, steps: Sequence[int]) -> list[int]:
        return list(steps[-self.number :])


def parse_steps(text: str) -> StepRange | LastSteps | None:
    """The steps that `100-300`, `100-` or `last:3` stands for. None for any other text, and for one that names none."""
    if last := re.fullmatch(rf"last\s*:\s*({_NUMBER})", text):
        return LastSteps(int(last[1])) if int(last[1]) else None
    ends = re.fullmatch(rf"({_NUMBER})\s*(?:-|:|\.\.)\s*({_NUMBER})?", text)
    if not ends:
        return None
    if ends[2] is None:
        return StepRange(int(ends[1]))
    return StepRange(int(ends[1]), int(ends[2])) if int(ends[1]) <= int(ends[2]) else None
