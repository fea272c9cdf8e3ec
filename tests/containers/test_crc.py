"""The CRC of the pickle in each kind of zip that is read."""

import io
import re
import zipfile

import pytest
import torch

import reshard
from reshard.containers import torchzip
from reshard.containers.blob import Blob
from reshard.containers.items import ItemLocator, locate_item
from reshard.storage import open_store
from tests.support import golden


def saved(value, crc=True):
    torch.serialization.set_crc32_options(crc)
    try:
        torch.save(value, buffer := io.BytesIO())
    finally:
        torch.serialization.set_crc32_options(True)
    return buffer.getvalue()


def rezipped(data):
    """As a zip tool writes it: with each CRC in its record's header, and no descriptors."""
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(buffer := io.BytesIO(), "w") as new:
        for name in old.namelist():
            entry = zipfile.ZipInfo(name)
            entry.extra = b"FB\0\0"  # torch's padding, of no bytes
            new.writestr(entry, old.read(name))
    return buffer.getvalue()


def each_flip(data):
    """The archive with one bit flipped in each byte of its pickle."""
    pickled = zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")
    start = data.index(pickled)
    for at in range(start, start + len(pickled)):
        yield data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


def as_file(data, folder):
    (folder / "model.pt").write_bytes(data)
    store = open_store(folder)
    return torchzip.read_archive(store, "model.pt", store.files()["model.pt"]).value.shape


def as_chunk(data, folder):
    return locate_item(Blob("model.pt", 0, len(data), "fp32", (3, 3), item=True), data, "model.pt").shape


def test_a_chunk_is_not_taken_for_a_sound_one_of_its_shape(tmp_path):
    data = saved(torch.ones(3, 3))
    locator = ItemLocator(open_store(tmp_path))
    first = Blob("one", 0, len(data), "fp32", (3, 3), item=True, version="1")
    second = first._replace(path="other", offset=1000, version="2")
    for item in (first, second):
        assert locator.locate(item, memoryview(data)) == locate_item(item, data, item.path)
    for damaged in each_flip(data):
        with pytest.raises(reshard.InputError):
            locator.locate(second, memoryview(damaged))
    transposed = saved(torch.ones(3, 3).T)
    assert len(transposed) == len(data)
    assert locator.locate(second, memoryview(transposed)).strides == (1, 3)


@pytest.mark.parametrize("read", [as_file, as_chunk])
@pytest.mark.parametrize("pack", [bytes, rezipped])
def test_every_flip_in_a_pickle_is_refused(read, pack, tmp_path):
    data = pack(saved(torch.ones(3, 3)))
    assert read(data, tmp_path) == (3, 3)
    for damaged in each_flip(data):
        with pytest.raises(reshard.InputError, match=r"model\.pt holds a damaged pickle.*CRC"):
            read(damaged, tmp_path)


@pytest.mark.parametrize("read", [as_file, as_chunk])
def test_a_crc_that_torch_skipped_is_not_checked(read, tmp_path):
    data = saved(torch.ones(3, 3), crc=False)
    assert zipfile.ZipFile(io.BytesIO(data)).getinfo("archive/data.pkl").CRC == 0
    assert read(data, tmp_path) == (3, 3)


def test_a_rank_file_whose_tensor_names_another_storage_is_not_converted(tmp_path):
    run = golden.unpack("mixtral_tp2ep2", tmp_path) / "legacy"
    file = max(run.rglob("*.pt"))
    data = bytearray(file.read_bytes())
    data[re.search(rb"X\x01\x00\x00\x002", data).end() - 1] ^= 1
    file.write_bytes(data)
    with pytest.raises(reshard.InputError, match=f"{file.parent.name}.*CRC"):
        reshard.convert(run, tmp_path / "out", "hf", like=run.parent / "hf")
