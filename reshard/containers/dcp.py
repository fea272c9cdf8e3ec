"""The index of a torch.distributed.checkpoint folder: which chunk of which tensor is in which file."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from operator import add, gt
from pickle import APPENDS, EMPTY_DICT, EMPTY_LIST, MARK, NONE, REDUCE, SETITEMS, TUPLE
from typing import Any, NamedTuple

from reshard.containers import pickler, torchzip, unpickle
from reshard.containers.blob import Blob, LimitError, new, past_limit, whole_numbers
from reshard.containers.documents import refuse_pointer
from reshard.containers.pickler import CLOSE, OPEN, Call, Global, Instance, integer
from reshard.errors import InputError
from reshard.gc import gc_paused
from reshard.storage import FileInfo, Reader, safe_path

INDEX = ".metadata"
_METADATA = "torch.distributed.checkpoint.metadata"


class Chunk(NamedTuple):
    offsets: tuple[int, ...]
    blob: Blob


class Chunked(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    chunks: list[Chunk]


class Index(NamedTuple):
    tensors: dict[str, Chunked]
    objects: dict[str, Blob]  # pickled values, each a torch zip
    paths: Mapping[str, Any] = {}  # where the saved dict was nested, the keys that led to each of these


@gc_paused()
def read_index(store: Reader, files: Mapping[str, FileInfo]) -> Index:
    """The index of the folder, checked against the sizes of its files."""
    name = store.name(INDEX)
    data = store.read(INDEX, 0, files[INDEX].size, files[INDEX].version)
    refuse_pointer(data, name)
    root = unpickle.fields(unpickle.loads(data, name))
    try:
        places = _places(root.pop("storage_data"), store, files)
        index = Index({}, {}, unpickle.fields(root.get("planner_data")))
        for key, entry in root["state_dict_metadata"].items():
            if not isinstance(key, str):
                raise TypeError("a key is not text")
            if unpickle.qualname(entry).endswith("BytesStorageMetadata"):
                path, offset, length, version = places[key][()]
                index.objects[key] = Blob(path, offset, length, "uint8", (), item=True, version=version)
            else:
                index.tensors[key] = _chunked(key, entry.state, places[key])
    except LimitError as error:
        raise past_limit(name, error) from error
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(f"{name} is damaged or incomplete ({type(error).__name__}). Copy it again.") from error
    return index


def read_object(store: Reader, blob: Blob) -> torchzip.Archive:
    return torchzip.read_archive(store, blob.path, FileInfo(blob.length, blob.version or ""), blob.offset)


# The path, offset, length and version of each of one key's chunks, by the chunk's offsets. Plain tuples are faster.
_Places = dict[tuple[int, ...], tuple[str, int, int, str]]


def _places(storage: dict[Any, Any], store: Reader, files: Mapping[str, FileInfo]) -> dict[str, _Places]:
    """Where every chunk is stored, by key."""
    places: dict[str, _Places] = defaultdict(dict)
    for item, place in storage.items():
        item = item.state
        place = place.state
        key = item["fqn"]
        corner = item.get("offset") or ()
        path = place["relative_path"]
        offset = place["offset"]
        length = place["length"]
        if place.get("transform_descriptors"):
            raise InputError(f"{store.name(INDEX)} lists compressed chunks. Save again with no stream transforms.")
        if type(path) is not str or type(key) is not str:
            raise TypeError("a name is not text")
        file = files.get(path)
        if file is None:
            safe_path(path, store.name(INDEX))
            raise InputError(f"{store.name(path)} is missing, and the index needs it. Copy the whole checkpoint.")
        if type(offset) is not int or type(length) is not int or offset < 0 or length < 0:
            raise ValueError("a place is not in whole numbers")
        if offset + length > file.size:
            refuse_pointer(store.read(path, 0, min(file.size, 64)), store.name(path))
            raise InputError(f"{store.name(path)} is cut short at {file.size} bytes. Copy it again.")
        places[key][whole_numbers(corner)] = path, offset, length, file.version
    return places


def _chunked(key: str, entry: dict[str, Any], places: _Places) -> Chunked:
    properties = entry["properties"].state
    torch_type = properties["dtype"] if isinstance(properties, dict) else properties[0]
    dtype = unpickle.torch_dtype(torch_type)
    if dtype is None:
        raise ValueError(f"{key} has the type {unpickle.qualname(torch_type)}")
    shape = whole_numbers(entry["size"])
    chunks = []
    for chunk in entry["chunks"]:
        offsets = whole_numbers(chunk.state["offsets"])
        sizes = whole_numbers(chunk.state["sizes"])
        ends = map(add, offsets, sizes)
        if not len(offsets) == len(sizes) == len(shape) or any(map(gt, ends, shape)):
            raise ValueError(f"a chunk lies outside {key}")
        if 0 not in sizes:
            path, offset, length, version = places[offsets]
            blob = new(Blob, (path, offset, length, dtype, sizes, None, True, version))
            chunks.append(new(Chunk, (offsets, blob)))
    return Chunked(dtype, shape, chunks)


_ROOT = Global(_METADATA, "Metadata")
_TENSOR = Global(_METADATA, "TensorStorageMetadata")
_BYTES = Global(_METADATA, "BytesStorageMetadata")
_CHUNK = Global(_METADATA, "ChunkStorageMetadata")
_ITEM = Global(_METADATA, "MetadataIndex")
_SIZE = Global("torch", "Size")
_INFO = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")


class _IndexMemo(pickler.Memo):
    """A tuple is a torch.Size, and a blob is a place in a file."""

    def opcodes(self, value: Any) -> bytes:
        if type(value) is tuple:
            sizes = b"".join(map(integer, value))
            return b"".join((self[_SIZE], MARK, MARK, sizes, TUPLE, TUPLE, REDUCE))
        if type(value) is not Blob:
            return super().opcodes(value)
        path = self[_INFO], OPEN, self["relative_path"], self[value.path]
        return b"".join((*path, self["offset"], integer(value.offset), self["length"], integer(value.length), CLOSE))


def index_bytes(index: Index) -> bytes:
    """The .metadata file for this index. Opcodes are joined here, since there are several objects for each chunk."""
    memo = _IndexMemo()
    parts = [memo[_ROOT], OPEN]
    parts += memo["state_dict_metadata"], EMPTY_DICT, MARK, *_entries(index, memo), SETITEMS
    parts += memo["storage_data"], EMPTY_DICT, MARK, *_storage(index, memo), SETITEMS
    parts += memo["planner_data"], NONE, memo["storage_meta"], NONE, memo["version"], memo["1.0.0"], CLOSE
    return pickler.whole(parts)


def _entries(index: Index, memo: _IndexMemo) -> Iterator[bytes]:
    """The items of state_dict_metadata: each key, and its type, shape and chunks."""
    join = b"".join
    for key, (dtype, shape, chunks) in index.tensors.items():
        yield join((memo[key], memo[_TENSOR], OPEN, memo["properties"], memo.encode(_properties(dtype))))
        yield join((memo["size"], memo[shape], memo["chunks"], EMPTY_LIST, MARK))
        boxes = [
            join((memo[_CHUNK], OPEN, memo["offsets"], memo[offsets], memo["sizes"], memo[blob.shape], CLOSE))
            for offsets, blob in chunks
        ]
        yield join((*boxes, APPENDS, CLOSE))
    yield join([join((memo[key], memo[_BYTES], OPEN, CLOSE)) for key in index.objects])


def _storage(index: Index, memo: _IndexMemo) -> Iterator[bytes]:
    """The items of storage_data: each chunk and object, and where it is."""
    join = b"".join
    for key, tensor in index.tensors.items():
        places = []
        for number, (offsets, blob) in enumerate(tensor.chunks):
            item = memo[_ITEM], OPEN, memo["fqn"], memo[key], memo["offset"], memo[offsets]
            places.append(join((*item, memo["index"], integer(number), CLOSE, memo[blob])))
        yield join(places)
    places = []
    for key, blob in index.objects.items():
        places.append(join((memo[_ITEM], OPEN, memo["fqn"], memo[key], memo["index"], NONE, CLOSE, memo[blob])))
    yield join(places)


def _properties(dtype: str) -> Instance:
    contiguous = Call(Global(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))
    requires_grad = False
    pin_memory = False
    state = pickler.dtype(dtype), pickler.STRIDED, requires_grad, contiguous, pin_memory
    return Instance(Global(_METADATA, "TensorProperties"), state)
