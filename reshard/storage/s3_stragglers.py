"""Make an S3 request again, on a new connection, when it is far slower than its peers.

A request that is cut off may still be carried out later, if the store has all of it. So:

- one that changes no object, or that has not been sent whole, is cut and made again;
- a PUT that has been sent whole is left to go on, and is overtaken. Whatever changes that object next waits for it;
- a delete or a join is waited for. A late delete could remove what another process has written since.
"""

import statistics
import threading
from collections import defaultdict, deque

from reshard.storage.checksums import md5_hex
from reshard.storage.retry import RetryPolicy, TransientError
from reshard.storage.s3_attempt import Attempt, Reply, S3Request
from reshard.storage.s3_connection import Connection
from reshard.storage.s3_sockets import shun

GRACE = 3.0  # seconds that any request may lose
SLOWER = 4  # times as slow as its peers, beyond the grace
REPEATS = 3  # of one request, each with twice the patience. After them only a stall ends it
PEERS = 32  # the latest requests of a kind, whose median is the usual pace
FEWEST_PEERS = 3
ASSUMED_PACE = 0.25  # seconds a MiB, until there are enough peers
POLL = 0.2  # seconds
MIB = 1 << 20
_PUTS = ("put_object", "upload_part")
_JOIN = "complete_multipart_upload"
_CHANGES = (*_PUTS, _JOIN, "delete_object")


class Stragglers:
    """One process's watch over its requests to one store."""

    def __init__(self, retry: RetryPolicy) -> None:
        self._retry = retry
        self._lock = threading.Lock()
        self._paces = defaultdict[tuple[str, bool], deque[float]](lambda: deque(maxlen=PEERS))
        self._overtaken: list[tuple[S3Request, Attempt]] = []

    def send(self, connection: Connection, request: S3Request) -> Reply:
        """The reply of the first attempt that is not too slow."""
        if request.method in _CHANGES:
            self._outwait(self._earlier_puts(request))
        reply = self._race(connection, request)
        if request.was_overtaken and not _is_final(request, reply):
            # Whichever attempt landed last has set the ETag, and only a write after all of them is known to be last.
            self._outwait(self._attempts_of(request))
            request.repeats = REPEATS
            reply = self._race(connection, request)
        return reply

    def _race(self, connection: Connection, request: S3Request) -> Reply:
        while True:
            attempt = Attempt(connection, request)
            try:
                attempt.start()
                has_ended = self._watch(request, attempt)
            except BaseException:
                attempt.line.cut()
                if self._retry.stopped.is_set():  # so that no thread outlives a job that stops
                    attempt.has_ended(within=POLL)
                raise
            if has_ended:
                reply = attempt.reply()
                self._note_pace(request, attempt)
                return reply
            self._note_pace(request, attempt)  # so that a network that has slowed for everyone becomes the usual
            shun(attempt.line.address)
            request.repeats += 1

    def _watch(self, request: S3Request, attempt: Attempt) -> bool:
        """Wait for the attempt to end. False if the request should be made again instead."""
        while not attempt.has_ended(within=POLL):
            self._require_running()
            # A store keeps a long join alive with blanks, which only the socket's own time limit sees.
            if request.method != _JOIN and attempt.idle_seconds > self._retry.stall_timeout:
                shun(attempt.line.address)
                raise TimeoutError
            if self._is_slow(request, attempt) and self._give_up(request, attempt):
                return False
        return True

    def _is_slow(self, request: S3Request, attempt: Attempt) -> bool:
        """Whether it lags, judged by what it has moved so far: so a large request that is dead costs no more."""
        if request.repeats >= REPEATS:
            return False
        patience = GRACE + SLOWER * self._usual_seconds(request, attempt)
        return attempt.seconds > patience * 2.0**request.repeats

    def _usual_seconds(self, request: S3Request, attempt: Attempt) -> float:
        """How long its peers take to get as far."""
        with self._lock:
            paces = list(self._paces[_kind(request)])
        if len(paces) >= FEWEST_PEERS:
            return statistics.median(paces) * _work(attempt)
        # The assumed pace suits a poor link. An attempt that was faster until it stopped is its own best peer.
        moving_seconds = attempt.seconds - attempt.idle_seconds
        return min(ASSUMED_PACE * _work(attempt), ASSUMED_PACE + moving_seconds)

    def _give_up(self, request: S3Request, attempt: Attempt) -> bool:
        """Stop waiting for a slow attempt, if that is safe."""
        if request.method not in _CHANGES:
            attempt.line.cut()
            return True
        if attempt.withdraw():
            return True
        if request.method not in _PUTS:
            return False
        request.was_overtaken = True
        with self._lock:
            self._overtaken = [(of, late) for of, late in self._overtaken if not late.has_ended()]
            self._overtaken.append((request, attempt))
        return True

    def _note_pace(self, request: S3Request, attempt: Attempt) -> None:
        with self._lock:
            self._paces[_kind(request)].append(attempt.seconds / _work(attempt))

    def _attempts_of(self, request: S3Request) -> list[Attempt]:
        with self._lock:
            return [late for of, late in self._overtaken if of is request]

    def _earlier_puts(self, request: S3Request) -> list[Attempt]:
        """The overtaken attempts of other requests that could still write this request's object."""
        with self._lock:
            others = [(of, late) for of, late in self._overtaken if of is not request and of.method == "put_object"]
        return [late for of, late in others if of.fields["Key"] == request.fields["Key"]]

    def _outwait(self, attempts: list[Attempt]) -> None:
        """Wait until each has been answered, or has stalled."""
        for attempt in attempts:
            while not attempt.has_ended(within=POLL) and attempt.idle_seconds <= self._retry.stall_timeout:
                self._require_running()
            attempt.line.cut()

    def _require_running(self) -> None:
        if self._retry.stopped.is_set():
            raise TransientError("the job is stopping")


def _kind(request: S3Request) -> tuple[str, bool]:
    """What makes requests peers. A small one's time is latency, and a large one's is bandwidth."""
    return request.method, request.size >= MIB


def _work(attempt: Attempt) -> float:
    """The MiB that it has moved, and one more for the round trip."""
    return 1 + attempt.moved / MIB


def _is_final(request: S3Request, reply: Reply) -> bool:
    """Whether the reply stays true if an overtaken attempt lands after it. With KMS, each write has its own ETag."""
    if "IfNoneMatch" in request.fields:
        return True
    md5 = md5_hex(request.fields["Body"])
    return bool(reply["ETag"].strip('"') == md5)
