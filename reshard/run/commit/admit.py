"""Whether a job may use a target, and where it writes. The refusals keep --overwrite from costing a checkpoint."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from reshard import gap_names, gaps
from reshard.checkpoint.side_files import CONFIG, MANIFEST
from reshard.errors import InputError, some
from reshard.formats.registry import is_entry_file, is_tracker, signs_of_training
from reshard.planner.plan import Plan
from reshard.run import manifest, small_files
from reshard.run.changes import changes, resaved_sources
from reshard.run.commit import overlap
from reshard.run.commit.journal import Claimed
from reshard.run.commit.state import TargetState
from reshard.run.identity import Identity, same
from reshard.sources.unpublished import STAGING
from reshard.storage import Reader

WHAT_IS_LOST = (
    "Whatever has been changed there is then lost, so weights that have changed, by training for instance, need "
    f"{gaps.accept_flags([gap_names.CHANGED_WEIGHTS])} as well."
)


def require_same_command(plan: Plan, state: TargetState, identity: Identity) -> None:
    """Without --overwrite, a target is only for the command that began it."""
    published = bool(state.published)
    if state.job and state.job.identity:  # if it replaces a checkpoint, an earlier run of this command was let do so
        if changed := changes(state.job.identity, identity, plan, published):
            raise other_unfinished(state, changed)
    elif state.manifest and published:
        changed = changes(state.manifest, identity, plan, published)
        if changed:
            raise other_conversion(state, changed)


def other_unfinished(state: TargetState, changed: list[str]) -> InputError:
    return InputError(
        f"{state.target.url} holds an unfinished conversion, and since it began {'; '.join(changed)}. "
        "Repeat the first command to continue it; to start again, give --overwrite or run `reshard clean`."
    )


def other_conversion(state: TargetState, changed: list[str]) -> InputError:
    return InputError(
        f"{state.target.url} holds another conversion: {'; '.join(changed)}. Choose another folder, or give "
        "--overwrite, by which that one is lost."
    )


def not_intact(state: TargetState, paths: list[str]) -> InputError:
    return InputError(
        f"{state.target.url} holds this conversion, but {some(paths)} has been removed or changed since. "
        f"Give --overwrite to write it again. {WHAT_IS_LOST}"
    )


def would_go_first(state: TargetState) -> InputError:
    return InputError(
        f"The checkpoint in {state.target.url} is not what this command now makes. A bucket cannot rename, so it "
        "would have to be deleted first, and would be lost if this job failed. Convert to another folder, or give "
        "--overwrite."
    )


def refuse_trained_run(state: TargetState) -> None:
    """A run that was started with this folder as both --load and --save has made it its own."""
    if not (state.published or state.job):
        return
    if signs := signs_of_training(state.target, state.foreign, state.recorded):
        raise InputError(
            f"A training run has saved in {state.target.url} since reshard wrote there: see {some(signs)}. "
            "reshard leaves that run and its tracker alone, even with --overwrite. Choose another folder."
        )


def refuse_touched_weights(state: TargetState, job: Claimed) -> None:
    """The last look at the old checkpoint before it goes. A job can take hours, and it has been loadable all along."""
    if state.stamp != job.old_stamp:
        raise InputError(
            f"Someone has touched the weights in {state.target.url} while this job ran, so they were not replaced. "
            "Run the same command again: it looks at them first, and keeps its own work."
        )


def require_room(plan: Plan, state: TargetState) -> None:
    """Refuse a target where the job would harm what is not its own."""
    paths = set(plan.paths())
    if in_the_way := _in_the_way(state, paths):
        raise InputError(
            f"{state.target.url} already holds {some(sorted(in_the_way))}, which reshard did not write and will not "
            "remove, even with --overwrite. Choose an empty folder, or move those files away."
        )
    doomed = state.removable
    # Behind a link to a folder, a file is listed under another name than the one that replaces it.
    overlap.refuse_removing_source(plan.source, state, doomed if state.target.remote else doomed | paths)
    overlap.refuse_links_out(state.target, doomed | paths if state.published else doomed)


def _in_the_way(state: TargetState, paths: set[str]) -> set[str]:
    """The files of others that keep a job from writing these paths. In a folder that was never ours, any does."""
    foreign = state.foreign
    if not foreign or not state.recorded:
        return foreign
    needed_names = set(paths)
    for path in paths:
        needed_names.update(_folders(path))
    in_the_way = set()
    for path in foreign:
        is_below_a_file = not paths.isdisjoint(_folders(path))
        if path in needed_names or is_entry_file(path) or is_below_a_file:
            in_the_way.add(path)
    return in_the_way


def _folders(path: str) -> list[str]:
    return [str(folder) for folder in PurePosixPath(path).parents]


def admit(plan: Plan, state: TargetState, identity: Identity, kept: Collection[str]) -> Claimed:
    """The job to claim the target for, with the files that it will write and stage."""
    job = _continued_or_new(plan, state, identity, kept)
    weights = [file.path for file in plan.target.files if file.path not in job.kept]
    small = [*plan.target.small_files, MANIFEST, *plan.target.entry_files]
    staged = _staged(weights, small, state.published, state.target)
    in_place = {*plan.paths(), MANIFEST}.difference(staged)
    multipart = {*plan.multipart(), *small_files.in_parts(plan.target.small_files)}
    multipart |= {STAGING + path for path in multipart.intersection(staged)}
    return replace(
        job,
        files=sorted(in_place.union(job.files)),
        multipart=sorted(multipart.union(job.multipart)),
        staged=staged,
        old_stamp=state.stamp,
    )


def _continued_or_new(plan: Plan, state: TargetState, identity: Identity, kept: Collection[str]) -> Claimed:
    """The job that is there already, if it is this one. A new job inherits the files of any other."""
    earlier = state.job
    if earlier and same(earlier.identity, identity) and earlier.replaces == state.published:
        still_there = set(earlier.kept).difference(state.resized(plan))
        return replace(earlier, sealed=False, kept=sorted(still_there))
    return Claimed(
        identity=dict(identity),
        files=earlier.files if earlier else [],
        multipart=earlier.multipart if earlier else [],
        replaces=state.published,
        kept=sorted(kept),
        checks=_failed_before(plan, state, identity, kept),
    )


def _staged(weights: list[str], small: list[str], old: list[str], target: Reader) -> list[str]:
    """The files that wait under STAGING while the old checkpoint is still in place."""
    if not old:
        return []
    if not target.remote:  # a disk can rename
        return weights + small
    if _clash(weights, old):  # a bucket cannot, so the old checkpoint goes first
        return []
    return small


def _failed_before(plan: Plan, state: TargetState, identity: Identity, kept: Collection[str]) -> dict[str, Any]:
    """The checks that these same weights have failed. Writing them again does not clear those."""
    records = []
    if state.job:
        records.append((state.job.identity, state.job.checks))
    if state.manifest:
        recorded = manifest.checks(state.manifest)
        recorded.pop("bytes", None)  # a read-back that failed there speaks of those files, not of what the source gives
        records.append((state.manifest, recorded))
    all_kept = plan.sizes.keys() <= set(kept)
    failed: dict[str, Any] = {}
    for before, checks in records:
        if changes(before, identity, plan) or not (all_kept or _may_give_same_weights(before, identity)):
            continue
        for level, check in checks.items():
            if not check["ok"]:
                failed.setdefault(level, check)
    return failed


def _may_give_same_weights(before: Identity, after: Identity) -> bool:
    """Another build hashes even an equal mapping otherwise, so only one build's two hashes tell weights apart."""
    if resaved_sources(before, after):
        return False
    return bool(before.get("build") != after["build"] or before.get("mapping") == after["mapping"])


def _clash(weights: list[str], old: list[str]) -> bool:
    """Whether these files would take the old checkpoint's places, or a loader would take them for part of it."""
    if set(map(_top_folder_and_name, weights)) & set(map(_top_folder_and_name, old)):
        return True
    if any(map(is_tracker, old)) and CONFIG not in old:  # its loaders look only where the tracker points
        return False
    if any(map(is_entry_file, weights)):
        return True
    # Where no index says what belongs, a loader takes every file at the top that has its entry file's suffix.
    entry_suffixes = {PurePosixPath(path).suffix for path in old if is_entry_file(path)}
    return any(PurePosixPath(path).suffix in entry_suffixes for path in weights if "/" not in path)


def _top_folder_and_name(path: str) -> tuple[str, str]:
    folder, slash, _ = path.partition("/")
    return folder if slash else "", PurePosixPath(path).name
