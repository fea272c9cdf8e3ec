"""Decide whether a job may use a target, before anything is written to it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from reshard.errors import InputError, some
from reshard.formats.detect import JOURNAL, is_entry_file
from reshard.formats.side_files import MANIFEST
from reshard.planner.plan import Plan
from reshard.run import journal, manifest, small_files
from reshard.run.journal import Claim, Job
from reshard.run.transfer import fingerprint
from reshard.storage import FileInfo, Store, safe_path


@dataclass(frozen=True)
class Found:
    """What a target holds."""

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

    def records(self, identity: Mapping[str, Any]) -> bool:
        return self.manifest is not None and all(self.manifest.get(key) == value for key, value in identity.items())

    def lacking(self, plan: Plan, entry_files: bool = True) -> list[str]:
        """The plan's files that are missing, or of the wrong size."""
        small = {**plan.target.small_files, **(plan.target.entry_files if entry_files else {})}
        sizes = {path: len(data) for path, data in small.items()}
        for output in (output for unit in plan.units for output in unit.outputs):
            for place in output.places:
                sizes[place.path] = sizes.get(place.path, 0) + output.size
        return [path for path, size in sizes.items() if path not in self.files or self.files[path].size != size]


def admit(plan: Plan, found: Found, identity: dict[str, Any], overwrite: bool) -> Job:
    """The job to claim the target for: the one that is there already, if it is this one."""
    url, earlier, units = found.target.url, found.job, fingerprint(plan)
    continues = earlier is not None and (earlier.identity, earlier.units) == (identity, units)
    if earlier and earlier.identity and not (continues or overwrite):
        raise InputError(
            f"{url} holds an unfinished conversion, and since it began {_changes(earlier.identity, identity)}. "
            "Repeat the first command to continue it; to start again, give --overwrite or run `reshard clean`."
        )
    if found.manifest and not (earlier or overwrite):
        if not found.records(identity):
            raise InputError(
                f"{url} holds another conversion: {_changes(found.manifest, identity)}. "
                "Choose another folder, or give --overwrite."
            )
        raise InputError(
            f"{url} holds this conversion, but {some(found.lacking(plan))} has been removed or changed since. "
            "Give --overwrite to write it again."
        )
    recorded = earlier.files if earlier else found.manifest["files"] if found.manifest else []
    recorded = [safe_path(path, found.target.name(MANIFEST)) for path in recorded]
    foreign = {path for path in found.files if not path.startswith(JOURNAL)} - {*recorded, MANIFEST}
    in_the_way = foreign & set(plan.paths()) | set(filter(is_entry_file, foreign)) if recorded else foreign
    if in_the_way:
        raise InputError(
            f"{url} already holds {some(sorted(in_the_way))}, which reshard did not write and will not remove, "
            "even with --overwrite. Choose an empty folder, or move those files away."
        )
    if earlier and continues:
        return earlier
    multipart = {
        *plan.multipart(),
        *small_files.in_parts(plan.target.small_files),
        *(earlier.multipart if earlier else ()),
    }
    return Job(identity, units, sorted({*recorded, *plan.paths(), MANIFEST}), sorted(multipart))


def check_source(plan: Plan, identity: Mapping[str, Any]) -> None:
    """Each read is pinned. This also notices a file that changed after its last read."""
    store = plan.source.store
    now = store.files()
    for path, info in identity["source"]["files"].items():
        if list(now.get(path, ())) != info:
            raise store.changed(path)


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> str:
    return "; ".join(list(_differences(before, after))[:4]) or "reshard's version has changed"


def _differences(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[str]:
    def changed(old: object, new: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
        old = old if isinstance(old, dict) else {}
        return {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}

    options = changed(before.get("options"), after["options"])
    for name, (old, new) in options.items():
        yield f"--{name.replace('_', '-')} has changed from {old!r} to {new!r}"
    source = changed(before.get("source"), after["source"])
    if "url" in source:
        yield "the source has changed from {!r} to {!r}".format(*source["url"])
    elif "files" in source:
        yield f"the source's {some(changed(*source['files']))} has changed"
    if before.get("adapter") != after["adapter"]:
        yield "--adapter, or one of its files, has changed"
    elif not (options or source) and (small := changed(before.get("small_files"), after["small_files"])):
        yield f"{some(small)} would be different, so a config or a side file has changed"
