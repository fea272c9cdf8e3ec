"""What an attempt has written so far: upload ids, parts and receipts, kept in the journal as a series of logs."""

import contextlib
import json
import math
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Self

from zlib_ng import zlib_ng

from reshard.digest import summed
from reshard.errors import ReshardError, StorageError
from reshard.ops.base import Distance
from reshard.planner.outlines import Fragment
from reshard.run.commit.journal import Claim, Claimed, SupersededError, listed, numbers
from reshard.run.mover.move import Receipt
from reshard.run.mover.stream import added
from reshard.sources.unpublished import JOURNAL
from reshard.storage import Writer
from reshard.storage.parallel import overlapped

# A killed job loses the receipts of at most about this long, or of this many bytes or this share of the job.
SAVE_SECONDS = 1.0
SAVE_BYTES = 128 << 20
SAVE_SHARE = 0.01
LAST_SAVE_SECONDS = 2.0  # `ray job stop` allows three
_LOG = re.compile(rf"{re.escape(JOURNAL)}log-(?P<attempt>\w+)-\d+-\d+-(?P<crc>[0-9a-f]{{8}})\.json")


class Digests(NamedTuple):
    written: dict[str, int]  # of the target's tensors
    stored: dict[str, int]  # of the source's tensors whose values were changed


def total_digests(shares: list[Digests]) -> Digests:
    return Digests(summed(share.written for share in shares), summed(share.stored for share in shares))


class Ledger:
    """What the logs of a claim's attempt say, and what is yet to be saved in one."""

    def __init__(self, claim: Claim, paths: Iterable[str]) -> None:
        """Read the attempt's logs among these files of the target."""
        self.uploads: dict[str, str] = {}
        self.tags: dict[tuple[str, str, int], str] = {}  # by path, upload and part
        self.done: set[int] = set()
        self.digested: set[int] = set()  # the units in `digests`. One that runs again takes none
        self.digests: list[Digests] = []
        self.losses: dict[str, Distance] = {}
        self.crcs: dict[Fragment, int] = {}
        self._claim = claim
        self._count = 0
        self._unsaved: list[dict[str, Any]] = []
        self._unsaved_bytes = 0
        self._most_unsaved = float(SAVE_BYTES)
        self._bytes_to_come = math.inf
        self._saving = threading.Lock()
        self._wake = threading.Event()
        self._failure: Exception | None = None
        logs = sorted(path for path in paths if _attempt_of(path) == claim.job.attempt)
        self.started = bool(logs)
        for path, data in zip(logs, overlapped(claim.target.get, logs), strict=True):
            # Work that a damaged log records is simply done again.
            if data and path.endswith(f"{zlib_ng.crc32(data):08x}.json"):
                with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
                    for entry in json.loads(data):
                        self._apply(entry)

    @classmethod
    def left_by(cls, target: Writer, job: Claimed, paths: Iterable[str]) -> Self:
        """Another job's ledger, to be read and not added to."""
        return cls(Claim(target, job, 0, b""), paths)

    def is_open(self, store: Writer, path: str) -> bool:
        """Whether the file's recorded upload is still there. It may have been finished, or have expired."""
        try:
            return self.uploads[path] in store.open_uploads(path)
        except StorageError:  # not allowed to list them; writing to it will tell
            return True

    def note_uploads(self, uploads: Mapping[str, str | None]) -> None:
        """Record each file's upload id. None forgets it."""
        if uploads:
            self._note({"uploads": dict(uploads)})

    def note_receipt(self, units: list[int], receipt: Receipt, with_digests: bool) -> None:
        """Record that these units are done. The receipt is their total."""
        tags = [(path, self.uploads[path], part, tag) for path, part, tag in receipt.tags]
        digests = (receipt.digests, receipt.source_digests) if with_digests else None
        losses = {name: (loss.largest, loss.squared_error, loss.squared_norm) for name, loss in receipt.losses.items()}
        self._note({"units": units, "tags": tags, "crcs": receipt.crcs, "digests": digests, "losses": losses})
        self._unsaved_bytes += receipt.write_bytes
        self._bytes_to_come -= receipt.write_bytes
        is_last = self._bytes_to_come <= 0  # saving that now overlaps it with the read-back
        if is_last or self._unsaved_bytes >= self._most_unsaved:
            self._wake.set()
        if self._failure:
            raise self._failure

    def _note(self, entry: dict[str, Any]) -> None:
        self._apply(entry)
        self._unsaved.append(entry)

    def _apply(self, entry: dict[str, Any]) -> None:
        for path, upload in entry.get("uploads", {}).items():
            self.uploads.pop(path, None)
            if isinstance(upload, str):
                self.uploads[path] = upload
        units = [entry["unit"]] if "unit" in entry else entry.get("units")  # before version 3, a receipt had one
        if units:
            self._apply_receipt(units, entry)

    def _apply_receipt(self, units: list[int], entry: dict[str, Any]) -> None:
        for path, upload, part, tag in entry["tags"]:
            self.tags[path, upload, part] = str(tag)
        for *fragment, crc in entry["crcs"]:
            self.crcs[Fragment(*fragment)] = crc
        # A superseded job may have logged some of them too. A sum cannot be split, so the rest are done again.
        if entry["digests"] and self.digested.isdisjoint(units):
            self.digests.append(Digests(*entry["digests"]))
            self.digested.update(units)
        if self.done.isdisjoint(units):
            added(((name, Distance(*loss)) for name, loss in entry.get("losses", {}).items()), self.losses)
        self.done.update(units)

    def save(self) -> None:
        """Write a log of what is new, and raise if the job has been superseded."""
        with self._saving:
            claim = self._claim
            entries = self._unsaved[:]
            self._unsaved_bytes = 0
            if not entries:
                return
            data = json.dumps(entries, separators=(",", ":")).encode()
            path = f"{JOURNAL}log-{claim.job.attempt}-{claim.number:06}-{self._count:08}-{zlib_ng.crc32(data):08x}.json"
            claim.target.put(path, data)
            del self._unsaved[: len(entries)]
            self._count += 1
            try:
                claim.check()
            except SupersededError:
                if not numbers(listed(claim.target)):  # the successor has finished, so nobody else will remove these
                    self._undo(path, entries)
                raise

    def _undo(self, log: str, entries: list[dict[str, Any]]) -> None:
        """Remove a log, and the uploads that it began."""
        target = self._claim.target
        target.delete(log)
        for entry in entries:
            for path, upload in entry.get("uploads", {}).items():
                if upload:
                    target.abort(path, upload)

    @contextlib.contextmanager
    def saving(self, job_bytes: int) -> Iterator[None]:
        """Save in the background, so that handing out units never waits for the store, and once more at the end."""
        ending = threading.Event()
        self._most_unsaved = max(SAVE_BYTES, SAVE_SHARE * job_bytes)
        self._bytes_to_come = job_bytes

        def keep_saving() -> None:
            try:
                while not ending.is_set():
                    self._wake.wait(SAVE_SECONDS)
                    self._wake.clear()
                    self.save()
                    ending.wait(0.1)
                self.save()
            except ReshardError as error:
                self._failure = error

        thread = threading.Thread(target=keep_saving, name="journal", daemon=True)
        thread.start()
        deadline = None
        try:
            yield
        except BaseException:
            deadline = LAST_SAVE_SECONDS
            raise
        finally:
            ending.set()
            self._wake.set()
            thread.join(deadline)
        if self._failure:
            raise self._failure
        self.save()


def _attempt_of(path: str) -> str | None:
    """None for a file that is no log."""
    log = _LOG.fullmatch(path)
    return log["attempt"] if log else None
