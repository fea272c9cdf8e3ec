"""Whether a job may use a target, and where it writes. The refusals keep --overwrite from costing a checkpoint."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import PurePosixPath
from typing import Any

from reshard import gaps
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.side_files import CONFIG, MANIFEST, Carried
from reshard.containers.unpickle import fields
from reshard.errors import InputError, some
from reshard.formats.registry import is_entry_file, is_tracker, signs_of_training
from reshard.planner.plan import Plan
from reshard.run import manifest, small_files
from reshard.run.commit.journal import Job
from reshard.run.commit.state import TargetState
from reshard.run.identity import Identity, changes, resaved_sources, same, sources, weight_files
from reshard.sources.unpublished import STAGING
from reshard.storage import Reader

WHAT_IS_LOST = (
    "Whatever has been changed there is then lost, so weights that have changed, by training for instance, need "
    f"{gaps.accept_flags([gaps.CHANGED_WEIGHTS])} as well."
)


def require_same_command(plan: Plan, state: TargetState, identity: Identity) -> None:
    """Without --overwrite, a target is only for the command that began it."""
    published = bool(state.published)
    if state.job and state.job.identity:  # if it replaces a checkpoint, an earlier run of this command was let do so
        if changed := changes(state.job.identity, identity, plan, published):
            raise other_unfinished(state, changed)
    elif state.manifest and published and (changed := changes(state.manifest, identity, plan, published)):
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


def require_room(plan: Plan, state: TargetState) -> None:
    """Refuse a target where the job would harm what is not its own."""
    foreign = state.foreign
    paths = {*plan.paths()}
    taken = paths | {folder for path in paths for folder in _folders(path)} if foreign else set()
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
    refuse_removing_source(plan.source, state, doomed if state.target.remote else doomed | paths)
    refuse_links_out(state.target, [*doomed, *(paths if state.published else ())])


def _folders(path: str) -> list[str]:
    return [str(folder) for folder in PurePosixPath(path).parents]


def admit(plan: Plan, state: TargetState, identity: Identity, kept: Collection[str]) -> Job:
    """The job to claim the target for: the one that is there already, if it is this one."""
    earlier = state.job
    old = state.published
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
    job = replace(job, files=sorted(files), multipart=sorted({*job.multipart, *multipart}))
    return replace(job, staged=staged, old_stamp=state.stamp)


def _failed_before(plan: Plan, state: TargetState, identity: Identity, kept: Collection[str]) -> dict[str, Any]:
    """The checks that these same weights have failed. Writing them again does not clear those."""
    records = []
    if state.job:
        records.append((state.job.identity, state.job.checks))
    if state.manifest:  # a read-back that failed there speaks of those files, and not of what the source gives
        recorded = manifest.checks(state.manifest)
        records.append((state.manifest, {level: recorded[level] for level in recorded if level != "bytes"}))
    all_kept = plan.sizes.keys() <= {*kept}
    failed: dict[str, Any] = {}
    for before, checks in records:
        same_recipe = before.get("mapping") == identity["mapping"] and not resaved_sources(before, identity)
        if not changes(before, identity, plan) and (all_kept or same_recipe):
            failed = {level: check for level, check in checks.items() if not check["ok"]} | failed
    return failed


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


def check_sources(source: Checkpoint) -> list[Carried]:
    """Each read is pinned. This also notices a file that changed after its last read.

    Returns the files that have been touched and have kept their versions. Only their bytes can tell.
    """
    stores = source.stores()
    touched = []
    for name, files in weight_files(source).items():
        now = stores[name].files()
        if changed := [path for path, info in files.items() if now.get(path) != info]:
            raise stores[name].changed(changed[0])
        touched += [Carried(stores[name], path, now[path]) for path in files if now[path].stamp != files[path].stamp]
    return touched


def check_side_files(plan: Plan, identity: Identity) -> None:
    """A side file on a disk is read twice, for its hash and for the target, and its version may hide a change."""
    carried = {path: file for path, file in plan.target.small_files.items() if isinstance(file, Carried)}
    listings = {store: store.files() for store in {file.store for file in carried.values()} if not store.remote}
    for path, file in carried.items():
        now = listings.get(file.store, {}).get(file.path)
        touched = now == file.info and now.stamp != file.info.stamp
        if touched and small_files.hashes({path: file})[path] != identity["small_files"][path]:
            raise file.store.changed(file.path)


def refuse_touched_weights(state: TargetState, job: Job) -> None:
    """The last look at the old checkpoint before it goes. A job can take hours, and it has been loadable all along."""
    if state.stamp != job.old_stamp:
        raise InputError(
            f"Someone has touched the weights in {state.target.url} while this job ran, so they were not replaced. "
            "Run the same command again: it looks at them first, and keeps its own work."
        )


def refuse_overlap(source: Reader, target: Reader, *options: Mapping[str, Any] | None) -> None:
    """The source is never written to. `options` are those of the two stores."""
    first = source.url
    second = target.url
    if not (source.remote or target.remote):
        first = os.path.realpath(first)
        second = os.path.realpath(second)
    elif len(set(map(_endpoint, options))) > 1:
        return
    if f"{second}/".startswith(f"{first.rstrip('/')}/") or f"{first}/".startswith(f"{second.rstrip('/')}/"):
        raise InputError(
            f"The target {target.url} is the source {source.url}, or one is inside the other. "
            "Choose a target beside the source."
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


def refuse_removing_source(source: Checkpoint, state: TargetState, doomed: Collection[str]) -> None:
    target = state.target
    used = source.model.side_files.origins()
    used += [Carried(source.store, *file) for file in source.files.items()]
    used += [Carried(other.store, *file) for other in source.overlays.values() for file in other.files.items()]
    if target.remote:  # one bucket can be reached by two endpoints, so the version tells whether it is that object
        seen = {(file.store.name(file.path), file.info.size, file.info.version or None) for file in used}
        shared = [
            path
            for path in doomed
            if {(target.name(path), state.files[path].size, v) for v in (state.files[path].version, None)} & seen
        ]
    else:
        shared = _reached(target, doomed, [file.store.name(file.path) for file in used if not file.store.remote])
    if shared:
        raise InputError(
            f"This conversion reads {some(sorted(shared))} in {target.url}, as a source, --like or --adapter, or "
            "through a link. Replacing the target would remove that. Choose another target."
        )


def refuse_cleaning_source(state: TargetState, doomed: Collection[str]) -> None:
    """`clean` is given no source, but the journal names one."""
    identity = state.job.identity if state.job and not state.target.remote else {}
    names = [f"{source['url']}/{path}" for source in sources(identity).values() for path in fields(source["files"])]
    if shared := _reached(state.target, doomed, filter(os.path.exists, names)):
        raise InputError(
            f"The source of the unfinished conversion in {state.target.url} reads {some(sorted(shared))} there, "
            "through a link. Nothing was removed. Put copies in place of the links, then clean again."
        )


def refuse_links_out(target: Reader, paths: Iterable[str]) -> None:
    """reshard neither removes nor renames through a link that leaves the target, and finds that out first."""
    if target.remote:
        return
    root = os.path.realpath(target.url)
    for folder in sorted({os.path.dirname(target.name(path)) for path in paths}):
        if os.path.commonpath([root, os.path.realpath(folder)]) != root:
            raise InputError(
                f"{folder} lies behind a link that leaves {target.url}. Nothing was changed. "
                "Choose another target, or remove the link yourself."
            )


def _reached(target: Reader, paths: Iterable[str], opened: Iterable[str]) -> list[str]:
    """Those of a disk's files that opening these others goes through."""
    names = {name for file in opened for name in _links(file)}
    leaves = {os.path.basename(name) for name in names}
    return [path for path in paths if path.rpartition("/")[2] in leaves and _own_name(target.name(path)) in names]


def _links(name: str) -> Iterator[str]:
    """Each name that opening this file goes through."""
    yield (name := _own_name(name))
    while os.path.islink(name) and os.path.exists(name):
        yield (name := _own_name(os.path.join(os.path.dirname(name), os.readlink(name))))


def _own_name(name: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name))


def _endpoint(options: Mapping[str, Any] | None) -> str:
    given = [str(value) for key, value in (options or {}).items() if "endpoint" in key or "account" in key]
    return (given or [os.environ.get("AWS_ENDPOINT_URL", "")])[0].rstrip("/")
