"""Decide whether a job may use a target, and where it writes, before anything is written."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from reshard.errors import InputError, some
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.registry import is_entry_file, is_tracker
from reshard.formats.side_files import CONFIG, MANIFEST
from reshard.formats.unpublished import STAGING
from reshard.planner.plan import Plan
from reshard.run import manifest, small_files
from reshard.run.commit import safeguards
from reshard.run.commit.journal import Job
from reshard.run.commit.state import TargetState
from reshard.run.identity import Identity, changes, same, weight_files


def require_same_command(state: TargetState, identity: Identity) -> None:
    """Without --overwrite, a target is only for the command that began it."""
    url = state.target.url
    if state.job and state.job.identity and (changed := changes(state.job.identity, identity)):
        raise InputError(
            f"{url} holds an unfinished conversion, and since it began {'; '.join(changed)}. "
            "Repeat the first command to continue it; to start again, give --overwrite or run `reshard clean`."
        )
    replacing = state.job and state.job.identity  # an earlier run of this command was given --overwrite
    if state.manifest and state.published and not replacing and (changed := changes(state.manifest, identity)):
        raise InputError(
            f"{url} holds another conversion: {'; '.join(changed)}. Choose another folder, or give --overwrite."
        )


def not_intact(state: TargetState, paths: list[str]) -> InputError:
    return InputError(
        f"{state.target.url} holds this conversion, but {some(paths)} has been removed or changed since. "
        "Give --overwrite to write it again."
    )


def require_room(plan: Plan, state: TargetState) -> None:
    """Refuse a target where the job would harm what is not its own."""
    foreign, paths = state.foreign, {*plan.paths()}
    taken = paths | {folder for path in paths for folder in _folders(path)}
    in_the_way = [
        path
        for path in foreign
        if not state.recorded or path in taken or is_entry_file(path) or not paths.isdisjoint(_folders(path))
    ]
    if in_the_way:
        raise InputError(
            f"{state.target.url} already holds {some(sorted(in_the_way))}, which reshard did not write and will not "
            "remove, even with --overwrite. Choose an empty folder, or move those files away."
        )
    doomed = state.files.keys() - foreign
    # Behind a link to a folder, a file is listed under another name than the one that replaces it.
    safeguards.refuse_removing_source(plan.source, state, doomed if state.target.remote else doomed | paths)
    safeguards.refuse_links_out(state.target, [*doomed, *(paths if state.published else ())])


def _folders(path: str) -> list[str]:
    return [str(folder) for folder in PurePosixPath(path).parents]


def admit(plan: Plan, state: TargetState, identity: Identity, kept: Collection[str]) -> Job:
    """The job to claim the target for: the one that is there already, if it is this one."""
    earlier, old = state.job, state.published
    if earlier and same(earlier.identity, identity) and earlier.replaces == old:
        job = replace(earlier, sealed=False, kept=sorted({*earlier.kept} - {*state.resized(plan)}))
    else:
        job = Job(dict(identity), earlier.files if earlier else [], earlier.multipart if earlier else [])
        job = replace(job, replaces=old, kept=sorted(kept), checks=_failed_before(plan, state, identity, kept))
    weights = [file.path for file in plan.target.files if file.path not in job.kept]
    last = [*plan.target.small_files, MANIFEST, *plan.target.entry_files]
    # A disk can rename. A bucket cannot, so weights go straight to their places there.
    staged = [] if not old else weights + last if not state.target.remote else [] if _clash(weights, old) else last
    multipart = [*plan.multipart(), *small_files.in_parts(plan.target.small_files)]
    multipart += [STAGING + path for path in {*multipart} & {*staged}]
    files = ({*plan.paths(), MANIFEST} - {*staged}) | {*job.files}
    return replace(job, files=sorted(files), multipart=sorted({*job.multipart, *multipart}), staged=staged)


def _failed_before(plan: Plan, state: TargetState, identity: Identity, kept: Collection[str]) -> dict[str, Any]:
    """The forward check that these same weights have failed, if any. Writing them again does not clear it."""
    records = [(state.job.identity, state.job.checks)] if state.job else []
    records += [(state.manifest, manifest.checks(state.manifest))] if state.manifest else []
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


def check_sources(source: Checkpoint) -> None:
    """Each read is pinned. This also notices a file that changed after its last read."""
    stores = source.stores()
    for name, files in weight_files(source).items():
        now = stores[name].files()
        if changed := [path for path, info in files.items() if now.get(path) != info]:
            raise stores[name].changed(changed[0])
