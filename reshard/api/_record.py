"""Find the reshard.json that describes a checkpoint, and hold the checkpoint against it."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from reshard import digest
from reshard.checkpoint.optimizer import is_state
from reshard.checkpoint.record import record_folder
from reshard.checkpoint.side_files import MANIFEST
from reshard.containers.tracker import ITERATION_FOLDER, TRACKER, iteration_folder, tracked_folder
from reshard.containers.unpickle import fields
from reshard.errors import InputError, StorageError
from reshard.formats.megatron.trackers import refuse_non_persistent
from reshard.run import manifest, small_files
from reshard.storage import Reader

Tensors = Mapping[str, Mapping[str, Any]]  # each one's "dtype", "shape" and "digest"


class Finding(NamedTuple):
    kind: str
    message: str
    tensor: str | None = None
    file: str | None = None
    accepted: bool = False


@dataclass(frozen=True)
class StoredManifest:
    """A reshard.json, and the part of its checkpoint that is held against it."""

    store: Reader  # the folder that holds it
    manifest: dict[str, Any]
    prefix: str = ""  # of the files that are audited: an iteration's folder, where only that was asked for

    @property
    def paths(self) -> list[str]:
        return [path for path in self.manifest["files"] if path.startswith(self.prefix)]

    @property
    def tensors(self) -> Tensors:
        return {name: fields(tensor) for name, tensor in self.manifest["tensors"].items()}

    @property
    def has_digests(self) -> bool:
        return self.manifest.get("digest_version") == digest.VERSION and manifest.has_digests(self.manifest)

    @property
    def has_state(self) -> bool:
        return any(map(is_state, self.manifest["tensors"]))

    @property
    def accepted(self) -> list[str]:
        names = self.manifest.get("accepted")
        return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []

    def summary(self, digests_compared: bool) -> dict[str, Any]:
        return {"path": self.store.name(MANIFEST), "files": len(self.paths), "digests": digests_compared}

    def file_findings(self) -> Iterator[Finding]:
        files = self.store.files()
        recorded = self.manifest["small_files"] | dict(manifest.weight_hashes(self.manifest))
        hashes = small_files.stored_hashes(self.store, files, recorded.keys() & self.paths)
        for path in self.paths:
            if path not in files:
                yield Finding("missing", f"{path} is missing, and {MANIFEST} lists it", file=path)
            elif path in hashes and hashes[path] != recorded[path]:
                yield Finding("changed", f"{path} differs from what {MANIFEST} records", file=path)


def find_record(store: Reader, iteration: int | None) -> tuple[StoredManifest | None, list[str]]:
    """The record of the checkpoint that is asked for, or else a warning if there is one of another iteration."""
    root = record_folder(store)
    is_below_root = root is not store
    recorded = _read_if_allowed(root) if is_below_root else manifest.read(root)
    if recorded is None:
        return None, []
    described = _iteration_folder_of(recorded)
    if described is None:
        if is_below_root or iteration is not None:  # opening it will say if there is no such iteration
            return None, []
        return StoredManifest(root, recorded), []
    if is_below_root:
        if iteration is not None:  # likewise
            return None, []
        wanted = store.url.rpartition("/")[2]
    elif iteration is not None:
        wanted = iteration_folder(iteration)
    elif newer := _trained_on(root, described):
        wanted = newer
    else:
        refuse_non_persistent(root, described)  # here, since that is no damage
        return StoredManifest(root, recorded), []
    if wanted == described:
        return StoredManifest(root, recorded, f"{described}/"), []
    warning = (
        f"{MANIFEST} describes {described}, so {wanted} was only scanned. "
        f"To compare {described} with it, verify that folder."
    )
    return None, [warning]


def _read_if_allowed(parent: Reader) -> dict[str, Any] | None:
    """The manifest above the folder that the user named. Their keys may open that folder alone."""
    try:
        return manifest.read(parent)
    except StorageError:
        return None


def _iteration_folder_of(recorded: Mapping[str, Any]) -> str | None:
    """The folder of the iteration that a manifest describes, if it describes a run."""
    if TRACKER not in recorded["files"]:
        return None
    folders = (path.partition("/")[0] for path in recorded["files"])
    return next(filter(ITERATION_FOLDER.fullmatch, folders), None)


def _trained_on(run: Reader, described: str) -> str | None:
    """The folder that the tracker names, if a trainer has saved another. Any other change to it is damage."""
    with contextlib.suppress(InputError):
        folder = tracked_folder(run)
        if folder is not None and folder != described and run.child(folder).files():
            return folder
    return None


def tensor_findings(recorded: Tensors, actual: Tensors, digests: bool) -> Iterator[Finding]:
    for name in {**recorded, **actual}:
        if name not in actual:
            yield Finding("missing", f"{name} is missing, and {MANIFEST} lists it", name)
        elif name not in recorded:
            yield Finding("surplus", f"{name} is not among the tensors that {MANIFEST} lists", name)
        elif _form(actual[name]) != _form(recorded[name]):
            message = f"{name} is {_form(actual[name])}, and {MANIFEST} records {_form(recorded[name])}"
            yield Finding("shape", message, name)
        elif digests and actual[name]["digest"] != recorded[name]["digest"]:
            yield Finding("values", f"{name} differs from what {MANIFEST} records", name)


def match_by_digest(recorded: Tensors, actual: Tensors) -> list[Finding] | None:
    """Compare arrays whose logical names only their base model knows. None unless each has a recorded tensor's form."""
    if Counter(map(_form, recorded.values())) != Counter(map(_form, actual.values())):
        return None
    known = {str(tensor["digest"]) for tensor in recorded.values()}
    return [
        Finding("values", f"{key} differs from what {MANIFEST} records", key)
        for key, tensor in actual.items()
        if tensor["digest"] not in known
    ]


def _form(tensor: Mapping[str, Any]) -> str:
    return f"{tensor.get('dtype')} {tensor.get('shape')}"
