"""Name what differs between the identity that a target records and that of this job."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard.checkpoint.checkpoint import SOURCE
from reshard.checkpoint.side_files import CONFIG
from reshard.containers.unpickle import fields
from reshard.errors import some
from reshard.formats.registry import is_entry_file
from reshard.planner.plan import Plan
from reshard.run import redact
from reshard.run.identity import Identity, same, sources, without_locations

MOST_NAMED = 4  # changes, in one message


def changes(before: Identity, after: Identity, plan: Plan, published: bool = False) -> list[str]:
    """What the user has changed. With none, bytes under a record that is not the `same` are proved, and then kept.

    Such a record is another reshard's, or another table's, or its source has been touched. A `published` one gets the
    benefit of any doubt about its side files.
    """
    if same(before, after):
        return []
    sentences = [*_changed_options(before, after), *_changed_sources(before, after)]
    if not sentences:
        sentences = _changed_small_files(before, after, plan, published)
    if not sentences:
        return []
    sentences += resaved_sources(before, after)
    return list(dict.fromkeys(sentences))[:MOST_NAMED]


def resaved_sources(before: Identity, after: Identity) -> list[str]:
    """The sources whose files have other versions. On a disk they may be copies, with the same bytes."""
    old = sources(before)
    sentences = []
    for name, source in sources(after).items():
        if name not in old:
            continue
        if paths := _changed_paths(name, old[name], source):
            sentences.append(_source_changed(name, paths))
    return sentences


def touched_sources(before: Identity, after: Identity) -> list[str]:
    """The sources whose files may hold other bytes, whether or not their versions show it."""
    if resaved := resaved_sources(before, after):
        return resaved
    touched = _differing(before.get("stamps"), after["stamps"])
    return [f"{_flag(name)} has been touched, though its files' sizes and times are the same" for name in touched]


def doubts(before: Identity, after: Identity) -> list[str]:
    """Why the user's inputs, rather than reshard, may be the cause of weights that come out otherwise than before."""
    if touched := touched_sources(before, after):
        return touched
    if before.get("like") or after["like"]:  # its weights have a say too, and no record holds those
        return ["--like may have changed"]
    return []


def _changed_options(before: Identity, after: Identity) -> Iterator[str]:
    before = without_locations(before)
    after = without_locations(after)
    options = _differing(before.get("reading"), after["reading"]) | _differing(before.get("options"), after["options"])
    old_edits = fields(before.get("edits"))
    new_edits = fields(after["edits"])
    options |= {name: (old_edits.get(name), new_edits.get(name)) for name in _unequal(old_edits, new_edits)}
    for name, (old, new) in options.items():
        yield f"--{name.replace('_', '-')} has changed from {old!r} to {new!r}"


def _changed_sources(before: Identity, after: Identity) -> Iterator[str]:
    """The changes that cannot be mere copies of the same files."""
    was = sources(before)
    now = sources(after)
    for name in now | was:
        if name not in was or name not in now:
            yield _source_changed(name, [])
            continue
        old = was[name]
        new = now[name]
        if redact.hashed(old["url"]) != redact.hashed(new["url"]):
            yield _source_moved(name, str(old["url"]), new["url"])
            continue
        paths = _changed_paths(name, old, new)
        if "://" not in new["url"]:
            paths = [path for path in paths if _size(old, path) != _size(new, path)]
        if paths:
            yield _source_changed(name, paths)


def _changed_paths(name: str, old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    if name == SOURCE:
        return _unequal(old["files"], new["files"])
    return list(_differing(old["files"], new["files"]))  # releases differ in which of an overlay's files they list


def _size(source: Mapping[str, Any], path: str) -> object:
    info = fields(source["files"]).get(path)
    return info[0] if isinstance(info, list) and info else None


def _source_moved(name: str, old_url: str, new_url: str) -> str:
    if name != SOURCE:
        return _source_changed(name, [])
    old_place = "another place" if old_url.startswith(redact.HASHED) else repr(old_url)
    return f"the source has changed from {old_place} to {new_url!r}"


def _source_changed(name: str, paths: list[str]) -> str:
    if name == SOURCE and paths:
        return f"the source's {some(paths)} has changed"
    return f"{_flag(name)}, or one of its files, has changed"


def _flag(name: str) -> str:
    """A source as the user knows it."""
    if name == SOURCE:
        return "the source"
    return name if " " in name else f"--{name}"


def _changed_small_files(before: Identity, after: Identity, plan: Plan, published: bool) -> list[str]:
    paths = _unequal(before.get("small_files"), after["small_files"])
    if before.get("build") != after["build"]:  # another reshard may make other files of the same inputs
        if _has_same_side_files(before, after, published):
            return []
        paths = [path for path in paths if _is_side_file(path, plan, after)]
    if not paths:
        return []
    return [f"{some(paths)} would be different, so a config or a side file has changed"]


def _has_same_side_files(before: Identity, after: Identity, published: bool) -> bool:
    """Where a record does not say, a published checkpoint is not replaced on the chance that they are the same."""
    if "side_files" not in before:
        return not published
    return bool(before["side_files"] == after["side_files"])


def _is_side_file(path: str, plan: Plan, identity: Identity) -> bool:
    """Whether the file comes from the user. Others, such as an index, a format makes from the plan."""
    if path not in identity["small_files"]:
        return not is_entry_file(path)
    return any(path == name or path.endswith(f"/{name}") for name in [CONFIG, *plan.model.side_files])


def _differing(old: object, new: object) -> dict[str, tuple[Any, Any]]:
    """The old and the new value of each key that both have, where those differ."""
    old = fields(old)
    new = fields(new)
    return {key: (old[key], new[key]) for key in new if key in old and old[key] != new[key]}


def _unequal(old: object, new: Identity) -> list[str]:
    """The keys whose values differ, or that only one has."""
    old = fields(old)
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]
