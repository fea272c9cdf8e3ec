"""Where a family's MTP layer is none of transformers' layers, the check runs the rest and says so."""

import contextlib

import pytest

import reshard
from reshard.api import _forward
from tests.support import peers

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("options", [{}, {"layers": "0-1"}, {"mtp": "drop"}], ids=["kept", "cut", "dropped"])
@pytest.mark.parametrize("name", peers.WITH_MTP)
@pytest.mark.sample("mtp/bridge_mimo_v2_flash-kept")
def test_the_model_passes_and_its_mtp_layers_are_listed(name, options, group, monkeypatch, tmp_path):
    monkeypatch.setattr(_forward, "LocalGroup", lambda device: contextlib.nullcontext(group))
    source = peers.unpack(name, tmp_path) / "hf"
    done = reshard.convert(
        source, tmp_path / "out", "hf", verify="forward", executor="local", loader="transformers", **options
    )
    forward = done.verify["forward"]
    assert forward["ok"]
    assert any("tensors of the MTP layers" in line for line in forward["unexercised"])
