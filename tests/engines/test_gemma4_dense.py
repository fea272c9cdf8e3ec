"""The matrix's row for gemma4 has experts. These are the same cells for the models without them."""

import re

import pytest

from tests.engines import cells, judge
from tests.engines.forms import Row

# The letters of vLLM, SGLang and transformers, as in expected.txt.
CELLS = {
    ("gemma4_31b", "like"): "MLM",
    ("gemma4_31b", "fp8"): "MLM",
    ("gemma4_e2b", "like"): "MLM",
    ("gemma4_e2b", "fp8"): "MLM",
    ("gemma4_e2b", "int4"): "MLM",
    ("gemma4_e2b", "nvfp4"): "MLm",
}
SPARE = re.compile(r"language_model\.layers\.[23]\.self_attn\.[kv]_")  # in the layers that take an earlier one's


@pytest.fixture(autouse=True)
def rightly_unread(row, monkeypatch):
    """An engine that serves text skips the audio tower as it does the other, and none reads the spare tensors."""
    monkeypatch.setattr(judge, "_TOWER", re.compile(rf"{judge._TOWER.pattern}|\.(audio_tower|embed_audio)\."))
    verdict = judge._verdict

    def without_spares(answer, unread, *more):
        return verdict(answer, tuple(key for key in unread if not SPARE.search(key)), *more)

    if row == "gemma4_e2b":
        monkeypatch.setattr(judge, "_verdict", without_spares)


@pytest.mark.parametrize(("row", "form"), CELLS)
@pytest.mark.sample("gemma4_e2b-like")
def test_each_cell(row, form, vllm, sglang, tmp_path):
    cell = cells.Cell(Row(row, tmp_path / "row"), form, tmp_path)
    found = [cell.find(loader, with_parts=True) for loader in (vllm, sglang)]
    found.append(cell.find(judge.Transformers(), with_parts=False))
    assert "".join(one.letter for one in found) == CELLS[row, form], [one.detail for one in found]
