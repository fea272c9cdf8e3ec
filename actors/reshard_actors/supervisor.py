"""The actor on each node that owns its movers. The driver talks only to these.

Ray starts an async actor's calls in any order. So each command takes the result of the one before as `after`, which
makes Ray hold it back until that one has returned.
"""

import asyncio
import contextlib
import pickle
from collections import defaultdict, deque
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from reshard.run.executor import Series
from reshard.run.mover.worker import Setup, Task, Worker
from reshard_actors.failures import (
    cannot_start,
    cause_of,
    die_on_sigterm,
    is_loss,
    is_node_leaving,
    last_line,
    with_traceback_noted,
)
from reshard_actors.logs import Message, WarningQueue
from reshard_actors.messages import Checked, Finished, Item, NodeReport, Order, Quota, as_ranges, unpack
from reshard_actors.mover import Mover

MAX_FAILED_STARTS = 5  # in a row, for each mover
REPORT_SECONDS = 0.5  # the longest that news waits
STOP_SECONDS = 10.0
RETRY_SECONDS = 1.0  # before a node that is leaving is asked for a mover again
BUNDLE = 16  # the most tasks in one call to a mover


@dataclass(eq=False)
class _Handle:
    actor: Any
    cpus: float  # 0 on the caller's
    setup: Setup  # the one that it is known to have
    started: bool = False
    load: int = 0


class Supervisor:
    def __init__(self, setup: Setup, quota: Quota) -> None:
        die_on_sigterm()
        self._setup = setup
        self._quota = quota
        self._worker = Worker(setup)
        self._place = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=False)
        self._movers: list[_Handle] = []
        self._series: dict[int, Series] = {}
        self._queue = deque[tuple[Item, Series]]()
        self._results = defaultdict[int, dict[int, Any]](dict)
        self._report = NodeReport()
        self._news = False
        self._urgent = asyncio.Event()
        self._unfinished = 0  # tasks, queued or with a mover
        self._low_mark = 0  # with no more unfinished tasks than this, the driver is told at once
        self._failed_starts = 0
        self._begun = False
        self._stopped = False
        self._calls: set[asyncio.Task[None]] = set()
        self._warnings = WarningQueue()
        self._warnings.capture()

    async def check(self, tasks: Sequence[Task[Any]], after: object = None) -> Checked:
        """Run these here. The first call also starts the movers.

        A failure is returned, not raised: its job may have ended meanwhile, and the next job's commands must still run.
        """
        if not self._begun:
            self._begun = True
            self._fill()
        try:
            return Checked([await asyncio.to_thread(task.run, self._worker) for task in tasks])
        except Exception as error:
            return Checked([], with_traceback_noted(error))

    async def use(self, setup: Setup, after: object = None) -> None:
        """Turn to the next job. The driver has heard of every task of the last."""
        self._setup = setup
        self._worker = Worker(setup)
        self._series.clear()

    async def resize(self, quota: Quota, after: object = None) -> None:
        self._quota = quota
        self._fill()

    async def order(self, orders: list[Order], after: object = None) -> None:
        for key, packed, ranges in orders:
            if packed is not None:
                data = packed if isinstance(packed, bytes) else await packed
                self._series[key] = await asyncio.to_thread(unpack, data)
            series = self._series[key]
            for numbers in ranges:
                self._queue.extend(((key, number), series) for number in numbers)
                self._unfinished += len(numbers)
        self._low_mark = self._unfinished // 2
        self._feed()

    async def report(self) -> NodeReport:
        """Returns once there is news: at once if the node needs work, and else with all of a moment's."""
        while not self._urgent.is_set():
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._urgent.wait(), REPORT_SECONDS)
            self._note_warnings(self._warnings.take_all())
            if self._news:
                break
        self._urgent.clear()
        self._note_warnings(self._warnings.take_all())
        report = self._report
        self._report = NodeReport()
        self._news = False
        self._low_mark = 0
        for key, results in self._results.items():
            total = self._series[key].total(results)
            report.done[key] = Finished(as_ranges(sorted(results)), pickle.dumps(total))
        self._results.clear()
        up = self._started_movers()
        report.started = len(up)
        report.cpus = sum(mover.cpus for mover in up)
        report.memory = sum(self._setup.memory for mover in up if mover.cpus)
        return report

    async def drop(self, keys: list[int], after: object = None) -> None:
        """Forget the tasks of these series that no mover has yet."""
        self._give_back(lambda item: item[0] in keys)

    async def stop(self) -> None:
        """Return when no task is running, or ever will. A kill takes effect some time after it returns."""
        self._stopped = True
        busy = [mover for mover in self._movers if mover.load]
        if busy:
            stops = [asyncio.ensure_future(_outcome(mover.actor.stop.remote())) for mover in busy]
            await asyncio.wait(stops, timeout=STOP_SECONDS)
        for mover in self._movers[:]:
            self._remove(mover)

    def _fill(self) -> None:
        """Bring the movers up to the quota."""
        self._keep(self._quota.movers, self._quota.cpus)
        self._keep(self._quota.on_caller, cpus=0)

    def _keep(self, count: int, cpus: float) -> None:
        """Have this many movers that declare CPUs, or that declare none.

        Those that have started are kept. Others are withdrawn if they are too many, or ask for the wrong share.
        """
        movers = [mover for mover in self._movers if bool(mover.cpus) == bool(cpus)]
        have = len(movers)
        for mover in reversed(movers):
            if not mover.started and (have > count or mover.cpus != cpus):
                self._remove(mover)
                have -= 1
        if self._stopped:
            return
        remote = _RemoteMover.options(
            max_concurrency=self._setup.lanes,
            scheduling_strategy=self._place,
            num_cpus=cpus,
            memory=self._setup.memory if cpus else None,
        )
        for _ in range(count - have):
            mover = _Handle(remote.remote(self._setup), cpus, self._setup)
            self._movers.append(mover)
            self._spawn(self._start(mover))

    async def _start(self, mover: _Handle) -> None:
        _, failure = await _outcome(mover.actor.start.remote())
        if mover not in self._movers:
            return
        if failure:
            await self._start_another(mover, failure)
            return
        mover.started = True
        self._failed_starts = 0
        self._news = True
        if len(self._started_movers()) in (1, len(self._movers)):  # the first, or the last
            self._urgent.set()
        self._feed()
        await self._listen(mover)

    async def _listen(self, mover: _Handle) -> None:
        """Pass a mover's warnings on. The call that stays open for them is also what shows an idle mover's death."""
        while True:
            message, failure = await _outcome(mover.actor.warning.remote())
            if failure:
                self._lose(mover, failure)
                return
            self._note_warnings([message])

    def _note_warnings(self, messages: list[Message]) -> None:
        if messages:
            self._report.warnings += messages
            self._news = True

    def _started_movers(self) -> list[_Handle]:
        return [mover for mover in self._movers if mover.started]

    async def _start_another(self, mover: _Handle, failure: BaseException) -> None:
        """Replace a mover that did not start, unless the next would fare no better."""
        self._remove(mover)
        if is_node_leaving(failure):
            await asyncio.sleep(RETRY_SECONDS)
        else:
            self._failed_starts += 1
        if is_loss(failure) and self._failed_starts <= MAX_FAILED_STARTS * (len(self._movers) + 1):
            self._fill()
        else:
            self._fail(None, cannot_start(failure))

    def _feed(self) -> None:
        """Idle movers first, so that a short job still uses them all. One call waits in each, to be taken at once."""
        up = self._started_movers()
        window = self._setup.lanes + 1
        for load in range(window):
            for mover in up:
                if self._queue and mover.load == load and not self._stopped:
                    fair_share = len(self._queue) // (2 * window * len(up))
                    size = min(max(fair_share, 1), BUNDLE)
                    mover.load += 1
                    self._spawn(self._run(mover, [self._queue.popleft() for _ in range(size)]))
        if not up:
            self._give_back(lambda item: True)

    async def _run(self, mover: _Handle, bundle: list[tuple[Item, Series]]) -> None:
        items = [item for item, _ in bundle]
        try:
            tasks = pickle.dumps([series.task(number) for (_, number), series in bundle])
            setup = self._setup
            new_setup = None if setup is mover.setup else setup
            results, failure = await _outcome(mover.actor.run.remote(tasks, new_setup))
            if not failure:
                mover.setup = setup
        except Exception as error:
            results = None
            failure = with_traceback_noted(error)
        mover.load -= 1
        self._unfinished -= len(items)
        self._news = True
        if failure is None:
            for (key, number), result in zip(items, pickle.loads(results), strict=True):
                self._results[key][number] = result
        elif is_loss(failure):
            self._report.lost += items
            self._lose(mover, failure)
        else:
            self._report.returned += items
            for key, _ in items:
                self._fail(key, failure)
        if self._unfinished <= self._low_mark:
            self._urgent.set()
        self._feed()

    def _give_back(self, unwanted: Callable[[Item], bool]) -> None:
        if items := [item for item, _ in self._queue if unwanted(item)]:
            self._queue = deque(entry for entry in self._queue if not unwanted(entry[0]))
            self._unfinished -= len(items)
            self._report.returned += items
            self._urgent.set()

    def _lose(self, mover: _Handle, failure: BaseException) -> None:
        if mover in self._movers:
            self._report.causes.append(last_line(failure))
            self._remove(mover)
            self._urgent.set()
            self._fill()
            self._feed()

    def _fail(self, key: int | None, failure: BaseException) -> None:
        self._report.failures.setdefault(key, failure)
        self._urgent.set()

    def _remove(self, mover: _Handle) -> None:
        self._movers.remove(mover)
        ray.kill(mover.actor)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        call = asyncio.ensure_future(work)
        self._calls.add(call)  # the loop itself would let go of it
        call.add_done_callback(self._ended)

    def _ended(self, call: asyncio.Task[None]) -> None:
        self._calls.discard(call)
        if call.cancelled():
            return
        if error := call.exception():
            self._fail(None, with_traceback_noted(error))


# Out of order, so that a stop never queues behind a call that waits for a lane.
_RemoteMover = ray.remote(concurrency_groups={"control": 1, "warnings": 1}, allow_out_of_order_execution=True)(Mover)


async def _outcome(reply: Any) -> tuple[Any, BaseException | None]:
    try:
        return await reply, None
    except ray.exceptions.RayError as error:
        return None, cause_of(error)
