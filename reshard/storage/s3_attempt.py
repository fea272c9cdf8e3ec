"""One attempt at an S3 request, on a thread of its own, so that it can be watched and given up."""

import io
import re
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from reshard.storage.retry import TransientError
from reshard.storage.s3_connection import Connection
from reshard.storage.s3_sockets import LINE, Line

Reply = dict[str, Any]
SLICE = 1 << 20  # of a body, in one read or write
# What a write's reply always has. A 200 without it is an error that was cut off, or that a gateway has replaced.
_RECEIPTS = {
    "put_object": "ETag",
    "upload_part": "ETag",
    "create_multipart_upload": "UploadId",
    "complete_multipart_upload": "ETag",
}


@dataclass
class S3Request:
    method: str  # of botocore's client
    fields: dict[str, Any]
    into: memoryview | None = None  # for the reply's body, which otherwise comes back as bytes
    repeats: int = 0  # times that it was made again for being slow
    was_overtaken: bool = False  # whether one of those attempts was left to go on

    @property
    def size(self) -> int:
        """The bytes that it is known to move."""
        return len(self.fields.get("Body", b"") if self.into is None else self.into)


class Attempt:
    def __init__(self, connection: Connection, request: S3Request) -> None:
        self.line = Line(connection.limits, is_fresh=request.repeats > 0)
        self.moved = 0  # bytes of a body, either way
        self._moved_at = 0.0
        self._request = request
        self._body: _Body | None = None
        self._outcome: Reply | BaseException = {}
        self._thread = threading.Thread(target=self._run, args=(connection,), daemon=True)

    def start(self) -> None:
        self._thread.start()

    def has_ended(self, within: float = 0.0) -> bool:
        self._thread.join(within)
        return not self._thread.is_alive()

    def reply(self) -> Reply:
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    @property
    def seconds(self) -> float:
        """How long it has been on the network."""
        asked_at = self.line.asked_at
        return 0.0 if asked_at is None else time.monotonic() - asked_at

    @property
    def idle_seconds(self) -> float:
        """How long it has moved no slice."""
        return min(self.seconds, time.monotonic() - self._moved_at)

    def withdraw(self) -> bool:
        """Cut it, if the store cannot have all of the request yet, and so will never act on it."""
        with self.line.lock:
            if self.line.has_sent and (self._body is None or self._body.is_spent):
                return False
            self.line.cut()
            return True

    def _run(self, connection: Connection) -> None:
        LINE.set(self.line)
        try:
            self._outcome = self._exchange(connection)
        except BaseException as error:
            self._outcome = error

    def _exchange(self, connection: Connection) -> Reply:
        request = self._request
        fields = request.fields
        if fields.get("Body"):
            self._body = _Body(fields["Body"], self.line, self._count)
            fields = fields | {"Body": self._body}
        reply = connection.request(request.method, fields)
        receipt = _RECEIPTS.get(request.method)
        if receipt and receipt not in reply:
            raise TransientError(f"the reply has no {receipt}")
        stream = reply.get("Body")
        if stream is not None:
            try:
                if request.into is None:
                    reply["Body"] = self._read_whole(stream)
                else:
                    self._read_range(reply, stream, request.into)
            finally:
                stream.close()
        return reply

    def _count(self, size: int) -> None:
        self.moved += size
        self._moved_at = time.monotonic()

    def _read_whole(self, stream: Any) -> bytes:
        whole = io.BytesIO()
        while chunk := stream.read(SLICE):
            self._count(whole.write(chunk))
        return whole.getvalue()

    def _read_range(self, reply: Reply, stream: Any, into: memoryview) -> None:
        span = re.match(r"bytes (\d+)-(\d+)", reply.get("ContentRange", ""))  # a proxy may leave out the length
        size = reply.setdefault("ContentLength", int(span[2]) - int(span[1]) + 1 if span else len(into))
        if size != len(into):  # the caller finds that the object is too short
            return
        done = 0
        while done < size:
            chunk = stream.read(min(size - done, SLICE))
            if not chunk:
                raise TransientError(f"the reply ended after {done} of {size} bytes")
            with self.line.lock:
                self.line.require_uncut()  # or the buffer is in other use by now
                into[done : done + len(chunk)] = chunk
            done += len(chunk)
            self._count(len(chunk))
        if stream.read(1):
            raise TransientError(f"the reply is longer than the {size} bytes asked for")


class _Body:
    """The caller's buffer as a file for botocore, uncopied."""

    def __init__(self, data: memoryview, line: Line, count: Callable[[int], None]) -> None:
        self.is_spent = False  # whether its last slice has been handed out
        self._data = data
        self._line = line
        self._count = count
        self._at = 0

    def __len__(self) -> int:
        return len(self._data)

    def read(self, size: int = -1) -> memoryview | bytes:
        """Give a slice, whatever size is asked for, which saves most of the calls."""
        with self._line.lock:
            self._line.require_uncut()
            chunk = self._data[self._at : self._at + SLICE]
            self._at += len(chunk)
            self._count(len(chunk))
            if self._at < len(self._data):
                return chunk
            self.is_spent = True
            return bytes(chunk)  # from here on the attempt may outlive the caller's use of the buffer

    def tell(self) -> int:
        return self._at

    def seek(self, position: int) -> None:
        self._at = position
        self.is_spent = False
