"""Retries against a store that sheds load, on a simulated clock."""

import heapq
import itertools
import random
import threading
from types import SimpleNamespace

import pytest

from reshard.errors import StorageError
from reshard.storage.retry import RetryPolicy, ThrottledError, TransientError

LATENCY = 0.02


class Simulation:
    """Threads that run one at a time, each when the clock reaches the end of its sleep."""

    def __init__(self):
        self.now = 0.0
        self._sleepers = []
        self._order = itertools.count()
        self._idle = threading.Semaphore(0)

    def sleep(self, seconds):
        alarm = self._alarm(seconds)
        self._idle.release()
        alarm.wait()

    def _alarm(self, seconds):
        alarm = threading.Event()
        heapq.heappush(self._sleepers, (self.now + seconds, next(self._order), alarm))
        return alarm

    def run(self, lanes):
        failures = []

        def thread(lane, alarm):
            alarm.wait()
            try:
                lane()
            except Exception as error:
                failures.append(error)
            self._idle.release()

        for lane in lanes:
            threading.Thread(target=thread, args=(lane, self._alarm(0)), daemon=True).start()
        while self._sleepers:
            self.now, _, alarm = heapq.heappop(self._sleepers)
            alarm.set()
            self._idle.acquire()
        assert failures == []

    def policy(self):
        """One process's, with the default options."""
        policy = RetryPolicy()
        policy._pause = self.sleep
        policy._pace._turnstile = SimulatedLock(self)
        return policy


class SimulatedLock:
    def __init__(self, simulation):
        self._simulation = simulation
        self._queue = []

    def __enter__(self):
        turn = threading.Event()
        self._queue.append(turn)
        if len(self._queue) > 1:
            self._simulation._idle.release()
            turn.wait()

    def __exit__(self, *error):
        del self._queue[0]
        if self._queue:
            simulation = self._simulation
            heapq.heappush(simulation._sleepers, (simulation.now, next(simulation._order), self._queue[0]))


class Store:
    """It takes `rate(now)` requests a second, and saves up a quarter of a second's."""

    def __init__(self, simulation, rate):
        self._simulation = simulation
        self._rate = rate
        self._tokens = 0.0
        self._filled_at = 0.0
        self.taken = []
        self.shed = 0

    def request(self):
        self._simulation.sleep(LATENCY)
        now = self._simulation.now
        rate = self._rate(now)
        self._tokens = min(self._tokens + (now - self._filled_at) * rate, max(rate / 4, 1))
        self._filled_at = now
        if self._tokens < 1:
            self.shed += 1
            raise ThrottledError("SlowDown")
        self._tokens -= 1
        self.taken.append(now)


@pytest.fixture
def simulation(monkeypatch):
    running = Simulation()
    clock = SimpleNamespace(monotonic=lambda: running.now)
    monkeypatch.setattr("reshard.storage.pace.time", clock)
    monkeypatch.setattr("reshard.storage.retry.random", random.Random(0))
    return running


def write(simulation, store, processes, lanes, requests):
    left = iter(range(requests))

    def lane(policy):
        return lambda: [policy.run("write", store.request) for _ in left]

    policies = [simulation.policy() for _ in range(processes)]
    simulation.run([lane(policy) for policy in policies for _ in range(lanes)])
    assert len(store.taken) == requests


def test_one_process_settles_at_the_rate_that_the_store_takes(simulation):
    store = Store(simulation, lambda now: 20)
    write(simulation, store, processes=1, lanes=64, requests=1200)
    assert simulation.now < 1.1 * 1200 / 20
    assert store.shed < 0.75 * 1200


def test_many_processes_all_finish_and_keep_the_store_busy(simulation):
    store = Store(simulation, lambda now: 10)
    write(simulation, store, processes=64, lanes=2, requests=1000)
    assert store.taken[900] < 1.05 * 900 / 10


def test_the_rate_comes_back_within_seconds(simulation):
    store = Store(simulation, lambda now: 2 if now < 60 else 1e6)
    write(simulation, store, processes=1, lanes=4, requests=2500)
    in_a_second = [now for now in store.taken if 65 <= now < 66]
    assert len(in_a_second) > 0.95 * 4 / LATENCY


def test_a_process_whose_requests_all_lose_for_half_an_hour_goes_on(simulation):
    store = Store(simulation, lambda now: 0 if now < 1800 else 1)
    write(simulation, store, processes=1, lanes=2, requests=4)


def test_a_store_that_takes_nothing_for_about_an_hour_ends_the_job(simulation):
    store = Store(simulation, lambda now: 0)

    def lane():
        with pytest.raises(StorageError, match=r"tried 300 times, in which the store took no request.*Lower --workers"):
            simulation.policy().run("write", store.request)

    simulation.run([lane])
    assert 3300 < simulation.now < 4000


def test_one_unlucky_request_is_not_given_up_while_others_pass():
    policy = RetryPolicy(attempts=2, backoff=1e-9)
    faults = [ThrottledError("SlowDown"), TransientError("reset")] * 100

    def unlucky():
        policy.run("write another", lambda: None)
        if faults:
            raise faults.pop()

    policy.run("write", unlucky)
    assert faults == []
