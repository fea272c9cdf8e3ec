"""A folder in a Google Cloud Storage bucket, where the server joins the parts."""

from collections.abc import Mapping
from typing import Any

from reshard.storage.generic import FsspecStore

COMPOSE = 32  # the most objects that one request can join


class GcsStore(FsspecStore):
    extra = "reshard[gcs]"

    def _open(self) -> tuple[Any, str]:
        from gcsfs.core import GCSFileSystem  # the registered class also opens a gRPC channel, which we do not need

        # gcsfs limits a whole request, not a pause in it.
        defaults = {"consistency": "md5", "requests_timeout": 10 * self._patience.stall_timeout}
        return GCSFileSystem(**defaults | self._options), self.url.partition("://")[2]

    def _pipe(self, filesystem: Any, full: str, data: bytes, mode: str) -> None:
        filesystem.pipe_file(full, data, mode=mode)

    def _join(self, path: str, parts: Mapping[str, tuple[int, int]]) -> None:
        names = list(parts)
        while len(names) > COMPOSE:
            groups = [names[start : start + COMPOSE] for start in range(0, len(names), COMPOSE)]
            names = [self._compose(f"{group[0]}+", group) for group in groups]
        self._compose(path, names)

    def _compose(self, path: str, sources: list[str]) -> str:
        root = self._open()[1]
        self._do("write", path, lambda filesystem, full: filesystem.merge(full, [f"{root}/{name}" for name in sources]))
        return path

    def _tidy(self, folder: str) -> None:
        """There are no folders, and gcsfs's rmdir is for buckets."""
