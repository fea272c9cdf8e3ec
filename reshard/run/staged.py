"""A target as it will be once its entry files are written, so that it can be checked before any loader can see it."""

from collections.abc import Mapping
from typing import Any, cast

from reshard.storage import FileInfo, Store


class _Staged:
    def __init__(self, store: Store, pending: Mapping[str, bytes]) -> None:
        self._store, self._pending = store, pending

    def __getattr__(self, name: str) -> Any:
        return getattr(self._store, name)

    def child(self, folder: str) -> Store:
        below = {path[len(folder) + 1 :]: data for path, data in self._pending.items() if path.startswith(f"{folder}/")}
        return staged(self._store.child(folder), below)

    def files(self) -> dict[str, FileInfo]:
        return self._store.files() | {path: FileInfo(len(data), "staged") for path, data in self._pending.items()}

    def get(self, path: str) -> bytes | None:
        return self._pending[path] if path in self._pending else self._store.get(path)

    def read(self, path: str, offset: int, size: int, version: str | None = None) -> bytearray:
        if path in self._pending:
            return bytearray(self._pending[path][offset : offset + size])
        return self._store.read(path, offset, size, version)


def staged(store: Store, pending: Mapping[str, bytes]) -> Store:
    return cast(Store, _Staged(store, pending))
