"""Decide whether a job may use a target, and where it writes, before anything is written."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from reshard.errors import InputError, some
from reshard.formats.registry import is_entry_file, is_tracker
from reshard.formats.side_files import CONFIG, MANIFEST
from reshard.planner.plan import Plan
from reshard.run import manifest, safeguards, small_files
from reshard.run.commit.journal import STAGING, Job
from reshard.run.found import Found
from reshard.run.identity import Identity, changes, same


def require_same_command(found: Found, identity: Identity) -> None:
    """Without --overwrite, a target is only for the command that began it."""
    url = found.target.url
    if found.job and found.job.identity and (changed := changes(found.job.identity, identity)):
        raise InputError(
            f"{url} holds an unfinished conversion, and since it began {'; '.join(changed)}. "
            "Repeat the first command to continue it; to start again, give --overwrite or run `reshard clean`."
        )
    replacing = found.job and found.job.identity  # an earlier run of this command was given --overwrite
    if found.manifest and found.published and not replacing and (changed := changes(found.manifest, identity)):
        raise InputError(
            f"{url} holds another conversion: {'; '.join(changed)}. Choose another folder, or give --overwrite."
        )


def not_intact(found: Found, paths: list[str]) -> InputError:
    return InputError(
        f"{found.target.url} holds this conversion, but {some(paths)} has been removed or changed since. "
        "Give --overwrite to write it again."
    )


def require_room(plan: Plan, found: Found) -> None:
    """Refuse a target where the job would harm what is not its own."""
    foreign, paths = found.foreign, {*plan.paths()}
    taken = paths | {folder for path in paths for folder in _folders(path)}
    in_the_way = [
        path
        for path in foreign
        if not found.recorded or path in taken or is_entry_file(path) or not paths.isdisjoint(_folders(path))
    ]
    if in_the_way:
        raise InputError(
            f"{found.target.url} already holds {some(sorted(in_the_way))}, which reshard did not write and will not "
            "remove, even with --overwrite. Choose an empty folder, or move those files away."
        )
    doomed = found.files.keys() - foreign
    # Behind a link to a folder, a file is listed under another name than the one that replaces it.
    safeguards.refuse_removing_source(plan.source, found, doomed if found.target.remote else doomed | paths)
    safeguards.refuse_links_out(found.target, [*doomed, *(paths if found.published else ())])


def _folders(path: str) -> list[str]:
    return [str(folder) for folder in PurePosixPath(path).parents]


def admit(plan: Plan, found: Found, identity: Identity, kept: Collection[str]) -> Job:
    """The job to claim the target for: the one that is there already, if it is this one."""
    earlier, old = found.job, found.published
    if earlier and same(earlier.identity, identity) and earlier.replaces == old:
        job = replace(earlier, sealed=False, kept=sorted({*earlier.kept} - {*found.resized(plan)}))
    else:
        job = Job(dict(identity), earlier.files if earlier else [], earlier.multipart if earlier else [])
        job = replace(job, replaces=old, kept=sorted(kept), checks=_failed_before(plan, found, identity, kept))
    weights = [file.path for file in plan.target.files if file.path not in job.kept]
    last = [*plan.target.small_files, MANIFEST, *plan.target.entry_files]
    # A disk can rename. A bucket cannot, so weights go straight to their places there.
    staged = [] if not old else weights + last if not found.target.remote else [] if _clash(weights, old) else last
    multipart = [*plan.multipart(), *small_files.in_parts(plan.target.small_files)]
    multipart += [STAGING + path for path in {*multipart} & {*staged}]
    files = ({*plan.paths(), MANIFEST} - {*staged}) | {*job.files}
    return replace(job, files=sorted(files), multipart=sorted({*job.multipart, *multipart}), staged=staged)


def _failed_before(plan: Plan, found: Found, identity: Identity, kept: Collection[str]) -> dict[str, Any]:
    """The forward check that these same weights have failed, if any. Writing them again does not clear it."""
    records = [(found.job.identity, found.job.checks)] if found.job else []
    records += [(found.manifest, manifest.checks(found.manifest))] if found.manifest else []
    all_kept = plan.sizes().keys() <= {*kept}
    for before, checks in records:
        alike = not changes(before, identity) and (all_kept or before.get("mapping") == identity["mapping"])
        if alike and "forward" in checks and not checks["forward"]["ok"]:
            return {"forward": checks["forward"]}
    return {}


def _clash(weights: list[str], old: list[str]) -> bool:
    """Whether these files would take the old checkpoint's places, or a loader would take them for part of it."""

    def kind(path: str) -> tuple[str, str]:
        return path.partition("/")[0] if "/" in path else "", PurePosixPath(path).name

    if {*map(kind, weights)} & {*map(kind, old)}:
        return True
    if any(map(is_tracker, old)) and CONFIG not in old:  # its loaders look only where the tracker points
        return False
    alone = {PurePosixPath(path).suffix for path in old if is_entry_file(path)}  # with no index to say what belongs
    return any(is_entry_file(path) or ("/" not in path and PurePosixPath(path).suffix in alone) for path in weights)


def check_source(plan: Plan, identity: Identity) -> None:
    """Each read is pinned. This also notices a file that changed after its last read."""
    store = plan.source.store
    now = store.files()
    for path, info in identity["source"]["files"].items():
        if list(now.get(path, ())) != info:
            raise store.changed(path)
