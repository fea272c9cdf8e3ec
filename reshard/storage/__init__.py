"""Ranged reads and parallel writes, on local disks and object stores."""

import contextlib
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from importlib import import_module
from os import PathLike, fspath
from typing import Any

from reshard.errors import InputError
from reshard.storage.base import FileInfo, Reader, Writer, safe_path
from reshard.storage.local import LocalStore
from reshard.storage.locations import check_location, refuse_temporary

__all__ = ["FileInfo", "Reader", "Writer", "check_location", "closed_with", "open_store", "open_writer", "safe_path"]

_STORES = {  # by name, because their clients are slow to import
    **dict.fromkeys(("s3", "s3a"), "s3.S3Store"),
    **dict.fromkeys(("gs", "gcs"), "gcs.GcsStore"),
    **dict.fromkeys(("az", "abfs", "abfss"), "azure.AzureStore"),
    "hf": "hub.HubStore",
}
_OWNER = ContextVar[contextlib.ExitStack | None]("owner", default=None)


@contextlib.contextmanager
def closed_with(owner: contextlib.ExitStack) -> Iterator[None]:
    """Have `owner` close each store that this thread opens in the block, for a process that outlives its job."""
    token = _OWNER.set(owner)
    try:
        yield
    finally:
        _OWNER.reset(token)


def open_store(location: str | PathLike[str], options: Mapping[str, Any] | None = None) -> Reader:
    """The store for a local path or an fsspec URL."""
    url = fspath(location)
    check_location(url)
    protocol, separator, rest = url.partition("://")
    if not separator:
        return LocalStore(url)
    if protocol == "file":
        return LocalStore(rest)
    module, _, name = _STORES.get(protocol, "generic.FsspecStore").partition(".")
    store: Reader = getattr(import_module(f"{__name__}.{module}"), name)(url, options or {})
    if owner := _OWNER.get():
        owner.callback(store.close)
    return store


def open_writer(location: str | PathLike[str], options: Mapping[str, Any] | None = None) -> Writer:
    """The store for a local path or an fsspec URL that is to be written."""
    store = open_store(location, options)
    if not isinstance(store, Writer):
        raise InputError(f"{store.url} is read only. Give a folder or a bucket.")
    if isinstance(store, LocalStore):
        refuse_temporary(fspath(location).removeprefix("file://"))
    return store
