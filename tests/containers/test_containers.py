"""The container formats against the real libraries, and against damage."""

import argparse
import contextlib
import io
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import reshard
from reshard.containers import elements, pickler, torchzip, unpickle
from reshard.errors import InputError
from reshard.storage import open_store
from tests.support import golden


def ours(path):
    store = open_store(path.parent)
    archive = torchzip.read_archive(store, path.name, store.files()[path.name])
    return store, {key: archive.blob(tensor) for key, tensor in archive.value.items()}


@pytest.mark.parametrize("rezipped", [False, True])
def test_views_are_read_as_torch_reads_them(tmp_path, monkeypatch, rezipped):
    monkeypatch.setattr(elements, "SLAB", 64)
    base = torch.arange(2 * 6 * 10, dtype=torch.int32).view(2, 6, 10)
    views = {"whole": base, "slice": base[1, 2:5], "columns": base[:, :, 3:7], "turned": base.permute(2, 0, 1)}
    views |= {"repeated": base[0, :1].expand(4, 10), "parameter": torch.nn.Parameter(base[0].T, requires_grad=False)}
    torch.save(views, tmp_path / "a.pt")
    if rezipped:  # no alignment, so payloads must be found from their own headers
        source = zipfile.ZipFile(io.BytesIO((tmp_path / "a.pt").read_bytes()))
        with zipfile.ZipFile(tmp_path / "a.pt", "w") as target:
            for name in source.namelist():
                target.writestr(name, source.read(name))
    store, blobs = ours(tmp_path / "a.pt")
    for key, view in views.items():
        assert np.array_equal(elements.read_elements(store, blobs[key]), view.reshape(-1))
        assert np.array_equal(elements.read_elements(store, blobs[key], 7, 23), view.reshape(-1)[7:23])


def test_a_compressed_zip_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.pt", "w", zipfile.ZIP_DEFLATED) as target:
        target.writestr("a/data.pkl", pickle.dumps({}))
    with pytest.raises(InputError, match="compressed"):
        ours(tmp_path / "a.pt")


@pytest.mark.parametrize("change", [-64, 64])
def test_a_zip_that_has_lost_or_gained_bytes_is_refused(tmp_path, change):
    torch.save({"a": torch.zeros(4000)}, tmp_path / "a.pt")
    data = (tmp_path / "a.pt").read_bytes()
    (tmp_path / "a.pt").write_bytes(data[: 8000 + change] + data[8000:])
    with pytest.raises(InputError, match="its directory is not where it should be"):
        ours(tmp_path / "a.pt")


def test_records_past_4_gib_are_found_where_torch_finds_them(tmp_path):
    tensors = {"far": pickler.tensor("0", "uint8", (5 << 30,)), "near": pickler.tensor("1", "uint8", (3,))}
    frame = torchzip.frame(tensors, [5 << 30, 3])
    with open(tmp_path / "a.pt", "wb") as file:
        file.write(frame.before[0])
        file.seek(5 << 30, io.SEEK_CUR)  # a hole
        file.write(frame.before[1] + b"abc" + frame.tail)
    store, blobs = ours(tmp_path / "a.pt")
    theirs = torch.load(tmp_path / "a.pt", mmap=True)
    assert elements.read_elements(store, blobs["near"]).tolist() == theirs["near"].tolist() == list(b"abc")


def test_our_pickles_load_in_python():
    value = {"a": [1, -(2**40), 2**70, 0.5, None, True, "é\ud800"], "b": ((), ("a",)), 3: {}}
    assert pickle.loads(pickler.dumps(value)) == value


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_values_are_read_as_python_reads_them(protocol):
    shared = [1, 2]
    value = {"a": [0, 300, -5, 2**40, 0.5, None, True, "é" * 200], (1, ("b",)): (shared, shared, (1, 2, 3, 4))}
    value |= {"many": {str(n): [n] for n in range(1500)}}
    assert unpickle.loads(pickle.dumps(value, protocol), "a") == value
    found = unpickle.loads(pickle.dumps(argparse.Namespace(a={1}, b=frozenset([2]), c=Path("x"), d=1), protocol), "a")
    assert unpickle.fields(found)["d"] == 1


@pytest.mark.parametrize(
    "opcodes",
    [
        b"\x8e" + b"\xff" * 7 + b"\x00",  # a length of petabytes
        b"}N" + b"\x85" * 500_000 + b"Ns.",  # a key so deep that hashing it overflows the stack
        b"N\x85q\x00" + b"h\x00\x86q\x00" * 200 + b".",  # a value that doubles 200 times
    ],
    ids=["long", "deep", "doubling"],
)
def test_a_small_pickle_cannot_cost_much(opcodes):
    with pytest.raises(InputError, match="damaged pickle"):
        unpickle.loads(b"\x80\x04" + opcodes, "a")


def test_a_size_is_of_whole_numbers():
    with pytest.raises(InputError, match="damaged pickle"):
        unpickle.loads(b"\x80\x02ctorch\nSize\nJ\xff\xff\xff\xff\x85\x85R.", "a")


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_each_width_of_number_tuple_and_memo_slot_is_read(protocol):
    shared = [1, 2]
    tuples = [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4)]
    value = {"numbers": [0, 255, 256, 65535, 65536, -1, 1 << 70, 0.5], (1, "a"): {"one": None}, "tuples": tuples}
    value |= {"text": [str(n) * n for n in range(300)], "twice": [shared, shared], "one": [True], "no": False}
    assert unpickle.loads(pickle.dumps(value, protocol), "a") == value


def test_a_distant_memo_slot_costs_nothing():
    assert unpickle.loads(b"\x80\x02K\x07r\xff\xff\xff\x7f.", "a") == 7


@pytest.mark.parametrize(
    "opcodes",
    [
        b"(K\x07q\x00K\x08q\x01h\x00h\x01t.",
        b"(K\x07q\x01K\x08q\x02h\x01h\x02t.",
        b"(K\x07q\x00K\x08q\x01K\x09q\x00h\x00h\x01t.",
        b"(K\x07\x94K\x08r\x00\x01\x00\x00K\x09\x94h\x00j\x00\x01\x00\x00h\x02t.",
    ],
    ids=["in order", "from 1", "twice", "around a gap"],
)
def test_memo_slots_are_filled_as_python_fills_them(opcodes):
    assert unpickle.loads(b"\x80\x04" + opcodes, "a") == pickle.loads(b"\x80\x04" + opcodes)


@pytest.mark.parametrize("opcodes", [b"N\x94h\x01.", b"Nq\x05h\x01.", b"N\xff."], ids=["past", "gap", "no opcode"])
def test_an_empty_memo_slot_or_an_unknown_opcode_is_damage(opcodes):
    with pytest.raises(InputError, match="damaged pickle"):
        unpickle.loads(b"\x80\x04" + opcodes, "a")


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickle_that_is_cut_anywhere_is_damaged(protocol):
    data = pickle.dumps([argparse.Namespace(text="a.b."), 46, 0x2E2E, 1 << 20, 1 << 40, 0.5], protocol)
    for length in range(len(data)):
        with pytest.raises(InputError, match="damaged pickle"):
            unpickle.loads(data[:length], "a")


def test_a_memo_slot_costs_little_more_than_a_pointer():
    slots = 100_000
    data = b"\x80\x04N" + b"\x94" * slots + b"."
    tracemalloc.start()
    try:
        unpickle.loads(data, "a")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 20 * slots


FILES = [
    "hf/model.safetensors",
    "hf/config.json",
    "torch_dist/iter_0000010/.metadata",
    "torch_dist/iter_0000010/common.pt",
    "torch_dist/iter_0000010/__0_0.distcp",
    "legacy/iter_0000010/mp_rank_00_000/model_optim_rng.pt",
]


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return golden.unpack("mixtral_tp2ep2", tmp_path_factory.mktemp("fuzz"))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
@settings(max_examples=60, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(edits=st.lists(st.tuples(st.integers(-4000, 9000), st.integers(0, 255)), min_size=1, max_size=3))
def test_damage_gives_a_result_or_one_of_our_errors(mixtral, name, edits):
    path, source = mixtral / name, mixtral / name.split("/")[0]
    original = path.read_bytes()
    damaged = bytearray(original)
    for at, byte in edits:
        damaged[at % len(damaged)] = byte
    path.write_bytes(damaged)
    try:
        with contextlib.suppress(InputError):
            assert reshard.verify(source, source, workers=1).bytes["tensors"] == 41
    finally:
        path.write_bytes(original)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_a_view_that_torch_negates_as_it_loads_is_refused(tmp_path, dtype):
    torch.save({"a": torch._neg_view(torch.ones(4, dtype=dtype))}, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt")["a"].is_neg()
    with pytest.raises(InputError, match="negated view"):
        ours(tmp_path / "a.pt")
