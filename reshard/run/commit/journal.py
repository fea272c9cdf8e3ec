"""Who may write to an unfinished target, and what they are writing.

A job owns the target while its claim is the last in a numbered series. The next number is taken by a conditional
write, both to take over and to publish, so of a job that is about to publish and its successor, exactly one goes on.
A job that takes over then deletes the claims before its own, before it changes anything else.
"""

import json
import re
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self

from reshard.errors import InputError, StorageError
from reshard.sources.unpublished import JOURNAL
from reshard.storage import Writer, safe_path
from reshard.storage.parallel import Errand, overlapped

VERSION = 4
_CLAIM = re.compile(rf"{re.escape(JOURNAL)}claim-(\d{{6}})\.json")
_JOURNAL_FILE = re.compile(rf"{re.escape(JOURNAL)}(claim-\d+\.json|log-[\w-]+\.json|probe-[\w-]+|new/.+)")


class SupersededError(StorageError):
    def __init__(self, url: str) -> None:
        super().__init__(
            f"Another job has taken over {url}, or it was cleaned. This one has stopped; let that one finish."
        )


def new_token() -> str:
    return uuid.uuid4().hex[:16]


@dataclass(frozen=True)
class Claimed:
    """The job that a target is claimed for, as its claim records it."""

    identity: dict[str, Any]  # empty while the target is being cleaned
    files: list[str]  # those that it writes in place, and those that it inherits from an unfinished job
    multipart: list[str]  # those that may have open uploads
    attempt: str = field(default_factory=new_token)  # names the logs that count; a new one starts from nothing
    sealed: bool = False  # every file is written and checked
    replaces: list[str] = field(default_factory=list)  # the published checkpoint's files, which stay until the seal
    staged: list[str] = field(default_factory=list)  # files that wait under STAGING, in the order that they leave it
    kept: list[str] = field(default_factory=list)  # files of an earlier run that were proved right, and stay in place
    checks: dict[str, Any] = field(default_factory=dict)  # by level, those that failed
    old_stamp: str = ""  # of the weights that it replaces, from before it looked at them

    @property
    def removable(self) -> set[str]:
        """The files in place that the job may delete."""
        return set(self.files).difference(self.replaces, self.kept)

    @property
    def files_in_place(self) -> set[str]:
        """The files that the job may have put in their places. Staged ones get there only after the seal."""
        if self.sealed:
            return {*self.files, *self.staged}
        return set(self.files)

    @property
    def superseded(self) -> set[str]:
        """The published checkpoint's files that go when this one takes its place."""
        return set(self.replaces).difference(self.kept)

    @property
    def old_goes_first(self) -> bool:
        """Whether the published checkpoint has to be removed before this one can be written."""
        return bool(self.replaces) and not self.staged


@dataclass
class Claim:
    """A job's right to write to a target."""

    target: Writer
    job: Claimed
    number: int
    data: bytes

    @classmethod
    def take(cls, target: Writer, job: Claimed, after: int) -> Self:
        """Follow claim number `after`, which is 0 for none."""
        data = json.dumps({"format_version": VERSION, "owner": new_token(), **asdict(job)}).encode()
        if not target.create(_claim_path(after + 1), data):
            raise SupersededError(target.url)
        return cls(target, job, after + 1, data)

    def check(self) -> None:
        """Raise if another job has taken over.

        The two claims may be read in either order: this one is gone from when a successor begins its work.
        """
        following = Errand(self.target, lambda: self.target.get(_claim_path(self.number + 1))).start()
        if not self.exists() or following.result() is not None:
            raise SupersededError(self.target.url)

    def exists(self) -> bool:
        return self.target.get(_claim_path(self.number)) == self.data

    def amend(self, **changes: Any) -> None:
        """Follow this claim with another, unless someone else has."""
        self.check()
        self.amend_unchecked(**changes)

    def amend_unchecked(self, **changes: Any) -> None:
        """The same, just after a `check`. That keeps a job that is long superseded from disturbing a later one."""
        following = self.take(self.target, replace(self.job, **changes), self.number)
        if not self.exists():  # a successor has come since the check, and has freed the number
            following.retract()
            raise SupersededError(self.target.url)
        self.job = following.job
        self.number = following.number
        self.data = following.data

    def retract(self) -> None:
        self.target.delete(_claim_path(self.number))

    def evict(self, paths: Iterable[str]) -> None:
        """Delete the earlier claims among these files of the target.

        The oldest goes first. A job whose claim stood while the next number was free could seal its work.
        """
        for path in self._earlier(paths):
            self.target.delete(path)

    def release(self) -> None:
        """Remove the journal. The newest claim goes last, so that a crash here is still understood."""
        exists = Errand(self.target, self.exists).start()
        paths = listed(self.target)
        if not exists.result() or numbers(paths)[-1:] != [self.number]:  # a `check`, with the listing as its half
            raise SupersededError(self.target.url)
        overlapped(self.target.delete, _all_but_claims(paths) + self._earlier(paths))
        self.retract()

    def _earlier(self, paths: Iterable[str]) -> list[str]:
        return [_claim_path(number) for number in numbers(paths) if number < self.number]


def listed(target: Writer) -> list[str]:
    """The files in the journal's folder, as the target names them."""
    return [JOURNAL + path for path in target.child(JOURNAL.removesuffix("/")).files()]


def latest(target: Writer, paths: Iterable[str]) -> tuple[Claimed | None, int]:
    """The unfinished job among these files of the target, if there is one, and the last claim's number."""
    series = numbers(paths)
    for number in reversed(series):
        # A claim can be empty if its job died on a disk with no hard links. That job wrote nothing else.
        if data := target.get(_claim_path(number)):
            return _parse(data, target.name(_claim_path(number))), series[-1]
    return None, max(series, default=0)


def sweep(target: Writer, paths: Iterable[str]) -> None:
    """Delete the journal's files among these, claims aside."""
    overlapped(target.delete, _all_but_claims(paths))


def _all_but_claims(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if is_journal_file(path) and not _CLAIM.fullmatch(path)]


def is_journal_file(path: str) -> bool:
    return bool(_JOURNAL_FILE.fullmatch(path))


def _claim_path(number: int) -> str:
    return f"{JOURNAL}claim-{number:06}.json"


def numbers(paths: Iterable[str]) -> list[int]:
    """The numbers of the claims among these files, in order."""
    matches = filter(None, map(_CLAIM.fullmatch, paths))
    return sorted(int(match[1]) for match in matches)


def _parse(data: bytes, name: str) -> Claimed:
    damaged = InputError(
        f"{name} is damaged, so reshard cannot tell which files are its own. Choose another target, "
        "or empty this one yourself."
    )
    try:
        record = json.loads(data)
    except (ValueError, RecursionError):
        raise damaged from None
    version = record.get("format_version") if isinstance(record, dict) else None
    if type(version) is int and version > VERSION:
        raise InputError(f"{name} has format version {version}. Upgrade reshard to continue or clean this conversion.")
    if version not in range(1, VERSION + 1):
        raise damaged
    types = _field_types(record["format_version"])
    if not all(isinstance(record.get(key), kind) for key, kind in types.items()):
        raise damaged
    for key, kind in types.items():
        if kind is list:
            for path in record[key]:
                safe_path(path, name)
    return Claimed(**{key: record[key] for key in types})


def _field_types(version: int) -> dict[str, type]:
    """The fields of a claim of this format version."""
    types: dict[str, type] = {"identity": dict, "files": list, "multipart": list, "attempt": str, "sealed": bool}
    if version >= 2:  # the first always wrote in place
        types |= {"replaces": list, "staged": list, "kept": list, "checks": dict}
    if version >= 4:
        types |= {"old_stamp": str}
    return types
