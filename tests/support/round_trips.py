"""Count the requests that a job makes one after another, which is what a store's latency multiplies.

    with FaultProxy(server) as proxy, round_trips(proxy) as trips:
        reshard.convert(..., dst_options=proxy.options)
    assert len(trips) <= 20, described(trips)

Requests are held until the client can do nothing more without an answer, and are then answered together. That is one
round trip. Threads that wait for a CPU count as working, so a busy machine gives the same count.
"""

import contextlib
import threading
import time
from unittest import mock

import psutil

LOOK_SECONDS = 0.01
IDLE_LOOKS = 4  # in a row, since a thread that waits for the interpreter seems idle for a moment
LONGEST_HOLD_SECONDS = 5.0  # for a client that spins while it waits


@contextlib.contextmanager
def round_trips(proxy):
    """A list that gains the requests of each round trip. The client is this process, or any that it has started."""
    trips = []
    held = []  # requests, each with the event that lets it go
    ending = threading.Event()
    ignored = _library_threads()

    def hold(request):
        held.append((request, threading.Event()))
        return held[-1][1]

    def answer():
        with proxy.lock:
            waiting = held[:]
            held.clear()
        if waiting:
            trips.append([request for request, _ in waiting])
        for _, event in waiting:
            event.set()

    def keep_answering():
        ignored.add(threading.get_native_id())
        while not ending.wait(LOOK_SECONDS):
            if held:
                _wait_until_idle(held, ignored)
                answer()

    earlier_rule = proxy.rule
    proxy.rule = hold
    thread = threading.Thread(target=keep_answering, daemon=True)
    thread.start()
    try:
        with mock.patch("reshard.storage.s3_stragglers.REPEATS", 0):  # a request that is held is no straggler
            yield trips
    finally:
        proxy.rule = earlier_rule
        ending.set()
        thread.join()
        answer()


def described(trips):
    """A line for each round trip."""
    lines = []
    for number, trip in enumerate(trips, 1):
        requests = [f"{request.method} {request.key or request.query.get('prefix')}" for request in trip]
        lines.append(f"{number:3} {', '.join(requests)}")
    return "\n".join(lines)


def _library_threads():
    """Those that Python did not start. Ray leaves some behind, whose timers would pass for work on a busy machine."""
    every = {thread.id for thread in psutil.Process().threads()}
    return every - {thread.native_id for thread in threading.enumerate()}


def _wait_until_idle(held, ignored):
    deadline = time.monotonic() + LONGEST_HOLD_SECONDS
    processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
    idle_looks = 0
    while idle_looks < IDLE_LOOKS and time.monotonic() < deadline:
        count = len(held)
        time.sleep(LOOK_SECONDS)
        is_idle = not any(_is_working(process, ignored) for process in processes) and len(held) == count
        idle_looks = idle_looks + 1 if is_idle else 0


def _is_working(process, ignored):
    """Whether any other thread runs, could run, or waits for a disk."""
    try:
        threads = [thread.id for thread in process.threads() if thread.id not in ignored]
        states = {psutil.Process(thread).status() for thread in threads}  # Linux gives each thread a process's entry
    except psutil.ZombieProcess:
        return False
    except psutil.NoSuchProcess:
        return process.is_running()  # it was a thread that ended
    return not states.isdisjoint([psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP])
