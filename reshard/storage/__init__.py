"""Ranged reads and parallel writes, on local disks and object stores."""

from collections.abc import Mapping
from os import PathLike, fspath
from typing import Any

from reshard.storage.base import FileInfo, Store, safe_path
from reshard.storage.local import LocalStore
from reshard.storage.options import refuse_secrets_in

__all__ = ["FileInfo", "Store", "open_store", "safe_path"]


def open_store(location: str | PathLike[str], options: Mapping[str, Any] | None = None) -> Store:
    """The store for a local path or an fsspec URL."""
    url = fspath(location)
    protocol, found, rest = url.partition("://")
    if not found or protocol == "file":
        return LocalStore(rest if found else url)
    refuse_secrets_in(url)
    if protocol in ("s3", "s3a"):
        from reshard.storage.s3 import S3Store  # s3fs is slow to import

        return S3Store(url, options or {})
    from reshard.storage.generic import FsspecStore

    return FsspecStore(url, options or {})
