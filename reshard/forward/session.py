"""The driver's hold on a group: which side the ranks have open, and calls to all of them."""

import collections
from typing import Any

from reshard.errors import some
from reshard.forward.group import MEMORY_SHARE, Group
from reshard.forward.records import Finding, Run, Survey
from reshard.forward.request import Side


class Session:
    def __init__(self, group: Group, size: int, gpus: bool) -> None:
        self.size = group.start(size)
        self.group = group
        self.device, self.backend = ("GPU", "NCCL") if gpus else ("CPU", "gloo")
        self.surveys: dict[int, Survey] = {}
        self._machines = {rank: answer[0] for rank, answer in self.everywhere("machine").items()}

    def everywhere(self, method: str, *args: Any) -> dict[int, Any]:
        return self.group.run(dict.fromkeys(range(self.size), (method, args)))

    def call(self, method: str, *args: Any) -> dict[int, Any]:
        """On the ranks that have the side open."""
        return self.group.run(dict.fromkeys(self.surveys, (method, args)))

    def first(self, method: str, *args: Any) -> Any:
        return self.group.run({0: (method, args)})[0]

    def open(self, side: Side, run: Run) -> list[Finding]:
        """Build the side on the meta device. Returns the ways in which the checkpoint does not fit it."""
        point = self.group.meeting_point()
        crowds = collections.Counter(self._machines[rank] for rank in range(run.ranks))
        calls = {rank: ("open", (side, run, point, crowds[name])) for rank, name in self._machines.items()}
        self.surveys = {rank: survey for rank, survey in self.group.run(calls).items() if survey}
        surveys = self.surveys.values()
        problems = list(dict.fromkeys(problem for survey in surveys for problem in survey.problems))
        if any(survey.claimed for survey in surveys):
            left = set.union(*(s.unclaimed for s in surveys)) - set.union(*(s.claimed for s in surveys))
        else:
            left = set.intersection(*(survey.unclaimed for survey in surveys))
        if left:
            problems.append(Finding(None, "load", None, f"The model has no place for {some(sorted(left))}."))
        return problems

    def shortfall(self) -> str | None:
        """Why the open side cannot be held whole, if it cannot."""
        free = {name: room for name, room, _ in self.call("machine").values()}
        needs: collections.Counter[str] = collections.Counter()
        for rank, survey in self.surveys.items():
            needs[self._machines[rank]] += survey.whole_bytes
        for name, need in needs.items():
            if need > (room := free[name] * MEMORY_SHARE):
                return f"it needs {need / 2**30:.1f} GiB on {name}, where {room / 2**30:.1f} GiB can be spared"
        return None
