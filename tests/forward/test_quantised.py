"""The check reads every quantised form with decoders of its own, on either side."""

import pytest
import torch

from reshard.forward.rank.hf.weights import TensorPart, Weights
from reshard.forward.rank.loads import SLAB_ROWS
from tests.encodings import forms
from tests.forward.helpers import convert, edit, located, open_side
from tests.support import tiny, weights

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


@pytest.mark.parametrize("name", sorted(set(forms.NAMES) - {"mxfp4_gpt_oss"}))  # which only stacked experts have
def test_some_rows_are_decoded_from_their_own_bytes(name, tmp_path):
    stored = Weights(open_side(forms.unpack(name, tmp_path) / "quantised"))
    key = max(stored._quantised, key=lambda key: stored.shapes[key][0])
    whole = torch.empty(stored.shapes[key])
    stored.read(key, whole)
    count = len(whole)
    for rows in (range(3), range(5, count - 2), range(count - 1, count)):
        slab = torch.empty(len(rows), whole.shape[1])
        stored.read(key, slab, TensorPart(rows=rows))
        assert torch.equal(slab, whole[rows.start : rows.stop])

    def fetched(part):
        return sum(extent.stop - extent.start for extent in stored.extents(key, part))

    assert fetched(TensorPart(rows=range(3))) < fetched(TensorPart()) / 4


def test_a_quantised_head_goes_in_slabs(run, tmp_path):
    """Its blocks are 24 rows high, so one lies across the end of the first slab."""
    rows = SLAB_ROWS + 100
    source = tiny.save(tmp_path / "hf", "llama", vocab_size=rows)

    def quantise(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.float8_e4m3fn)
        tensors["lm_head.weight_scale_inv"] = torch.linspace(1, 2, -(-rows // 24))[:, None]

    settings = {"quant_method": "fp8", "weight_block_size": [24, 128]}
    weights.edit_config(edit(source, quantise), quantization_config=settings)
    exact = convert(source, tmp_path / "exact", "hf", dtype="fp32")
    assert located(run(source, exact)) is None
    result = run(source, edit(exact, lambda tensors: tensors["lm_head.weight"][SLAB_ROWS + 1].mul_(1.01)))
    assert located(result) == (None, "output", None)
    assert f"token {SLAB_ROWS + 1}." in result["first_mismatch"]["message"]


def test_a_target_whose_config_misstates_its_quantisation_fails(run, tmp_path):
    folder = forms.unpack("ct_fp8_channel", tmp_path)
    source = folder / "quantised"
    plain = convert(source, tmp_path / "plain", "hf", dtype="fp32")
    result = run(source, weights.edit_config(plain, **forms.declared(source)))
    assert "no weight is stored so" in result["first_mismatch"]["message"]
    result = run(folder / "bf16", weights.edit_config(source, quantization_config=None))
    assert "has no quantization_config" in result["first_mismatch"]["message"]


def test_a_tolerance_that_would_let_anything_pass_is_listed(run, tmp_path):
    folder = forms.unpack("ct_mxfp4", tmp_path)
    result = run(folder / "bf16", folder / "quantised", "bf16")
    loose = {row["module"] for row in result["modules"] if row["tolerance"] >= 1}
    (note,) = [note for note in result["unexercised"] if "100% or more" in note]
    assert loose and all(module in note for module in loose)
