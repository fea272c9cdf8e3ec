"""The files beside the weights, which the driver streams itself."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping

from reshard.checkpoint.side_files import Carried, SmallFile
from reshard.errors import StorageError
from reshard.storage import FileInfo, Reader, Writer
from reshard.storage.parallel import overlapped

PART = 8 << 20
AT_ONCE = 8


def hashes(files: Mapping[str, SmallFile]) -> dict[str, str]:
    paths = sorted(files)
    return dict(zip(paths, overlapped(lambda path: sha256(files[path]), paths, AT_ONCE), strict=True))


def stored_hashes(store: Reader, files: Mapping[str, FileInfo], paths: Iterable[str]) -> dict[str, str]:
    """The hashes of those of these paths that are among the store's files."""
    return hashes({path: Carried(store, path, files[path]) for path in paths if path in files})


def in_parts(files: Mapping[str, SmallFile]) -> list[str]:
    """The files that are too large to write in one request."""
    return [path for path, file in files.items() if isinstance(file, Carried) and len(file) > PART]


def write(target: Writer, files: Mapping[str, SmallFile]) -> None:
    large = in_parts(files)

    def write_one(path: str) -> None:
        if path not in large:
            target.put(path, bytes(files[path]))
            return
        upload = target.begin(path, len(files[path]))
        tags = []
        for index, part in enumerate(_parts(files[path])):
            tags.append(target.write_part(path, upload, index + 1, index * PART, part))
        target.finish(path, upload, tags)
        if not target.checks_writes:
            _require_undamaged(target, path, files[path])

    overlapped(write_one, files, AT_ONCE)


def _require_undamaged(target: Reader, path: str, file: SmallFile) -> None:
    for index, part in enumerate(_parts(file)):
        if target.read(path, index * PART, len(part)) != part:
            raise StorageError(f"{target.name(path)} was damaged on its way to the store. Run the same command again.")


def sha256(file: SmallFile) -> str:
    summary = hashlib.sha256()
    for part in _parts(file):
        summary.update(part)
    return summary.hexdigest()


def _parts(file: SmallFile) -> Iterator[memoryview]:
    if isinstance(file, bytes):
        yield memoryview(file)
        return
    for at in range(0, len(file), PART):
        yield memoryview(file.store.read(file.path, at, min(PART, len(file) - at), file.info.version))
