"""Hold a save against the integrity.json that Megatron's --verify-integrity has put in it."""

import hashlib
from collections.abc import Mapping

from reshard.containers import dcp
from reshard.containers.documents import json_object
from reshard.containers.megatron_state import COMMON
from reshard.errors import InputError
from reshard.storage import FileInfo, Reader
from reshard.storage.parallel import for_each

INTEGRITY = "integrity.json"
_CHECKED = (dcp.INDEX, COMMON, "metadata.json")  # a hash of weights would take a pass of its own, a file to a thread


def check_integrity(store: Reader, files: Mapping[str, FileInfo]) -> list[str]:
    """Refuse an index or settings that are not as they were saved. Returns a warning of what is not checked."""
    if INTEGRITY not in files:
        return []
    where = store.name(INTEGRITY)
    record = json_object(store.read(INTEGRITY, 0, *files[INTEGRITY]), where)
    hashes = record.get("files")
    if record.get("algorithm", "sha256") != "sha256" or not isinstance(hashes, dict):
        raise InputError(f"{where} is no list of SHA-256 hashes. Copy it again, or remove it.")

    def require_unchanged(path: str) -> None:
        if path not in files:
            raise InputError(f"{store.name(path)} is missing, and {INTEGRITY} lists it. Copy the whole checkpoint.")
        if hashlib.sha256(store.read(path, 0, *files[path])).hexdigest() != hashes[path]:
            raise InputError(
                f"{store.name(path)} does not have the hash in {INTEGRITY}. Copy it again. If it was changed on "
                f"purpose, remove {INTEGRITY}."
            )

    for_each(store, require_unchanged, [path for path in _CHECKED if path in hashes])
    return [f"The index and the settings match {where}. Its hashes of the .distcp files are not checked."]
