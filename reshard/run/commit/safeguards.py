"""The refusals that keep --overwrite and `clean` from costing a checkpoint."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from reshard.containers.unpickle import fields
from reshard.errors import InputError, some
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.registry import signs_of_training
from reshard.formats.side_files import Carried
from reshard.run.commit.state import TargetState
from reshard.run.identity import sources
from reshard.storage import Store


def refuse_overlap(source: Store, target: Store, *options: Mapping[str, Any] | None) -> None:
    """The source is never written to. `options` are those of the two stores."""
    first, second = source.url, target.url
    if not (source.remote or target.remote):
        first, second = os.path.realpath(first), os.path.realpath(second)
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
    target, used = state.target, source.model.side_files.origins()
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
            f"This conversion reads {some(sorted(shared))} in {target.url}, as its source, --like or --adapter, or "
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


def _endpoint(options: Mapping[str, Any] | None) -> str:
    given = [str(value) for key, value in (options or {}).items() if "endpoint" in key or "account" in key]
    return (given or [os.environ.get("AWS_ENDPOINT_URL", "")])[0].rstrip("/")
