"""Keep a supervisor on each node that has room for movers, as nodes come and go."""

import contextlib
import dataclasses
import enum
import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reshard.errors import InputError, ReshardError, StorageError
from reshard.run.mover.worker import Setup, Task
from reshard_actors import cluster, scout, sizing
from reshard_actors.failures import cannot_start, cause_of, is_loss, is_node_leaving, last_line
from reshard_actors.logs import GATHER_SECONDS, NodeEvents, WarningBursts
from reshard_actors.messages import Checked, NodeReport, Quota
from reshard_actors.supervisor import MAX_FAILED_STARTS, STOP_SECONDS, Supervisor

SURVEY_SECONDS = 1.0
LAG_SECONDS = 0.5  # Ray's count of free resources trails the truth by a few tenths of a second
PATIENCE_SECONDS = 60.0  # after this, movers that have not started may be asked for elsewhere
log = logging.getLogger("reshard")


@dataclass(eq=False)
class Member:
    """A node's supervisor, as the driver knows it."""

    node: str
    actor: Any
    quota: Quota
    checked: list[Any] = field(default_factory=list)  # the results of this job's checks that it has passed
    report: NodeReport = field(default_factory=NodeReport)  # its last
    ready: bool = False  # it has passed every check
    changed_at: float = field(default_factory=time.monotonic)
    last_command: Any = None  # its reply, which the next command waits for

    @property
    def asked(self) -> int:
        return max(self.quota.movers + self.quota.on_caller, self.report.started)


class _Answer(enum.Enum):
    """What the driver wants of a call."""

    REPORT = enum.auto()
    CHECK = enum.auto()
    NOTHING = enum.auto()  # but to know if it fails


class _OpenCall(NamedTuple):
    member: Member
    answer: _Answer


class Fleet:
    """The supervisors of one executor, and the calls to them that are open."""

    def __init__(self, setup: Setup, workers: int | None) -> None:
        self.members: dict[str, Member] = {}
        self.size = 0  # the movers asked for, at the last survey
        self.events = NodeEvents()
        self._checks: list[Task[Any]] = []  # that a node must pass before it gets work
        self._calls: dict[Any, _OpenCall] = {}  # those that are open, by their replies
        self._gone: list[Member] = []
        self._setup = setup
        self._asked = workers
        self._timeout = cluster.wait_seconds()
        self._state = sizing.ClusterState((), cluster.may_grow(), cluster.possible_nodes(), caller=cluster.caller())
        self._seen_at: dict[str, float] = {}
        self._scout: Any = None  # the actor, while there is one
        self._demand: scout.Demand | None = None  # what it asks for
        self._failed_starts = 0
        self._had_movers = False
        self._survey_due = -math.inf
        self._had_movers_at = time.monotonic()
        self._survey()
        self._request = sizing.size(self._state, setup.memory, workers)
        most = self._request.movers + self._request.on_caller
        if workers and most < workers:
            log.warning("Asking for %d movers, not %d: the cluster's CPU nodes can hold no more.", most, workers)
        self._warnings = WarningBursts()

    @property
    def started(self) -> int:
        return sum(member.report.started for member in self.members.values())

    def begin_waiting(self) -> None:
        """Time that the driver spent on other things does not count against the cluster."""
        self._had_movers_at = time.monotonic()

    def send(self, member: Member, command: str, argument: object, answer: _Answer = _Answer.NOTHING) -> None:
        """Have a supervisor run a command, once it has run all that were sent before."""
        member.last_command = getattr(member.actor, command).remote(argument, after=member.last_command)
        self._calls[member.last_command] = _OpenCall(member, answer)

    def use(self, setup: Setup) -> None:
        """Turn to the next job. A node that is still at the last one's checks may well fail them, which is ignored."""
        self._setup = setup
        self._checks = []
        for reply, call in self._calls.items():
            if call.answer is _Answer.CHECK:
                self._calls[reply] = call._replace(answer=_Answer.NOTHING)
        for member in self.members.values():
            member.checked = []
            member.ready = True
            self.send(member, "use", setup)

    def require(self, check: Task[Any]) -> int:
        """Have every node run this, and those that join later. Returns its place in a member's `checked`."""
        self._checks.append(check)
        for member in self.members.values():
            if member.ready:
                self._check(member)
        return len(self._checks) - 1

    def wait(self) -> list[tuple[Member, NodeReport | None]]:
        """The reports that come within a moment. None stands for a supervisor's death."""
        self.rescale()
        reports: list[tuple[Member, NodeReport | None]] = []
        for reply in self._replies():
            call = self._calls.pop(reply)
            if self.members.get(call.member.node) is not call.member:  # it has been lost since
                continue
            if report := self._take(call, reply):
                reports.append((call.member, report))
        self._warnings.log_older_than(GATHER_SECONDS)
        reports += [(member, None) for member in self._gone]
        self._gone.clear()
        return reports

    def rescale(self) -> None:
        """Ask for movers until they fit the cluster as it is now."""
        if time.monotonic() < self._survey_due:
            return
        self._survey_due = time.monotonic() + SURVEY_SECONDS
        self._survey()
        state = self._state
        memory = self._setup.memory
        with contextlib.suppress(InputError):  # the cluster has shrunk, and its nodes may come back
            self._request = sizing.size(state, memory, self._asked)
        request = self._request
        started = {node: member.report.memory // memory for node, member in self.members.items()}
        asked = {node: member.quota.movers for node, member in self.members.items()}
        shares = sizing.spread(state, request, memory, started, asked)
        on_caller = {}
        if state.caller and request.on_caller:
            on_caller[state.caller.node] = request.on_caller
        for node in {*shares, *on_caller, *self.members}:
            self._set_quota(node, Quota(shares.get(node, 0), request.cpus, on_caller.get(node, 0)))
        unplaced = max(request.movers - sum(shares.values()), 0)
        self._seek(unplaced if state.may_grow else 0)
        self.size = sum(member.asked for member in self.members.values()) + unplaced
        self._check_timeout()

    def close(self) -> None:
        if stops := [member.actor.stop.remote() for member in self.members.values() if member.report.started]:
            ray.wait(stops, num_returns=len(stops), timeout=STOP_SECONDS + 1)
        self._warnings.log_older_than(0)
        try:
            if self.events.losses:
                self._survey()
                self.events.close()
        finally:
            self._seek(0)
            while self.members:
                _, member = self.members.popitem()
                ray.kill(member.actor)  # its movers end with it
            self._calls.clear()

    def _replies(self) -> list[Any]:
        """Those that are there after a moment. A command that merely returns is no news, and ends no wait."""
        awaited = [reply for reply, call in self._calls.items() if call.answer is not _Answer.NOTHING]
        if not awaited:
            time.sleep(SURVEY_SECONDS / 10)
            return []
        ray.wait(awaited, timeout=SURVEY_SECONDS)
        ready, _ = ray.wait(list(self._calls), num_returns=len(self._calls), timeout=0)
        return list(ready)

    def _take(self, call: _OpenCall, reply: Any) -> NodeReport | None:
        try:
            answer = ray.get(reply)
        except ray.exceptions.RayError as error:
            self._take_failure(call.member, cause_of(error))
            return None
        if call.answer is _Answer.REPORT:
            return self._take_report(call.member, answer)
        if call.answer is _Answer.CHECK:
            self._take_check(call.member, answer)
        return None

    def _take_failure(self, member: Member, failure: BaseException) -> None:
        """A supervisor that has failed a call runs no later command. It is replaced, unless it would fail again."""
        if not member.report.started and not is_node_leaving(failure):
            self._failed_starts += 1
        if is_loss(failure) and self._failed_starts <= MAX_FAILED_STARTS * (len(self.members) + 1):
            self._lose(member, last_line(failure))
        elif isinstance(failure, ReshardError) or member.report.started:
            raise failure from None
        else:
            raise cannot_start(failure) from None

    def _take_check(self, member: Member, checked: Checked) -> None:
        if checked.failure:
            raise checked.failure
        member.checked += checked.results
        member.ready = len(member.checked) == len(self._checks)
        if not member.ready:
            self._check(member)

    def _take_report(self, member: Member, report: NodeReport) -> NodeReport:
        self._calls[member.actor.report.remote()] = _OpenCall(member, _Answer.REPORT)
        if report.started != member.report.started:
            member.changed_at = time.monotonic()
            self._failed_starts = 0
        self.events.answered(member.node)
        for cause in report.causes:
            self.events.lost(member.node, cause)
        for message in report.warnings:
            self._warnings.hear(message, self.events.name(member.node))
        member.report = report
        if failure := report.failures.get(None):
            raise failure
        return report

    def _check(self, member: Member) -> None:
        member.ready = False
        self.send(member, "check", self._checks[len(member.checked) :], _Answer.CHECK)

    def _set_quota(self, node: str, quota: Quota) -> None:
        member = self.members.get(node)
        if member is None:
            place = NodeAffinitySchedulingStrategy(node, soft=False)
            actor = _RemoteSupervisor.options(scheduling_strategy=place).remote(self._setup, quota)
            member = Member(node, actor, quota)
            self.members[node] = member
            self._check(member)
            self._calls[actor.report.remote()] = _OpenCall(member, _Answer.REPORT)
        elif quota != member.quota:
            member.quota = quota
            member.changed_at = time.monotonic()
            self.send(member, "resize", quota)

    def _lose(self, member: Member, cause: str) -> None:
        for _ in range(member.report.started):
            self.events.lost(member.node, cause)
        self._gone.append(self.members.pop(member.node))
        ray.kill(member.actor)
        self._seen_at[member.node] = time.monotonic()  # its CPUs still look busy

    def _seek(self, count: int) -> None:
        """Show the autoscaler this many movers, in place of those that it was shown before."""
        known_nodes = sorted(node.id for node in self._state.nodes)
        demand = scout.Demand(count, self._request.cpus, self._setup.memory, known_nodes)
        if demand == self._demand:
            return
        if self._scout is not None:
            ray.kill(self._scout)
        self._demand = demand
        self._scout = scout.send(demand) if count else None

    def _survey(self) -> None:
        """See which nodes are alive, and what is free on them."""
        alive = {node.id: node for node in cluster.nodes()}
        for member in list(self.members.values()):
            if member.node not in alive:
                self._lose(member, "its node is dead")
        self.events.surveyed(alive)
        self._state = dataclasses.replace(self._state, nodes=list(alive.values()), free=self._free_now())

    def _free_now(self) -> dict[str, tuple[float, float]]:
        """Each node's free CPUs and memory, with what our movers hold. Where those change, the last figures."""
        free = dict(self._state.free)
        now = time.monotonic()
        first_survey = not self._seen_at
        for node, left in cluster.free_resources().items():
            changed_at = self._seen_at.setdefault(node, -math.inf if first_survey else now)
            report = NodeReport()
            settling = LAG_SECONDS
            if member := self.members.get(node):
                report = member.report
                changed_at = member.changed_at
                if report.started < member.asked and any(free.get(node, ())):
                    settling = PATIENCE_SECONDS
            if now >= changed_at + settling:
                free[node] = round(left.get("CPU", 0) + report.cpus, 4), left.get("memory", 0) + report.memory
            elif self._asked is None and self._scout is None:  # a new node may have been launched for somebody else
                free.setdefault(node, (0, 0))
        return free

    def _check_timeout(self) -> None:
        started = self.started
        now = time.monotonic()
        if self._had_movers and not started:
            self.events.reset_wait()
        if started or self._had_movers:
            self._had_movers_at = now
        self._had_movers = started > 0
        needs = f"{self._request.cpus:g} CPU and {self._setup.memory >> 20} MiB"
        no_room = not started and not sizing.has_room(self._state, self._request, self._setup.memory)
        self.events.waiting(started, self.size, needs, self._timeout, no_room)
        if now - self._had_movers_at > self._timeout:
            free = ray.available_resources()
            raise StorageError(
                f"No mover has started in {self._timeout:g} s. Each needs {needs} on one node, and the cluster has "
                f"{free.get('CPU', 0):g} CPUs and {int(free.get('memory', 0)) >> 20} MiB free. "
                "See `ray status`, then add nodes, lower --memory-per-worker or raise RESHARD_WAIT_SECONDS, and run "
                "the same command again."
            )


_RemoteSupervisor = ray.remote(num_cpus=0)(Supervisor)
