"""The state of a target: a published checkpoint, an unfinished job, or both."""

import re
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

from reshard.checkpoint.side_files import MANIFEST
from reshard.formats.registry import is_entry_file
from reshard.planner.plan import Plan
from reshard.run import manifest, small_files
from reshard.run.commit import journal
from reshard.run.commit.journal import Claim, Claimed
from reshard.run.commit.stamps import stamp
from reshard.sources.unpublished import JOURNAL, STAGING
from reshard.storage import FileInfo, Writer

_SHARDING = re.compile(r"(-|_[a-z]+-rank-)\d+-of-\d+|\.index\.json$")  # what a name says of how weights are split


@dataclass(frozen=True)
class TargetState:
    target: Writer
    files: dict[str, FileInfo]
    job: Claimed | None  # an unfinished one
    claims: int  # the number of the last one
    manifest: dict[str, Any] | None

    @classmethod
    def at(cls, target: Writer) -> Self:
        files = target.files()
        job, claims = journal.latest(target, files)
        record = manifest.read(target) if MANIFEST in files else None
        state = cls(target, files, job, claims, record)
        if job and job.sealed and state._waits_to_swap and job.old_stamp not in ("", state.stamp):
            return replace(state, job=replace(job, sealed=False))  # it has to look at the old weights again
        return state

    def claim(self, job: Claimed) -> tuple[Claim, dict[str, FileInfo]]:
        """Take the target over. Also returns its files, which may have grown since it was looked at."""
        claim = Claim.take(self.target, job, self.claims)
        files = self.target.files()
        series = journal.numbers(files)
        expected = [*journal.numbers(self.files), claim.number]
        if series != expected or files.get(MANIFEST) != self.files.get(MANIFEST):
            if claim.exists():  # another job has taken over or finished here, and has freed the number
                claim.retract()
            raise journal.SupersededError(self.target.url)
        claim.evict(files)
        return claim, files

    @property
    def published(self) -> list[str]:
        """The files of the checkpoint that loaders find here, if reshard wrote one."""
        return list(dict.fromkeys([*self._published_by_us, *self.resaved]))

    @property
    def _published_by_us(self) -> list[str]:
        if self.job and self.job.replaces:
            return self.job.replaces
        if self.manifest is None:
            return []
        files = [*self.manifest["files"], MANIFEST]
        if self.job and not self._has_entry_files(files):  # the job has not got as far as publishing
            return []
        return files

    def _has_entry_files(self, paths: list[str]) -> bool:
        return all(path in self.files for path in paths if is_entry_file(path))

    @cached_property
    def weights(self) -> list[str]:
        """The files of weights that reshard published here, whether or not they are still there."""
        if self.manifest is None:
            return [path for path in self._published_by_us if path != MANIFEST]
        if not self._published_by_us:
            return []
        return manifest.weight_paths(self.manifest)

    @cached_property
    def resaved(self) -> list[str]:
        """Files that are not ours, and that are named as our weights would be in another number of shards."""
        written = set(self.manifest["files"] if self.manifest else self._published_by_us)
        if self.job:
            written |= self.job.files_in_place
        unsharded = {_SHARDING.sub("", path) for path in self.weights}
        return sorted(path for path in self.files.keys() - written if _SHARDING.sub("", path) in unsharded)

    @property
    def stamp(self) -> str:
        """Of the published weights, as they are now."""
        return stamp(self.files, [*self.weights, *self.resaved])

    @property
    def untouched(self) -> bool:
        """Whether it is known, without reading them, that the weights are as reshard left them."""
        if self.manifest is None:
            return False
        return self.stamp in (self.manifest.get("stamp"), self.target.annotation(MANIFEST))

    def note_untouched(self) -> None:
        """Call this only when the weights are known to be right. The note is no part of the checkpoint's bytes."""
        if not self.untouched:
            self.target.annotate(MANIFEST, self.stamp)

    @property
    def swapping(self) -> bool:
        """Whether a job has died while putting a checked checkpoint in place of the old one."""
        sealed = bool(self.job and self.job.sealed and self.job.staged)
        return sealed and any(path.startswith(STAGING) for path in self.files)

    @property
    def _waits_to_swap(self) -> bool:
        """Whether the old checkpoint still loads beside the staged one, so that someone may have worked on it."""
        if MANIFEST not in self.files or STAGING + MANIFEST not in self.files:
            return False
        saved_since = set(self.resaved) - set(self._published_by_us)
        return bool(saved_since) or self._has_entry_files(self._published_by_us)  # a swap removes those first

    @property
    def recorded(self) -> set[str]:
        """The files that reshard has written here, or set out to."""
        recorded = set(self.published)
        if self.job:
            recorded |= self.job.files_in_place
        return recorded

    @property
    def foreign(self) -> set[str]:
        """The files that someone else has put here."""
        return {path for path in self.files if not path.startswith(JOURNAL)} - self.recorded - {MANIFEST}

    @property
    def removable(self) -> set[str]:
        """The files that are here and are reshard's."""
        return self.files.keys() - self.foreign

    def altered(self) -> list[str]:
        """The manifest's files that are gone, its small files that have changed, and weights under new names."""
        assert self.manifest is not None
        recorded = self.manifest["small_files"]
        now = small_files.stored_hashes(self.target, self.files, recorded)
        changed = [path for path in now if now[path] != recorded[path]]
        gone = [path for path in self.manifest["files"] if path not in self.files]
        return gone + changed + self.resaved

    def resized(self, plan: Plan) -> list[str]:
        """The plan's files of weights that are missing, or of another size."""
        return [path for path, size in plan.sizes.items() if path not in self.files or self.files[path].size != size]
