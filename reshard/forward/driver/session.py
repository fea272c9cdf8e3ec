"""The driver's hold on a group: which side the ranks have open, and calls to all of them."""

import collections
from typing import Any

from reshard.errors import some
from reshard.forward.group import MEMORY_SHARE, Group
from reshard.forward.records import Finding, Machine, Run, Survey
from reshard.forward.request import MEGATRON, Side


class Session:
    def __init__(self, group: Group, size: int, gpus: bool) -> None:
        self.size = group.start(size)
        self.group = group
        self.device, self.backend = ("GPU", "NCCL") if gpus else ("CPU", "gloo")
        self.surveys: dict[int, Survey] = {}
        self.problems: list[Finding] = []
        self.machines: dict[int, Machine] = self.everywhere("machine")
        self.run: Run
        self._megatron = False

    @property
    def warnings(self) -> list[str]:
        faults = {machine.name: machine.engine_fault for machine in self.machines.values() if machine.engine_fault}
        return [
            f"Transformer Engine cannot be imported on {name} ({fault}), so Megatron runs with its local spec."
            for name, fault in faults.items()
        ]

    def everywhere(self, method: str, *args: Any) -> dict[int, Any]:
        return self.group.run(dict.fromkeys(range(self.size), (method, args)))

    def call(self, method: str, *args: Any) -> dict[int, Any]:
        """On the ranks that have the side open."""
        return self.group.run(dict.fromkeys(self.surveys, (method, args)))

    def first(self, method: str, *args: Any) -> Any:
        return self.group.run({0: (method, args)})[0]

    def open(self, side: Side, run: Run) -> list[Finding]:
        """Build the side on the meta device. Returns the ways in which the checkpoint does not fit it."""
        points = [self.group.meeting_point(team * run.ranks) for team in range(run.teams)]
        crowds = collections.Counter(self.machines[rank].name for rank in range(run.ranks * run.teams))
        calls = {
            rank: ("open", (side, run, points[rank // run.ranks % run.teams], crowds[machine.name]))
            for rank, machine in self.machines.items()
        }
        self.run = run
        self._megatron = side.format in MEGATRON
        self.surveys = {rank: survey for rank, survey in self.group.run(calls).items() if survey}
        surveys = self.surveys.values()
        problems = list(dict.fromkeys(problem for survey in surveys for problem in survey.problems))
        if any(survey.claimed for survey in surveys):
            left = set.union(*(s.unclaimed for s in surveys)) - set.union(*(s.claimed for s in surveys))
        else:
            left = set.intersection(*(survey.unclaimed for survey in surveys))
        if left:
            problems.append(Finding(None, "load", None, f"The model has no place for {some(sorted(left))}."))
        self.problems = problems
        return problems

    def shortfall(self, ranks: int | None = None, on_host: bool = False) -> str | None:
        """Why the open side cannot be held whole by its ranks, or the first few. `on_host` leaves the GPUs out."""
        needs: collections.Counter[str] = collections.Counter()
        free: dict[str, int] = {}
        for rank, machine in list(self.call("machine").items())[:ranks]:
            places = {}
            if machine.gpu_free is not None and not on_host:
                places[f"the GPU of rank {rank}"] = machine.gpu_free
            if not places or not self._megatron:  # transformers builds a model on the host, and then moves it
                places[machine.name] = machine.free
            free |= places
            needs.update(dict.fromkeys(places, self.surveys[rank].whole_bytes))
        for name, need in needs.items():
            if need > (room := free[name] * MEMORY_SHARE):
                return f"it needs {need / 2**30:.1f} GiB on {name}, where {room / 2**30:.1f} GiB can be spared"
        return None
