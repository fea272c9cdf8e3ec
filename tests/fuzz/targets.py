"""Each parser that we wrote, as a function of bytes that may raise only InputError, with an input that it accepts."""

import contextlib
import functools
import json
import struct

from reshard.containers import dcp, elements, pickler, safetensors, torchzip, unpickle
from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.formats.nanotron import slices
from reshard.layout import Layout
from reshard.storage import FileInfo
from reshard.storage.local import LocalStore


class OneFile(LocalStore):
    def __init__(self, data):
        self.url, self.data, self.info = "fuzz", data, FileInfo(len(data), "")

    def read_into(self, path, offset, buffer, version=None):
        assert 0 <= offset <= offset + len(buffer) <= len(self.data), "a read outside the file"
        buffer[:] = self.data[offset : offset + len(buffer)]


def safetensors_header(data):
    store = OneFile(data)
    for blob in safetensors.read_header(store, "a", store.info).arrays.values():
        elements.read_elements(store, blob)


def torch_zip(data):
    store = OneFile(data)
    archive = torchzip.read_archive(store, "a", store.info)
    for value in unpickle.fields(archive.value).values():
        if isinstance(value, unpickle.Tensor):
            blob = archive.blob(value)
            assert blob.offset + blob.length <= len(data)


def dcp_item(data):
    elements.read_elements(OneFile(data), Blob("a", 0, len(data), "uint8", (2, 3), item=True))


def any_pickle(data):
    unpickle.loads(data, "a")


def dcp_index(data):
    store = OneFile(data)
    for tensor in dcp.read_index(store, {dcp.INDEX: store.info, "a.distcp": FileInfo(9000, "")}).tensors.values():
        assert all(chunk.blob.path in ("a.distcp", dcp.INDEX) for chunk in tensor.chunks)


def nanotron_slices(data):
    with contextlib.suppress(ValueError):  # check_record turns this into an InputError
        shape, _, pairs = data.decode("latin1").partition("\n")
        slices._windows(pairs, (4, 3), slices._shape(shape))


def layout_string(data):
    assert sum(len(stage.layers) for stage in Layout(pp=2, pipeline_layout=data.decode("latin1")).stages(8, 1)) == 8


@functools.cache
def seeds():
    header = json.dumps({"a": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [0, 12]}}).encode()
    tensor, record = pickler.tensor("0", "uint8", (2, 3)), [("0", bytes(6))]
    chunk = Blob("a.distcp", 10, 900, "bf16", (2, 3))
    index = dcp.Index({"w": dcp.Chunked("bf16", (2, 3), [dcp.Chunk((0, 0), chunk)])}, {"o": chunk})
    return {
        safetensors_header: struct.pack("<Q", len(header)) + header + bytes(12),
        torch_zip: torchzip.small_archive({"w": tensor}, record),
        dcp_item: torchzip.small_archive(tensor, record),
        any_pickle: pickler.dumps({"args": pickler.namespace({"a": [1, 2.5, (None, "b")]}), "w": tensor}),
        dcp_index: dcp.index_bytes(index),
        nanotron_slices: b"(np.int64(8), 3)\n0,2,None|None,None,None#0,2,None|None,None,None",
        layout_string: b"Et*3|(tt|)*2,tmL",
    }


def attempt(target, data):
    with contextlib.suppress(InputError):
        target(data)
