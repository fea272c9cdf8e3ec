"""What decides a target's bytes, and how two records of that differ."""

import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from reshard import version
from reshard.checkpoint.checkpoint import SOURCE, Checkpoint
from reshard.checkpoint.side_files import CONFIG, Carried
from reshard.checkpoint.target import OutArray
from reshard.containers.unpickle import fields
from reshard.errors import some
from reshard.formats.registry import is_entry_file
from reshard.gc import gc_paused
from reshard.options.row import rows
from reshard.options.table import ForPlanner, ForWriters
from reshard.planner import plan as planner
from reshard.planner.plan import Plan
from reshard.run import redact, small_files
from reshard.run.commit.stamps import stamp
from reshard.storage import FileInfo

Identity = Mapping[str, Any]
# These help to name a difference. The other keys decide bytes and units.
_ADVISORY = ("reading", "planner_version", "side_files", "like")
MOST_NAMED = 4  # changes, in one message


@gc_paused()
def identify(plan: Plan) -> dict[str, Any]:
    source = plan.source
    files = weight_files(plan.source)[SOURCE]
    hashes = small_files.hashes(plan.target.every_small_file())
    inputs = {SOURCE: files} | {name: overlay.files for name, overlay in source.overlays.items()}
    identity = {
        SOURCE: {"url": source.store.url, "format": source.format, "files": files},
        "adapter": None,  # a released key, whether there is such a source or not
        **{name: {"url": overlay.store.url, "files": overlay.files} for name, overlay in source.overlays.items()},
        "options": _options(plan),
        "reading": _reading(plan),
        "edits": source.edits or None,
        "planner_version": planner.VERSION,
        "stamps": {name: stamp(listed, listed) for name, listed in inputs.items()},
        "side_files": _side_files(plan, hashes),
        "like": source.like is not None,
        "small_files": hashes,
        "mapping": _mapping(plan),
        "build": _build(),
    }
    return dict(json.loads(json.dumps(identity)))  # as it will be read back


def _options(plan: Plan) -> dict[str, Any]:
    """The options that decide bytes and units, as the format has settled them."""
    request = plan.request
    options = {"to": plan.format.name, **dataclasses.asdict(request.writing.layout)}
    options |= {name: getattr(request.writing, name) for name in rows(ForWriters)}
    options |= {name: getattr(request, name) for name in rows(ForPlanner)}
    options["rope_interleaved"] = request.writing.rope_interleaved
    options["optimizer"] = request.optimizer_for(plan.format)
    options |= plan.target.choices
    options["memory_per_worker"] = plan.budget.memory
    options["equal_parts"] = plan.budget.equal_parts
    return options


def _reading(plan: Plan) -> dict[str, Any]:
    """How the source is read. That changes values, and its URL does not show it."""
    reading = dataclasses.asdict(plan.request.reading)
    if reading["rope_interleaved"] is not None:
        reading["rope_interleaved"] = str(reading["rope_interleaved"]).lower()  # records have the flag's word
    return reading


def weight_files(source: Checkpoint) -> dict[str, dict[str, FileInfo]]:
    """The files that tensors are read from, for each source."""
    listed = {source.name: source.files} | {name: overlay.files for name, overlay in source.overlays.items()}
    used: dict[str, set[str]] = {name: set() for name in listed}
    for name, tensor in source.stored.items():
        used[source.ref(name).source if source.overlays else source.name].update([part[0][0] for part in tensor.layout])
    return {name: {path: files[path] for path in sorted(files) if path in used[name]} for name, files in listed.items()}


def sources(identity: Identity) -> dict[str, dict[str, Any]]:
    return {name: value for name, value in identity.items() if {"url", "files"} <= fields(value).keys()}


def without_locations(identity: Identity) -> dict[str, Any]:
    """With a hash in place of each location. An uploaded record has only those, so they are what is compared."""
    hidden = {name: source | {"url": redact.hashed(source["url"])} for name, source in sources(identity).items()}
    hidden |= {key: redact.hashed(identity[key]) for key in ("options", "edits") if key in identity}
    return {**identity, **hidden}


def same(before: Identity, after: Identity) -> bool:
    before = without_locations(before)
    after = without_locations(after)
    return all(before.get(key) == after[key] for key in after if key not in _ADVISORY)


def changes(before: Identity, after: Identity, plan: Plan, published: bool = False) -> list[str]:
    """What the user has changed. With none, bytes under a record that is not the `same` are proved, and then kept.

    Such a record is another reshard's, or another table's, or its source has been touched. A `published` one gets the
    benefit of any doubt about its side files.
    """
    if same(before, after):
        return []
    found = [*_changed_options(before, after), *_changed_sources(before, after)]
    if not found:
        found += _changed_small_files(before, after, plan, published)
    if not found:
        return []
    return list(dict.fromkeys([*found, *resaved_sources(before, after)]))[:MOST_NAMED]


def resaved_sources(before: Identity, after: Identity) -> list[str]:
    """The sources whose files have other versions. On a disk they may be copies, with the same bytes."""
    old = sources(before)
    found = []
    for name, source in sources(after).items():
        if name in old and (paths := _changed_paths(name, old[name], source)):
            found.append(_source_changed(name, paths))
    return found


def touched_sources(before: Identity, after: Identity) -> list[str]:
    """The sources whose files may hold other bytes, whether or not their versions show it."""
    touched = _differing(before.get("stamps"), after["stamps"])
    unseen = [f"{_flag(name)} has been touched, though its files' sizes and times are the same" for name in touched]
    return resaved_sources(before, after) or unseen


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
        same_inputs = before["side_files"] == after["side_files"] if "side_files" in before else not published
        if same_inputs:
            return []
        paths = [path for path in paths if _is_side_file(path, plan, after)]
    if not paths:
        return []
    return [f"{some(paths)} would be different, so a config or a side file has changed"]


def _is_side_file(path: str, plan: Plan, identity: Identity) -> bool:
    """As opposed to a file that a format makes from the plan, such as an index."""
    if path not in identity["small_files"]:
        return not is_entry_file(path)
    return any(path == name or path.endswith(f"/{name}") for name in [CONFIG, *plan.model.side_files])


def _side_files(plan: Plan, written_hashes: Mapping[str, str]) -> str:
    """One hash of the config and the side files that the source and --like give, before any target changes them."""
    model = plan.source.model
    written = plan.target.every_small_file()
    known = {file: written_hashes[path] for path, file in written.items() if isinstance(file, Carried)}
    given = model.side_files.with_config({})
    hashes = {name: known[file] for name, file in given.items() if file in known}
    hashes |= small_files.hashes({name: file for name, file in given.items() if name not in hashes})
    text = json.dumps([sorted(hashes.items()), model.config], default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


def _differing(old: object, new: object) -> dict[str, tuple[Any, Any]]:
    """Among the keys that both have."""
    old = fields(old)
    new = fields(new)
    return {key: (old[key], new[key]) for key in new if key in old and old[key] != new[key]}


def _unequal(old: object, new: Identity) -> list[str]:
    old = fields(old)
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def _mapping(plan: Plan) -> str:
    """Where each element comes from, what is done to it and where it goes. It covers whatever led to that."""
    summary = hashlib.sha256(plan.units.fingerprint.encode())
    encode = json.JSONEncoder(check_circular=False, separators=(",", ":"), default=repr).encode
    known: dict[int, str] = {}

    def short(shared: Any) -> str:
        """What many tensors have in common is spelt out once."""
        if (found := known.get(id(shared))) is None:
            data = shared if isinstance(shared, bytes) else repr(shared).encode()
            found = known[id(shared)] = hashlib.sha256(data).hexdigest()[:24]
        return found

    def add(rows: Iterator[object]) -> None:
        while some_rows := list(itertools.islice(rows, 4096)):
            summary.update(encode(some_rows).encode())

    def sections() -> Iterator[object]:
        for extents in {id(s.extents): s.extents for file in plan.target.files for s in file.sections}.values():
            yield [(b.dtype, b.prefix, short(b.geometry)) if type(b) is OutArray else short(b) for b in extents]

    add((name, tensor.shape, tensor.layout) for name, tensor in plan.source.stored.items())
    add((name, short(pattern)) for name, pattern in plan.recipes.patterns.items())
    add(sections())
    return summary.hexdigest()


def _build() -> str:
    """A checkout keeps one version number while its arithmetic may change, so the code itself counts."""
    return f"{version.__version__}+{_code()}"


@functools.cache
def _code() -> str:
    paths = sorted(path for path in Path(version.__file__).parent.rglob("*") if path.suffix in (".py", ".c", ".h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
