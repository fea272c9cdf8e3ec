"""The read-back follows the writes, and counts only what still holds at the end."""

import pytest

import reshard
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
    [("hf", ".safetensors", b"layers.1.mlp.up_", b"layers.2.mlp.up_"), ("megatron", "common.pt", b"PK", b"XX")],
)
def test_a_header_that_was_stored_wrongly_is_not_taken_from_the_plan(
    to, name, right, wrong, source, tmp_path, monkeypatch
):
    for method in ("put", "write_part"):
        real = getattr(LocalStore, method)

        def store(self, path, *rest, real=real):
            return real(self, path, *rest[:-1], bytes(rest[-1]).replace(right, wrong) if name in path else rest[-1])

        monkeypatch.setattr(LocalStore, method, store)
    with pytest.raises(reshard.MismatchError, match="cannot be read back"):
        reshard.convert(source, tmp_path / "out", to, **OPTIONS, **TARGETS[to])
