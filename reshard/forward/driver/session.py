"""The driver's hold on a group: which side the ranks have open, and calls to all of them."""

import collections
from collections.abc import Collection
from typing import Any

from reshard.errors import some
from reshard.forward.group import MEMORY_SHARE, Call, Group
from reshard.forward.records import Machine, Mismatch, RankSurvey, RunSpec
from reshard.forward.request import Side


class Session:
    def __init__(self, group: Group, size: int, gpus: bool) -> None:
        self.size = group.start(size)
        self.group = group
        self.device = "GPU" if gpus else "CPU"
        self.backend = "NCCL" if gpus else "gloo"
        self.machines: dict[int, Machine] = self.everywhere("machine")
        # The rest is about the open side.
        self.surveys: dict[int, RankSurvey] = {}
        self.problems: list[Mismatch] = []
        self.run: RunSpec
        self._is_megatron = False

    @property
    def survey(self) -> RankSurvey:
        """The first rank's survey, which speaks for the whole model."""
        return self.surveys[0]

    @property
    def warnings(self) -> list[str]:
        faults = {machine.name: machine.engine_fault for machine in self.machines.values() if machine.engine_fault}
        return [
            f"Transformer Engine cannot be imported on {name} ({fault}), so Megatron runs with its local spec."
            for name, fault in faults.items()
        ]

    def everywhere(self, method: str, *args: Any) -> dict[int, Any]:
        """Call a method on every rank."""
        return self.group.run(dict.fromkeys(range(self.size), (method, args)))

    def call(self, method: str, *args: Any) -> dict[int, Any]:
        """Call a method on the ranks that have the side open."""
        return self.group.run(dict.fromkeys(self.surveys, (method, args)))

    def first(self, method: str, *args: Any) -> Any:
        """Call a method on the first rank."""
        return self.group.run({0: (method, args)})[0]

    def open(self, side: Side, run: RunSpec) -> list[Mismatch]:
        """Build the side on the meta device. Returns the ways in which the checkpoint does not fit it."""
        meeting_points = [self.group.meeting_point(team * run.ranks) for team in range(run.teams)]
        ranks_on = collections.Counter(self.machines[rank].name for rank in range(run.all_ranks))
        calls: dict[int, Call] = {}
        for rank, machine in self.machines.items():
            team = rank // run.ranks % run.teams
            calls[rank] = ("open", (side, run, meeting_points[team], ranks_on[machine.name]))
        self.run = run
        self._is_megatron = side.is_megatron
        self.surveys = {rank: survey for rank, survey in self.group.run(calls).items() if survey}
        surveys = self.surveys.values()
        self.problems = list(dict.fromkeys(problem for survey in surveys for problem in survey.problems))
        if surplus := _unclaimed_by_all(surveys):
            self.problems.append(Mismatch(None, "load", None, f"The model has no place for {some(sorted(surplus))}."))
        return self.problems

    def load_whole(self) -> Mismatch | None:
        """Load the open side with its framework's own loader. Returns the first refusal of any rank."""
        return next((problem for problem in self.call("load_whole").values() if problem), None)

    def shortfall(self, ranks: int | None = None, on_host: bool = False) -> str | None:
        """Why the open side cannot be held whole by its ranks, or the first few. `on_host` leaves the GPUs out."""
        needed: collections.Counter[str] = collections.Counter()
        free: dict[str, int] = {}
        for rank, machine in list(self.call("machine").items())[:ranks]:
            for place, free_bytes in self._places(rank, machine, on_host).items():
                free[place] = free_bytes
                needed[place] += self.surveys[rank].whole_bytes
        for place, need in needed.items():
            room = free[place] * MEMORY_SHARE
            if need > room:
                return f"it needs {need / 2**30:.1f} GiB on {place}, where {room / 2**30:.1f} GiB can be spared"
        return None

    def _places(self, rank: int, machine: Machine, on_host: bool) -> dict[str, int]:
        """Each memory that must hold a rank's whole share, with its free bytes."""
        if machine.gpu_free is None or on_host:
            return {machine.name: machine.free}
        places = {f"the GPU of rank {rank}": machine.gpu_free}
        if not self._is_megatron:  # transformers builds a model on the host, and then moves it
            places[machine.name] = machine.free
        return places


def _unclaimed_by_all(surveys: Collection[RankSurvey]) -> set[str]:
    """The stored tensors that no rank asked for."""
    claimed = set.union(*(survey.claimed for survey in surveys))
    unclaimed = [survey.unclaimed for survey in surveys]
    if claimed:  # each rank has seen only its own files
        return set.union(*unclaimed) - claimed
    return set.intersection(*unclaimed)
