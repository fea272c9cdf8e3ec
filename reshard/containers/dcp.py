"""The index of a torch.distributed.checkpoint folder: which chunk of which tensor is in which file."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.containers import pickler, torchzip, unpickle
from reshard.containers.blob import Blob, LimitError, past_limit, whole_numbers
from reshard.containers.documents import refuse_pointer
from reshard.containers.pickler import Call, Global, Instance, Pairs, Shared
from reshard.errors import InputError
from reshard.storage import FileInfo, Store, safe_path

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


def read_index(store: Store, files: Mapping[str, FileInfo]) -> Index:
    """The index of the folder, checked against the sizes of its files."""
    name = store.name(INDEX)
    data = store.read(INDEX, 0, *files[INDEX])
    refuse_pointer(data, name)
    root = unpickle.fields(unpickle.loads(data, name))
    try:
        places = _places(root["storage_data"], store, files)
        index = Index({}, {})
        for key, entry in root["state_dict_metadata"].items():
            if not isinstance(key, str):
                raise TypeError("a key is not text")
            if unpickle.qualname(entry).endswith("BytesStorageMetadata"):
                path, offset, length = places[key, ()]
                index.objects[key] = Blob(path, offset, length, "uint8", (), None, True, files[path].version)
            else:
                index.tensors[key] = _chunked(key, entry.state, places, files)
    except LimitError as error:
        raise past_limit(name, error) from error
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise InputError(f"{name} is damaged or incomplete ({type(error).__name__}). Copy it again.") from error
    return index


def read_object(store: Store, blob: Blob) -> torchzip.Archive:
    return torchzip.read_archive(store, blob.path, FileInfo(blob.length, blob.version or ""), blob.offset)


_Places = dict[tuple[str, tuple[int, ...]], tuple[str, int, int]]


def _places(storage: dict[Any, Any], store: Store, files: Mapping[str, FileInfo]) -> _Places:
    places: _Places = {}
    for key, place in storage.items():
        path, offset, length = place.state["relative_path"], place.state["offset"], place.state["length"]
        if place.state.get("transform_descriptors"):
            raise InputError(f"{store.name(INDEX)} lists compressed chunks. Save again with no stream transforms.")
        if not isinstance(path, str) or not isinstance(key.state["fqn"], str):
            raise TypeError("a name is not text")
        if path not in files:
            safe_path(path, store.name(INDEX))
            raise InputError(f"{store.name(path)} is missing, and the index needs it. Copy the whole checkpoint.")
        if sum(whole_numbers((offset, length))) > files[path].size:
            refuse_pointer(store.read(path, 0, min(files[path].size, 64)), store.name(path))
            raise InputError(f"{store.name(path)} is cut short at {files[path].size} bytes. Copy it again.")
        places[key.state["fqn"], whole_numbers(key.state.get("offset") or ())] = path, offset, length
    return places


def _chunked(key: str, entry: dict[str, Any], places: _Places, files: Mapping[str, FileInfo]) -> Chunked:
    properties = entry["properties"].state
    named = properties["dtype"] if isinstance(properties, dict) else properties[0]
    dtype = unpickle.torch_dtype(named)
    if dtype is None:
        raise ValueError(f"{key} has the type {unpickle.qualname(named)}")
    shape, chunks = whole_numbers(entry["size"]), []
    for chunk in entry["chunks"]:
        offsets, sizes = whole_numbers(chunk.state["offsets"]), whole_numbers(chunk.state["sizes"])
        if any(at + size > whole for at, size, whole in zip(offsets, sizes, shape, strict=True)):
            raise ValueError(f"a chunk lies outside {key}")
        if 0 not in sizes:
            path, offset, length = places[key, offsets]
            chunks.append(Chunk(offsets, Blob(path, offset, length, dtype, sizes, None, True, files[path].version)))
    return Chunked(dtype, shape, chunks)


def index_bytes(index: Index) -> bytes:
    """The .metadata file for this index."""
    sizes: dict[tuple[int, ...], Shared] = {}

    def size(values: tuple[int, ...]) -> Shared:
        return sizes.get(values) or sizes.setdefault(values, Shared(Call(Global("torch", "Size"), (values,))))

    names = ("MetadataIndex", "ChunkStorageMetadata", "TensorStorageMetadata", "BytesStorageMetadata", "Metadata")
    item, chunk_of, tensor_of, bytes_of, root = (Global(_METADATA, name) for name in names)
    info = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")
    places: dict[Blob, Shared] = {}

    def place(blob: Blob) -> Shared:
        if blob not in places:
            state = {"relative_path": blob.path, "offset": blob.offset, "length": blob.length}
            places[blob] = Shared(Instance(info, state))
        return places[blob]

    entries: dict[str, Instance] = {}
    storage = Pairs()
    for key, tensor in index.tensors.items():
        chunks = []
        for number, (offsets, blob) in enumerate(tensor.chunks):
            chunks.append(Instance(chunk_of, {"offsets": size(offsets), "sizes": size(blob.shape)}))
            storage += Instance(item, {"fqn": key, "offset": size(offsets), "index": number}), place(blob)
        state = {"properties": _properties(tensor.dtype), "size": size(tensor.shape), "chunks": chunks}
        entries[key] = Instance(tensor_of, state)
    for key, blob in index.objects.items():
        entries[key] = Instance(bytes_of, {})
        storage += Instance(item, {"fqn": key, "index": None}), place(blob)
    whole = {"state_dict_metadata": entries, "storage_data": storage, "planner_data": None, "storage_meta": None}
    return pickler.dumps(Instance(root, whole | {"version": "1.0.0"}))


def _properties(dtype: str) -> Instance:
    strided = Call(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Call(Global(_METADATA, "_MEM_FORMAT_ENCODING"), (0,))
    return Instance(Global(_METADATA, "TensorProperties"), (pickler.dtype(dtype), strided, False, contiguous, False))
