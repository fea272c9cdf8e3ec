"""Lack of memory inside a store's client is not blamed on the store or its options."""

import fsspec
import pytest

from reshard.errors import OutOfMemoryError
from reshard.storage import open_store
from reshard.storage.s3_connection import Connection


def exhausted(*_, **__):
    return bytearray(1 << 60)


def test_in_fsspec(monkeypatch):
    store = open_store("memory://folder", None)
    monkeypatch.setattr(fsspec.core, "url_to_fs", exhausted)
    with pytest.raises(OutOfMemoryError, match="out of memory while trying to"):
        store.get("file")
    with pytest.raises(MemoryError):
        open_store("memory://folder", None)


def test_in_s3(monkeypatch):
    monkeypatch.setattr(Connection, "request", exhausted)
    store = open_store("s3://bucket/folder", {"endpoint_url": "http://127.0.0.1", "anon": "true"})
    with pytest.raises(OutOfMemoryError, match="out of memory while trying to"):
        store.get("file")
