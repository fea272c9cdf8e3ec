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
from reshard.containers.unpickle import fields
from reshard.errors import some
from reshard.formats.checkpoint import SOURCE, Checkpoint
from reshard.formats.target import Array
from reshard.gc import gc_paused
from reshard.planner import plan as planner
from reshard.planner.plan import Plan
from reshard.run import small_files
from reshard.storage import FileInfo

Identity = Mapping[str, Any]
_ADVISORY = ("reading", "planner_version")  # they help to name a difference. The other keys decide bytes and units


@gc_paused()
def identify(plan: Plan) -> dict[str, Any]:
    source, request, files = plan.source, plan.request, weight_files(plan.source)[SOURCE]
    writing = {name: value for name, value in dataclasses.asdict(request.writing).items() if name != "object_size"}
    options = {"to": plan.format.name, **writing.pop("layout"), **writing, "dtype": request.dtype, "mtp": request.mtp}
    options |= {"optimizer": request.optimizer_for(plan.format), "from_master": request.from_master}
    options |= {**plan.target.choices, "keep_plain": request.keep_plain}
    identity = {
        SOURCE: {"url": source.store.url, "format": source.format, "files": files},
        "adapter": None,  # a released key, whether there is such a source or not
        **{name: {"url": overlay.store.url, "files": overlay.files} for name, overlay in source.overlays.items()},
        "options": options | {"memory_per_worker": plan.budget.memory, "equal_parts": plan.budget.equal_parts},
        "reading": {"rope_interleaved": request.rope_interleaved},  # it changes values, and the URL does not show it
        "edits": source.edits or None,
        "planner_version": planner.VERSION,
        "small_files": small_files.hashes(plan.target.every_small_file()),
        "mapping": _mapping(plan),
        "build": _build(),
    }
    return dict(json.loads(json.dumps(identity)))  # as it will be read back


def weight_files(source: Checkpoint) -> dict[str, dict[str, FileInfo]]:
    """The files that tensors are read from, for each source."""
    listed = {source.name: source.files} | {name: overlay.files for name, overlay in source.overlays.items()}
    used: dict[str, set[str]] = {name: set() for name in listed}
    for name, tensor in source.tensors.items():
        used[source.ref(name).source if source.overlays else source.name].update([part[0][0] for part in tensor.layout])
    return {name: {path: files[path] for path in sorted(files) if path in used[name]} for name, files in listed.items()}


def sources(identity: Identity) -> dict[str, dict[str, Any]]:
    return {name: value for name, value in identity.items() if {"url", "files"} <= fields(value).keys()}


def same(before: Identity, after: Identity) -> bool:
    return all(before.get(key) == after[key] for key in after if key not in _ADVISORY)


def changes(before: Identity, after: Identity) -> list[str]:
    """What the user has changed. With none, a record that is not the `same` is another reshard's, or another table's.

    Bytes that were made under such a record are proved before they are kept.
    """
    return [] if same(before, after) else list(_changes(before, after))[:4]


def _changes(before: Identity, after: Identity) -> Iterator[str]:
    options = _differing(before.get("reading"), after["reading"]) | _differing(before.get("options"), after["options"])
    edits = fields(before.get("edits")), fields(after["edits"])
    options |= {name: (edits[0].get(name), edits[1].get(name)) for name in _unequal(*edits)}
    for name, (old, new) in options.items():
        yield f"--{name.replace('_', '-')} has changed from {old!r} to {new!r}"
    old, new = fields(before.get(SOURCE)), after[SOURCE]
    if old.get("url") != new["url"]:
        yield f"the source has changed from {old.get('url')!r} to {new['url']!r}"
    elif old.get("files") != new["files"]:
        yield f"the source's {some(_unequal(old.get('files'), new['files']))} has changed"
    small = _unequal(before.get("small_files"), after["small_files"])
    was, now = sources(before), sources(after)
    others = [
        f"{'--' * (' ' not in name)}{name}, or one of its files, has changed"
        for name in sorted({*was, *now} - {SOURCE})
        if name not in was.keys() & now.keys()
        or was[name]["url"] != now[name]["url"]
        or _differing(was[name]["files"], now[name]["files"])
    ]
    yield from others
    if not (others or options) and old == new and before.get("build") == after["build"] and small:
        yield f"{some(small)} would be different, so a config or a side file has changed"


def _differing(old: object, new: object) -> dict[str, tuple[Any, Any]]:
    """Among the keys that both have."""
    old, new = fields(old), fields(new)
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
        for blocks in {id(s.blocks): s.blocks for file in plan.target.files for s in file.sections}.values():
            yield [(b.dtype, b.prefix, short(b.geometry)) if type(b) is Array else short(b) for b in blocks]

    add((name, tensor.shape, tensor.layout) for name, tensor in plan.source.tensors.items())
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
