"""The refusals that keep a job from changing a source, or whatever else lies outside its target."""

import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.side_files import Carried
from reshard.containers.unpickle import fields
from reshard.errors import InputError, some
from reshard.run.commit.state import TargetState
from reshard.run.identity import sources
from reshard.storage import Reader


def refuse_overlap(source: Reader, target: Reader, *options: Mapping[str, Any] | None) -> None:
    """Refuse a target that is the source, or is inside it or around it. `options` are those of the two stores."""
    source_url = source.url
    target_url = target.url
    if not source.remote and not target.remote:
        source_url = os.path.realpath(source_url)
        target_url = os.path.realpath(target_url)
    elif len(set(map(_endpoint, options))) > 1:
        return
    if _is_within(target_url, source_url) or _is_within(source_url, target_url):
        raise InputError(
            f"The target {target.url} is the source {source.url}, or one is inside the other. "
            "Choose a target beside the source."
        )


def _is_within(inner: str, outer: str) -> bool:
    return f"{inner}/".startswith(f"{outer.rstrip('/')}/")


def _endpoint(options: Mapping[str, Any] | None) -> str:
    for key, value in (options or {}).items():
        if "endpoint" in key or "account" in key:
            return str(value).rstrip("/")
    return os.environ.get("AWS_ENDPOINT_URL", "").rstrip("/")


def refuse_removing_source(source: Checkpoint, state: TargetState, doomed: Collection[str]) -> None:
    """Refuse to remove or replace these files of the target, if the job reads any of them."""
    target = state.target
    used = _files_read(source)
    if target.remote:
        shared = _same_objects(state, doomed, used)
    else:
        shared = _reached(target, doomed, [file.store.name(file.path) for file in used if not file.store.remote])
    if shared:
        raise InputError(
            f"This conversion reads {some(sorted(shared))} in {target.url}, as a source, --like or --adapter, or "
            "through a link. Replacing the target would remove that. Choose another target."
        )


def _files_read(source: Checkpoint) -> list[Carried]:
    used = source.model.side_files.origins()
    used += [Carried(source.store, path, info) for path, info in source.files.items()]
    for overlay in source.overlays.values():
        used += [Carried(overlay.store, path, info) for path, info in overlay.files.items()]
    return used


def _same_objects(state: TargetState, paths: Iterable[str], used: Iterable[Carried]) -> list[str]:
    """Those of a bucket's files that are among the used ones.

    Two endpoints may reach one bucket or two of one name, so the size and the version tell whether it is that object.
    """
    objects = {(file.store.name(file.path), file.info.size, file.info.version or None) for file in used}
    shared = []
    for path in paths:
        name = state.target.name(path)
        info = state.files[path]
        if (name, info.size, info.version) in objects or (name, info.size, None) in objects:
            shared.append(path)
    return shared


def refuse_cleaning_source(state: TargetState, doomed: Collection[str]) -> None:
    """Refuse to clean away a file that the source links to. `clean` is given no source, but the journal names one."""
    if state.job is None or state.target.remote:
        return
    names = []
    for source in sources(state.job.identity).values():
        names += [f"{source['url']}/{path}" for path in fields(source["files"])]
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
    return [path for path in paths if path.rpartition("/")[2] in leaves and _in_real_folder(target.name(path)) in names]


def _links(name: str) -> Iterator[str]:
    """Each name that opening this file goes through."""
    name = _in_real_folder(name)
    yield name
    while os.path.islink(name) and os.path.exists(name):
        name = _in_real_folder(os.path.join(os.path.dirname(name), os.readlink(name)))
        yield name


def _in_real_folder(name: str) -> str:
    """The name with the links among its folders followed, but not the file itself."""
    return os.path.join(os.path.realpath(os.path.dirname(name)), os.path.basename(name))
