"""The read-back follows the writes, and counts only what still holds at the end."""

import zipfile

import pytest

import reshard
from reshard.containers import torchzip
from reshard.run.checks import readback
from reshard.run.checks.by_file import Scans
from reshard.storage.local import LocalStore
from tests.support import plain_model

OPTIONS = {"memory_per_worker": "16MiB", "executor": "local", "workers": 1}
TARGETS = {"megatron": {"tp": 2}, "megatron-legacy": {"pp": 2}, "hf": {"max_shard_size": "2MB"}, "nanotron": {}}


@pytest.fixture
def source(tmp_path):
    return plain_model.save(tmp_path / "source", hidden=128, ffn=4096, layers=8)


@pytest.mark.parametrize("to", TARGETS)
def test_files_are_read_back_once_and_before_the_last_is_written(to, source, tmp_path, monkeypatch):
    events = []
    monkeypatch.delattr(Scans, "run")
    for name in ("put", "write_part", "version"):
        real = getattr(LocalStore, name)
        monkeypatch.setattr(LocalStore, name, lambda *a, name=name, real=real: events.append((name, a[1])) or real(*a))
    result = reshard.convert(source, tmp_path / "out", to, **OPTIONS, **TARGETS[to])
    weights = {path for name, path in events if name == "version"}
    names = [name for name, path in events if path in weights]
    assert set(names[names.index("version") :]) != {"version"}
    assert result.verify["bytes"]["read_bytes"] == pytest.approx(result.read_bytes, rel=0.02)


def spoil(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("to", ["megatron", "hf"])
def test_a_file_that_changes_after_it_was_read_is_read_again(to, source, tmp_path, monkeypatch):
    real = readback.read_back

    def late(*arguments):
        spoil(max((tmp_path / "out").rglob("*"), key=lambda path: path.stat().st_size))
        return real(*arguments)

    monkeypatch.setattr(readback, "read_back", late)
    with pytest.raises(reshard.MismatchError, match="differs from the source"):
        reshard.convert(source, tmp_path / "out", to, **OPTIONS, **TARGETS[to])


@pytest.mark.parametrize(
    ("to", "name", "right", "wrong"),
    [
        ("hf", ".safetensors", b"layers.1.mlp.up_", b"layers.2.mlp.up_"),
        ("megatron", "common.pt", b"PK", b"XX"),
        ("megatron-legacy", "mp_rank_00_001", b"decoder.layers.1.mlp", b"decoder.layers.2.mlp"),
        ("megatron-legacy", "mp_rank_00_001", b"little", b"middle"),
        ("megatron-legacy", "mp_rank_00_001", b"archive/data/11PK\x01\x02", b"archive/data/12PK\x01\x02"),
        ("megatron-legacy", "mp_rank_00_001", b"PK\x06\x06", b"PK\x06\x00"),
        ("nanotron", ".safetensors", b'"BF16"', b'"BF17"'),
    ],
)
def test_a_header_that_was_stored_wrongly_is_not_taken_from_the_plan(
    to, name, right, wrong, source, tmp_path, monkeypatch
):
    store_changed(monkeypatch, name, lambda data: data.replace(right, wrong))
    with pytest.raises(reshard.MismatchError, match="cannot be read back"):
        reshard.convert(source, tmp_path / "out", to, **OPTIONS, **TARGETS[to])


def store_changed(monkeypatch, name, change):
    """Have the disk keep other bytes than it is given, for the files with this in their path."""
    for method in ("put", "write_part"):
        real = getattr(LocalStore, method)

        def store(self, path, *rest, real=real):
            return real(self, path, *rest[:-1], change(bytes(rest[-1])) if name in path else rest[-1])

        monkeypatch.setattr(LocalStore, method, store)


@pytest.fixture
def openings(monkeypatch):
    """A list that grows whenever the target, or the plan in its place, is opened."""
    opened = []
    real = readback.open_written
    monkeypatch.setattr(readback, "open_written", lambda *arguments: opened.append(None) or real(*arguments))
    return opened


@pytest.mark.parametrize("to", TARGETS)
def test_a_target_whose_headers_are_as_planned_is_not_opened_again(to, source, tmp_path, openings):
    reshard.convert(source, tmp_path / "out", to, **OPTIONS, **TARGETS[to])
    assert len(openings) == 1


def test_a_directory_that_swaps_two_arrays_is_believed_over_the_plan(source, tmp_path, monkeypatch):
    """Every array is written where the plan has it, and a loader would take two norms for each other."""
    layout = TARGETS["megatron-legacy"]
    reshard.convert(source, tmp_path / "right", "megatron-legacy", **OPTIONS, **layout)
    with zipfile.ZipFile(next((tmp_path / "right").rglob("mp_rank_00_001/*.pt"))) as archive:
        norms = [entry.filename for entry in archive.infolist() if entry.file_size == 2 * 128]
    one, other = (f"{name}PK\x01\x02".encode() for name in norms[-3:-1])
    store_changed(
        monkeypatch, "mp_rank_00_001", lambda data: other.join(x.replace(other, one) for x in data.split(one))
    )
    with pytest.raises(reshard.MismatchError, match=r"norm.* differs from the source"):
        reshard.convert(source, tmp_path / "out", "megatron-legacy", **OPTIONS, **layout)


def test_a_target_is_opened_again_if_its_reader_looks_into_arrays(source, tmp_path, monkeypatch, openings):
    monkeypatch.setattr(torchzip, "LEAST_TAIL", torchzip.TAIL_READ)
    reshard.convert(source, tmp_path / "out", "megatron-legacy", **OPTIONS)
    assert len(openings) == 2


def test_one_request_reads_a_small_rank_file_back_with_its_directory(tmp_path, proxy, bucket):
    source = plain_model.save(tmp_path / "source", hidden=64, ffn=128, layers=4)
    reshard.convert(source, f"{bucket.url}/out", "megatron-legacy", tp=2, pp=2, dst_options=proxy.options)
    gets = [request for request in proxy.requests if request.method == "GET" and "mp_rank" in request.key]
    asks_for_version = [request.key for request in gets if request.headers["Range"] == "bytes=0-0"]
    assert len(set(asks_for_version)) == 4
    assert sorted(request.key for request in gets) == sorted(asks_for_version * 2)
