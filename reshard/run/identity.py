"""What decides a target's bytes, and how two records of that differ."""

import functools
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from reshard import version
from reshard.errors import some
from reshard.planner import plan as planner
from reshard.planner.plan import Plan
from reshard.run import small_files

Identity = Mapping[str, Any]
# Equal values of these give equal bytes and equal units. The other keys only help to name a difference.
_DECIDING = ("source", "adapter", "options", "small_files", "mapping", "build")


def identify(plan: Plan, options: Mapping[str, Any], reading: Mapping[str, Any]) -> dict[str, Any]:
    """`options` are the user's choices for the target, and `reading` those for the source."""
    source = plan.source
    used = {part.blob.path for tensor in source.tensors.values() if not tensor.store for part in tensor.parts}
    identity = {
        "source": {
            "url": source.store.url,
            "format": source.format,
            "files": {path: source.files[path] for path in sorted(used)},
        },
        "adapter": source.adapter and {"url": source.adapter.url, "files": source.adapter_files},
        "options": options,
        "reading": reading,
        "planner_version": planner.VERSION,
        "small_files": small_files.hashes(plan.target.every_small_file()),
        "mapping": _mapping(plan),
        "build": _build(),
    }
    return dict(json.loads(json.dumps(identity)))  # as it will be read back


def same(before: Identity, after: Identity) -> bool:
    return all(before.get(key) == after[key] for key in _DECIDING)


def changes(before: Identity, after: Identity) -> list[str]:
    """What the user has changed. With none, a record that is not the `same` is another reshard's, or another table's.

    Bytes that were made under such a record are proved before they are kept.
    """
    return [] if same(before, after) else list(_changes(before, after))[:4]


def _changes(before: Identity, after: Identity) -> Iterator[str]:
    options = _differing(before.get("reading"), after["reading"]) | _differing(before.get("options"), after["options"])
    for name, (old, new) in options.items():
        yield f"--{name.replace('_', '-')} has changed from {old!r} to {new!r}"
    old, new = _record(before.get("source")), after["source"]
    if old.get("url") != new["url"]:
        yield f"the source has changed from {old.get('url')!r} to {new['url']!r}"
    elif old.get("files") != new["files"]:
        yield f"the source's {some(_unequal(old.get('files'), new['files']))} has changed"
    small = _unequal(before.get("small_files"), after["small_files"])
    adapters = _record(before.get("adapter")), _record(after["adapter"])
    if adapters[0].get("url") != adapters[1].get("url") or _differing(*(one.get("files") for one in adapters)):
        yield "--adapter, or one of its files, has changed"
    elif not options and old == new and before.get("build") == after["build"] and small:
        yield f"{some(small)} would be different, so a config or a side file has changed"


def _differing(old: object, new: object) -> dict[str, tuple[Any, Any]]:
    """Among the keys that both have."""
    old, new = _record(old), _record(new)
    return {key: (old[key], new[key]) for key in new if key in old and old[key] != new[key]}


def _unequal(old: object, new: Identity) -> list[str]:
    old = _record(old)
    return [key for key in {**old, **new} if old.get(key) != new.get(key)]


def _record(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _mapping(plan: Plan) -> str:
    """Where each element comes from, what is done to it and where it goes. It covers whatever led to that."""
    summary = hashlib.sha256()
    encode = json.JSONEncoder(check_circular=False, separators=(",", ":"), default=repr).encode
    for name, tensor in plan.source.tensors.items():
        summary.update(encode((name, tensor)).encode())
    for unit in plan.units:
        outputs = [(o.size, o.fills, o.places, [at for at, _ in o.literals]) for o in unit.outputs]
        summary.update(encode((unit.ops, outputs)).encode())
        for output in unit.outputs:
            for _, literal in output.literals:
                summary.update(literal)
    return summary.hexdigest()


def _build() -> str:
    """A checkout keeps one version number while its arithmetic may change, so the code itself counts."""
    return f"{version.__version__}+{_code()}"


@functools.cache
def _code() -> str:
    paths = sorted(Path(version.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:16]
