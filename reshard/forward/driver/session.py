"""The driver's hold on a group: which ranks have which side open, and calls to them."""

import collections
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from reshard.errors import some
from reshard.forward.group import MEMORY_SHARE, Call, Group
from reshard.forward.records import Machine, Mismatch, Post, RankSurvey, RunSpec
from reshard.forward.request import Side


class Assignment(NamedTuple):
    """A side, and the ranks that are to run it."""

    side: Side
    run: RunSpec
    first: int = 0

    @property
    def ranks(self) -> range:
        return range(self.first, self.first + self.run.all_ranks)


class Session:
    def __init__(self, group: Group, size: int, gpus: int) -> None:
        """`gpus` is how many GPUs the ranks share, or 0."""
        self.size = group.start(size, gpus)
        self.group = group
        self.device = "GPU" if gpus else "CPU"
        self.backend = "NCCL" if gpus else "gloo"
        self.everywhere("close")
        self.machines: dict[int, Machine] = self.everywhere("machine")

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

    def first(self, method: str, *args: Any) -> Any:
        """Call a method on the first rank."""
        return self.group.run({0: (method, args)})[0]

    def open(self, *assignments: Assignment) -> list["OpenSide"]:
        """Build these sides at once, on the meta device."""
        # By machine, the ranks that compute at one time: a pipeline's stages take turns.
        busy: dict[str, float] = collections.defaultdict(float)
        for assignment in assignments:
            for rank in assignment.ranks:
                busy[self.machines[rank].name] += 1 / assignment.run.layout.pp
        leaders = sum(assignment.run.layout.tp for assignment in assignments)
        calls: dict[int, Call] = {}
        for assignment in assignments:
            meeting_point = self._meeting_point(assignment)
            for number, rank in enumerate(assignment.ranks):
                machine = self.machines[rank]
                neighbours = math.ceil(busy[machine.name])
                threads = max(1, machine.cores // neighbours)
                post = Post(number, meeting_point, neighbours, threads, max(threads, machine.cores // leaders))
                calls[rank] = ("open", (assignment.side, assignment.run, post))
        surveys = self.group.run(calls)
        return [OpenSide(self.group, assignment, surveys) for assignment in assignments]

    def _meeting_point(self, assignment: Assignment) -> str:
        """That of the process groups which these ranks are in, if those will serve. Otherwise a new one."""
        asked = ("meeting_point_for", (assignment.run, assignment.side.is_megatron))
        known, *others = set(self.group.run(dict.fromkeys(assignment.ranks, asked)).values())
        if known and not others:
            return str(known)
        return self.group.meeting_point(assignment.first)


class OpenSide:
    """A side that its ranks have built, with what they saw in its checkpoint."""

    def __init__(self, group: Group, assignment: Assignment, surveys: Mapping[int, RankSurvey]) -> None:
        self._group = group
        self.side = assignment.side
        self.run = assignment.run
        self.surveys = {rank: surveys[rank] for rank in assignment.ranks}
        self.survey = surveys[assignment.first]  # which speaks for the whole model
        self.problems = _problems(self.surveys.values())  # the ways in which the checkpoint does not fit the model

    def call(self, method: str, *args: Any) -> dict[int, Any]:
        """Call a method on all of its ranks."""
        return self._group.run(dict.fromkeys(self.surveys, (method, args)))

    def calls(self, step: int, method: str, *args: Any) -> dict[int, Call]:
        """A call for each rank that takes part in this step."""
        return {rank: (method, args) for rank, survey in self.surveys.items() if step in survey.steps}

    def load_whole(self) -> Mismatch | None:
        """Have the ranks hold every weight. Returns the first refusal of any."""
        return next((problem for problem in self.call("load_whole").values() if problem), None)

    def shortfall(self) -> str | None:
        """Why its ranks cannot hold it whole."""
        needed: collections.Counter[str] = collections.Counter()
        free: dict[str, int] = {}
        for rank, machine in self.call("machine").items():
            for place, free_bytes in self._places(rank, machine).items():
                free[place] = free_bytes
                needed[place] += self.surveys[rank].whole_bytes
        for place, need in needed.items():
            room = free[place] * MEMORY_SHARE
            if need > room:
                return f"it needs {need / 2**30:.1f} GiB on {place}, where {room / 2**30:.1f} GiB can be spared"
        return None

    def _places(self, rank: int, machine: Machine) -> dict[str, int]:
        """Each memory that must hold a rank's whole share, with its free bytes."""
        if machine.gpu_free is None:
            return {machine.name: machine.free}
        places = {f"the GPU of rank {rank}": machine.gpu_free}
        if not self.side.is_megatron:  # transformers builds a model on the host, and then moves it
            places[machine.name] = machine.free
        return places


def _problems(surveys: Collection[RankSurvey]) -> list[Mismatch]:
    problems = list(dict.fromkeys(problem for survey in surveys for problem in survey.problems))
    if surplus := _unclaimed_by_all(surveys):
        problems.append(Mismatch(None, "load", None, f"The model has no place for {some(sorted(surplus))}."))
    return problems


def _unclaimed_by_all(surveys: Collection[RankSurvey]) -> set[str]:
    """The stored tensors that no rank asked for."""
    claimed = set.union(*(survey.claimed for survey in surveys))
    unclaimed = [survey.unclaimed for survey in surveys]
    if claimed:  # each rank has seen only its own files
        return set.union(*unclaimed) - claimed
    return set.intersection(*unclaimed)
