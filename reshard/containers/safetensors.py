"""safetensors: a length, a JSON header, then the arrays with no gaps."""

import json
import math
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reshard.containers.blob import Blob, LimitError, past_limit, whole_numbers
from reshard.containers.documents import refuse_pointer
from reshard.dtypes import DTYPES, FROM_SAFETENSORS, SIZE
from reshard.errors import InputError
from reshard.storage import FileInfo, Reader

MAX_HEADER = 100_000_000  # the format's own limit
FIRST_READ = 1 << 16  # from a bucket, where it saves a round trip
LEAST_READ = 32  # shows a Git LFS pointer, and is shorter than the header of any array


class Header(NamedTuple):
    arrays: dict[str, Blob]
    metadata: dict[str, str]


def read_header(store: Reader, path: str, info: FileInfo) -> Header:
    name = store.name(path)
    head = store.read(path, 0, min(info.size, FIRST_READ if store.remote else LEAST_READ), info.version)
    refuse_pointer(head, name)
    start = 8 + int.from_bytes(head[:8], "little")
    if MAX_HEADER < start <= info.size:
        raise InputError(
            f"{name} has a header of {start} bytes, past the format's limit of 100 MB. Save it in more shards."
        )
    if start > info.size:
        raise InputError(f"{name} is cut short, or is not a safetensors file. Copy or download it again.")
    head += store.read(path, len(head), max(start - len(head), 0), info.version)
    try:
        entries = json.loads(head[8:start])
        metadata = dict(entries.pop("__metadata__", None) or {})
        arrays = {key: _blob(key, entry, path, start, info.version) for key, entry in entries.items()}
    except LimitError as error:
        raise past_limit(name, error) from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{name} has a damaged header ({error}). Copy or download it again.") from error
    end = start
    for key, blob in sorted(arrays.items(), key=lambda item: (item[1].offset, item[1].length)):
        if blob.offset != end:
            raise InputError(f"{name} has a gap or an overlap before {key!r}. Copy or download it again.")
        end += blob.length
    if end != info.size:
        fault = "is cut short" if end > info.size else "is too long"
        raise InputError(f"{name} {fault}: {info.size} bytes, where its header needs {end}. Copy or download it again.")
    return Header(arrays, metadata)


def _blob(key: str, entry: Mapping[str, object], path: str, start: int, version: str) -> Blob:
    first, last = whole_numbers(entry["data_offsets"])
    if entry["dtype"] not in FROM_SAFETENSORS:
        raise ValueError(f"{key!r} has the unknown type {entry['dtype']!r}")
    dtype = FROM_SAFETENSORS[str(entry["dtype"])]
    blob = Blob(path, start + first, last - first, dtype, whole_numbers(entry["shape"]), version=version)
    if blob.length != blob.nbytes:
        raise ValueError(f"{key!r} has {blob.length} bytes for the shape {list(blob.shape)}")
    return blob


def header_bytes(arrays: Iterable[tuple[str, str, tuple[int, ...]]], metadata: Mapping[str, str]) -> bytes:
    """What precedes these (name, dtype, shape) arrays, when they are stored in this order."""
    entries: dict[str, object] = {"__metadata__": dict(metadata)} if metadata else {}
    offset = 0
    for name, dtype, shape in arrays:
        end = offset + math.prod(shape) * SIZE[dtype]
        entries[name] = {"dtype": DTYPES[dtype].safetensors, "shape": shape, "data_offsets": (offset, end)}
        offset = end
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text
