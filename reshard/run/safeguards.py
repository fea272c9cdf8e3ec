"""The refusals that keep --overwrite and `clean` from costing a checkpoint."""

import os
from collections.abc import Collection, Iterable, Iterator

from reshard.containers.unpickle import fields
from reshard.errors import InputError, some
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.registry import signs_of_training
from reshard.formats.side_files import Carried
from reshard.run.found import Found
from reshard.storage import Store


def refuse_trained_run(found: Found) -> None:
    """A run that was started with this folder as both --load and --save has made it its own."""
    if not (found.published or found.job):
        return
    if signs := signs_of_training(found.target, found.foreign, found.recorded):
        raise InputError(
            f"A training run has saved in {found.target.url} since reshard wrote there: see {some(signs)}. "
            "reshard leaves that run and its tracker alone, even with --overwrite. Choose another folder."
        )


def refuse_removing_source(source: Checkpoint, found: Found, doomed: Collection[str]) -> None:
    target, used = found.target, source.model.side_files.origins()
    used += [Carried(source.store, *file) for file in source.files.items()]
    used += [Carried(source.adapter, *file) for file in source.adapter_files.items()] if source.adapter else []
    if target.remote:  # one bucket can be reached by two endpoints, so the version tells whether it is that object
        seen = {(file.store.name(file.path), file.info.size, file.info.version or None) for file in used}
        shared = [
            path
            for path in doomed
            if {(target.name(path), found.files[path].size, v) for v in (found.files[path].version, None)} & seen
        ]
    else:
        shared = _reached(target, doomed, [file.store.name(file.path) for file in used if not file.store.remote])
    if shared:
        raise InputError(
            f"This conversion reads {some(sorted(shared))} in {target.url}, as its source, --like or --adapter, or "
            "through a link. Replacing the target would remove that. Choose another target."
        )


def refuse_cleaning_source(found: Found, doomed: Collection[str]) -> None:
    """`clean` is given no source, but the journal names one."""
    identity = found.job.identity if found.job and not found.target.remote else {}
    sides = [fields(identity.get(side)) for side in ("source", "adapter")]
    names = [f"{side.get('url')}/{path}" for side in sides for path in fields(side.get("files"))]
    if shared := _reached(found.target, doomed, filter(os.path.exists, names)):
        raise InputError(
            f"The source of the unfinished conversion in {found.target.url} reads {some(sorted(shared))} there, "
            "through a link. Nothing was removed. Put copies in place of the links, then clean again."
        )


def refuse_links_out(target: Store, paths: Iterable[str]) -> None:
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


def _reached(target: Store, paths: Iterable[str], opened: Iterable[str]) -> list[str]:
    """Those of a disk's files that opening these others goes through."""
    names = {name for file in opened for name in _links(file)}
    return [path for path in paths if _own_name(target.name(path)) in names]


def _links(name: str) -> Iterator[str]:
    """Each name that opening this file goes through."""
    yield (name := _own_name(name))
    while os.path.islink(name) and os.path.exists(name):
        yield (name := _own_name(os.path.join(os.path.dirname(name), os.readlink(name))))


def _own_name(name: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name))
