"""A job's identity: a record of all that decides its target's bytes."""

import dataclasses
import functools
import hashlib
import itertools
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from reshard import version
from reshard.checkpoint.checkpoint import SOURCE, Checkpoint
from reshard.checkpoint.side_files import Carried
from reshard.checkpoint.target import OutArray
from reshard.containers.unpickle import fields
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


@gc_paused()
def identify(plan: Plan) -> dict[str, Any]:
    source = plan.source
    files = weight_files(plan.source)[SOURCE]
    hashes = small_files.hashes(plan.target.every_small_file())
    inputs = {SOURCE: files} | {name: overlay.files for name, overlay in source.overlays.items()}
    identity = {
        SOURCE: {"url": source.store.url, "format": source.format, "files": files},
        "adapter": None,  # stored records have this key, whether there is such a source or not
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
    options["optimizer"] = request.optimizer_for(plan.opened, plan.format)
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
        store = source.ref(name).source if source.overlays else source.name  # a Ref for each tensor would be slow
        used[store].update([blob.path for blob, _ in tensor.layout])
    return {name: {path: files[path] for path in sorted(files) if path in used[name]} for name, files in listed.items()}


def sources(identity: Identity) -> dict[str, dict[str, Any]]:
    """The entries that describe a source, by its name."""
    return {name: value for name, value in identity.items() if {"url", "files"} <= fields(value).keys()}


def without_locations(identity: Identity) -> dict[str, Any]:
    """The identity with a hash for each location. An uploaded record has only those, so they are what is compared."""
    hidden = {name: source | {"url": redact.hashed(source["url"])} for name, source in sources(identity).items()}
    hidden |= {key: redact.hashed(identity[key]) for key in ("options", "edits") if key in identity}
    return {**identity, **hidden}


def same(before: Identity, after: Identity) -> bool:
    """Whether the bytes that one job wrote can be believed to be the other's."""
    before = without_locations(before)
    after = without_locations(after)
    return all(before.get(key) == after[key] for key in after if key not in _ADVISORY)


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


def _mapping(plan: Plan) -> str:
    """Where each element comes from, what is done to it and where it goes. It covers whatever led to that."""
    summary = hashlib.sha256(plan.units.fingerprint.encode())
    encode = json.JSONEncoder(check_circular=False, separators=(",", ":"), default=repr).encode
    known: dict[int, str] = {}

    def short(shared: Any) -> str:
        """What many tensors have in common is hashed once."""
        key = id(shared)
        if key not in known:
            data = shared if isinstance(shared, bytes) else repr(shared).encode()
            known[key] = hashlib.sha256(data).hexdigest()[:24]
        return known[key]

    def add(rows: Iterator[object]) -> None:
        while some_rows := list(itertools.islice(rows, 4096)):
            summary.update(encode(some_rows).encode())

    def sections() -> Iterator[object]:
        distinct = {}
        for file in plan.target.files:
            for section in file.sections:
                distinct[id(section.extents)] = section.extents
        for extents in distinct.values():
            yield [
                (extent.dtype, extent.prefix, short(extent.geometry)) if type(extent) is OutArray else short(extent)
                for extent in extents
            ]

    add((name, tensor.shape, tensor.layout) for name, tensor in plan.source.stored.items())
    add((name, short(shared)) for name, shared in plan.recipes.shared.items())
    add(sections())
    return summary.hexdigest()


def _build() -> str:
    """A checkout keeps one version number while its arithmetic may change, so the code itself counts."""
    return f"{version.__version__}+{_code()}"


@functools.cache
def _code() -> str:
    summary = hashlib.sha256()
    for folder, subfolders, names in os.walk(os.path.dirname(version.__file__)):  # every job waits, and rglob is slow
        subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".c", ".h")):
                with open(os.path.join(folder, name), "rb", buffering=0) as file:
                    summary.update(file.read())
    return summary.hexdigest()[:16]
