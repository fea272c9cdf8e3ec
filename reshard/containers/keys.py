"""The key under which a file holds some bytes. An index keeps no keys, so a message has to look one up again."""

import contextlib
from collections.abc import Iterator
from typing import Any

from reshard.containers import dcp, safetensors, torchzip, unpickle
from reshard.containers.blob import Blob
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.storage import Reader


def key_at(store: Reader, blob: Blob, element: int) -> str | None:
    """The key of the array that holds this element of the blob, if it has one."""
    byte = blob.offset + element * SIZE[blob.dtype]
    with contextlib.suppress(InputError):
        for key, array in _arrays(store, blob):
            if array.path == blob.path and array.offset <= byte < array.offset + array.length:
                return key
    return None


def _arrays(store: Reader, blob: Blob) -> Iterator[tuple[str, Blob]]:
    files = store.files()
    if blob.item and dcp.INDEX in files:
        for key, tensor in dcp.read_index(store, files).tensors.items():
            yield from ((key, chunk.blob) for chunk in tensor.chunks)
    elif blob.item or blob.path not in files:
        return
    elif blob.path.endswith(".safetensors"):
        yield from safetensors.read_header(store, blob.path, files[blob.path]).arrays.items()
    else:
        archive = torchzip.read_archive(store, blob.path, files[blob.path])
        yield from ((key, archive.blob(tensor)) for key, tensor in _tensors(archive.value))


def _tensors(root: Any) -> Iterator[tuple[str, unpickle.Tensor]]:
    """Each tensor of a pickle, under the key of the innermost dict that holds it."""
    pending: list[tuple[str, Any]] = [("", root)]
    seen: set[int] = set()
    while pending:
        key, value = pending.pop()
        if isinstance(value, unpickle.Tensor):
            yield key, value
        elif id(value) in seen:
            continue
        elif isinstance(value, dict):
            pending += [(inner if isinstance(inner, str) else key, item) for inner, item in reversed(value.items())]
        elif isinstance(value, list | tuple):
            pending += [(key, item) for item in value]
        elif isinstance(value, unpickle.Inert):  # such as a DTensor, which wraps its shard
            pending.append((key, value.state))
        seen.add(id(value))
