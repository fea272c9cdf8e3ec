"""The state of a target: a published checkpoint, an unfinished job, or both."""

from dataclasses import dataclass
from typing import Any, Self

from reshard.formats.registry import is_entry_file
from reshard.formats.side_files import MANIFEST, Carried
from reshard.formats.unpublished import JOURNAL, STAGING
from reshard.planner.plan import Plan
from reshard.run import manifest, small_files
from reshard.run.commit import journal
from reshard.run.commit.journal import Claim, Job
from reshard.storage import FileInfo, Store


@dataclass(frozen=True)
class TargetState:
    target: Store
    files: dict[str, FileInfo]
    job: Job | None  # an unfinished one
    claims: int
    manifest: dict[str, Any] | None

    @classmethod
    def at(cls, target: Store) -> Self:
        files = target.files()
        return cls(target, files, *journal.latest(target, files), manifest.read(target) if MANIFEST in files else None)

    def claim(self, job: Job) -> tuple[Claim, dict[str, FileInfo]]:
        """Take the target over. Also returns its files, which may have grown since it was looked at."""
        claim = Claim.take(self.target, job, self.claims)
        files = self.target.files()
        series = journal.numbers(files)
        if series != [*journal.numbers(self.files), claim.number] or files.get(MANIFEST) != self.files.get(MANIFEST):
            if series[-1:] == [claim.number]:  # another job has finished here, and freed the number
                claim.retract()
            raise journal.SupersededError(self.target.url)
        return claim, files

    @property
    def published(self) -> list[str]:
        """The files of the checkpoint that loaders find here, if reshard wrote one."""
        if self.job and self.job.replaces:
            return self.job.replaces
        if self.manifest is None:
            return []
        files = [*self.manifest["files"], MANIFEST]
        return files if not self.job or all(path in self.files for path in files if is_entry_file(path)) else []

    @property
    def swapping(self) -> bool:
        """Whether a job has died while putting a checked checkpoint in place of the old one."""
        sealed = bool(self.job and self.job.sealed and self.job.staged)
        return sealed and any(path.startswith(STAGING) for path in self.files)

    @property
    def recorded(self) -> set[str]:
        """The files that reshard has written here, or set out to."""
        job = self.job or Job({}, [], [])
        return {*self.published, *job.files, *(job.staged if job.sealed else ())}

    @property
    def foreign(self) -> set[str]:
        return {path for path in self.files if not path.startswith(JOURNAL)} - self.recorded - {MANIFEST}

    def altered(self) -> list[str]:
        """The manifest's files that are gone, and its small files that are no longer as they were written."""
        assert self.manifest is not None
        recorded = self.manifest["small_files"]
        now = {path: Carried(self.target, path, self.files[path]) for path in recorded if path in self.files}
        changed = [path for path, value in small_files.hashes(now).items() if value != recorded[path]]
        return [path for path in self.manifest["files"] if path not in self.files] + changed

    def resized(self, plan: Plan) -> list[str]:
        """The plan's files of weights that are missing, or of another size."""
        return [path for path, size in plan.sizes.items() if path not in self.files or self.files[path].size != size]
