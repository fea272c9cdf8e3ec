"""How much `diff` reads."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import reshard
from reshard.storage.local import LocalStore
from tests.support import plain_model


@pytest.mark.parametrize("written", [{"to": "hf"}, {"to": "megatron", "tp": 2}, {"to": "hf", "dtype": "fp16"}])
def test_plain_tensors_that_differ_are_read_once(written, tmp_path, monkeypatch):
    plain = plain_model.save(tmp_path / "plain", ffn=256, layers=1)
    for name in ("a", "doubled"):
        reshard.convert(plain, tmp_path / name, "hf", dtype="fp32")
    tensors = load_file(tmp_path / "a" / "model.safetensors")
    (tmp_path / "doubled" / "reshard.json").unlink()
    save_file({key: 2 * values for key, values in tensors.items()}, tmp_path / "doubled" / "model.safetensors")
    stored = reshard.convert(tmp_path / "doubled", tmp_path / "b", **written).write_bytes
    stored += sum(values.nbytes for values in tensors.values())
    sizes = []
    read_into = LocalStore.read_into

    def counted(store, path, offset, buffer, version=None):
        sizes.append(len(buffer))
        read_into(store, path, offset, buffer, version)

    monkeypatch.setattr(LocalStore, "read_into", counted)
    different = reshard.diff(tmp_path / "a", tmp_path / "b").different
    assert [row["kind"] for row in different] == ["values"] * len(tensors)
    assert np.allclose([row["relative_error"] for row in different], 1, atol=1e-3)
    assert sum(sizes) < 1.3 * stored
