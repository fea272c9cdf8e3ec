"""The check reads every quantised form with decoders of its own, on either side."""

import pytest
import torch

from tests.encodings import forms
from tests.forward.helpers import convert, edit, located
from tests.support import weights

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", forms.NAMES)
def test_each_form_on_either_side(name, run, tmp_path):
    folder = forms.unpack(name, tmp_path)
    exact = convert(folder / "quantised", tmp_path / "exact", "hf", dtype="fp32")
    result = run(folder / "quantised", exact)
    assert located(result) is None and max(row["error"] for row in result["modules"]) < 2e-5
    assert located(run(folder / "bf16", folder / "quantised")) is None

    last = weights.config(folder / "bf16")["num_hidden_layers"] - 1

    def negate(tensors):
        for key in [key for key in tensors if f"layers.{last}." in key and ("down_proj" in key or ".w2." in key)]:
            tensors[key] = -tensors[key] if tensors[key].dtype == torch.bfloat16 else tensors[key]

    assert located(run(edit(folder / "bf16", negate), folder / "quantised"))[0] == last


def test_one_fp8_form_may_become_another(run, tmp_path):
    source = forms.unpack("ct_fp8_channel", tmp_path) / "quantised"
    assert located(run(source, convert(source, tmp_path / "out", "hf", dtype="mxfp8", loader="vllm"))) is None
