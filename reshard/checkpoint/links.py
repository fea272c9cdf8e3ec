"""Links that lead out of a source. A clone or an archive can hold one to any private file."""

import re
from pathlib import Path

from reshard.storage import Reader
from reshard.storage.local import LocalStore

_SHARED_BLOB = re.compile(r"[0-9a-f]{2}/[0-9a-f]{64}")  # below the blobs/ that a Hub cache's repositories share
_ANNEX = (".git", "annex", "objects")


class SourceFolder(LocalStore):
    """A local folder that knows which path the user gave, however far below that it lies."""

    def __init__(self, path: str, given: str, side: str) -> None:
        super().__init__(path)
        self.given = given
        self.side = side

    def child(self, folder: str) -> "SourceFolder":
        return SourceFolder(self.name(folder), self.given, self.side)


def leads_out(store: Reader, path: str) -> bool:
    """Whether the file's real place is outside both the folder of the weights and the one that the user gave."""
    if not isinstance(store, SourceFolder):
        return False
    real = Path(store.name(path)).resolve()
    if real == Path(store.url).resolve() / path:  # no link is on the way
        return False
    folders = {Path(folder).resolve() for folder in (store.url, store.given)}
    if any(_belongs(real, folder) for folder in folders):
        return False
    home = _home_of_the_weights(Path(store.url))
    if home is None:
        return True
    is_mirrored = (home / path).resolve() == real and _belongs(real, home)
    return not is_mirrored


def is_same_place(one: str, other: str) -> bool:
    """Whether two URLs are equal, or two local paths lead to one place."""
    if "://" in one or "://" in other:
        return one == other
    return Path(one).resolve() == Path(other).resolve()


def _home_of_the_weights(folder: Path) -> Path | None:
    """The model's own folder, where this one only mirrors that with links of the same names."""
    weights = min(folder.glob("model*.safetensors"), default=None)
    if weights is None or not (weights.is_symlink() and weights.is_file()):
        return None
    original = folder / weights.readlink()
    if original.name == weights.name and original.with_name("config.json").is_file():
        return original.parent.resolve()
    return None


def _belongs(real: Path, folder: Path) -> bool:
    return _is_inside(real, folder) or _is_cached_for(real, folder)


def _is_inside(real: Path, folder: Path) -> bool:
    """Hidden files are private too: .git/config and .env can hold tokens."""
    if not real.is_relative_to(folder):
        return False
    parts = real.relative_to(folder).parts
    return parts[: len(_ANNEX)] == _ANNEX or not any(part.startswith(".") for part in parts)


def _is_cached_for(real: Path, folder: Path) -> bool:
    """Whether it is a blob of the Hub cache in which the folder is a snapshot, or a part of one."""
    for snapshots in folder.parents:
        if snapshots.name != "snapshots":
            continue
        repository = snapshots.parent
        if real.parent == repository / "blobs":
            return True
        shared = repository.parent / "blobs"
        if real.is_relative_to(shared) and _SHARED_BLOB.fullmatch(real.relative_to(shared).as_posix()):
            return True
    return False
