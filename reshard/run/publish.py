"""Make room in a target, and make a finished one visible to loaders."""

from collections.abc import Iterable, Mapping
from typing import Any

from reshard.errors import InputError, some
from reshard.formats.detect import JOURNAL, is_entry_file
from reshard.formats.side_files import MANIFEST
from reshard.planner.plan import Plan
from reshard.run import journal, manifest
from reshard.storage import Store, safe_path


def finished(target: Store, identity: Mapping[str, Any]) -> dict[str, Any] | None:
    """The manifest, if the target is the whole result of this same job."""
    record = manifest.read(target)
    if record is None or journal.read(target) or any(record.get(key) != value for key, value in identity.items()):
        return None
    return record if target.files().keys() >= set(record["files"]) else None


def check_room(plan: Plan, target: Store, identity: Mapping[str, Any], overwrite: bool) -> list[str]:
    """Refuse a target that holds something else. Returns the recorded files that must go first."""
    present = {path for path in target.files() if not path.startswith(JOURNAL)}
    unfinished, earlier = journal.read(target), manifest.read(target)
    record = unfinished or earlier
    recorded = [*record["files"], MANIFEST] if record else []
    if record and not overwrite and not (unfinished and unfinished["identity"] == identity):
        raise InputError(f"{target.url} holds another conversion. Choose another folder, or give --overwrite.")
    foreign = present - set(recorded)
    in_the_way = foreign & set(plan.paths()) | set(filter(is_entry_file, foreign)) if record else foreign
    if in_the_way:
        raise InputError(
            f"{target.url} already holds {some(sorted(in_the_way))}, which reshard did not write and will not remove, "
            "even with --overwrite. Choose an empty folder, or move those files away."
        )
    return recorded


def remove(target: Store, paths: Iterable[str]) -> None:
    """Entry files go first, so that what is left never looks like a checkpoint."""
    for path in sorted(paths, key=lambda path: (path == MANIFEST, not is_entry_file(path))):
        target.delete(safe_path(path, target.name(MANIFEST)))


def publish(plan: Plan, target: Store, record: Mapping[str, Any]) -> None:
    manifest.write(target, record)
    for path, data in plan.target.entry_files.items():
        target.put(path, data)
    journal.remove(target)
