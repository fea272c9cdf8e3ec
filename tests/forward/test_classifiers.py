"""Sequence classifiers and reward models."""

import pytest
import torch
import transformers
from safetensors.torch import load_file

import reshard
from reshard.errors import InputError
from reshard.forward.rank.prompts import make_prompt
from tests.forward.helpers import convert, edit_rank, located, open_side
from tests.support import golden, tiny

pytestmark = pytest.mark.slow


def save_classifier(path, family, labels):
    language = tiny.build(family)
    language.config.num_labels = labels
    model = transformers.AutoModelForSequenceClassification.from_config(language.config)
    model.model = language.model
    torch.nn.init.normal_(model.score.weight, 0, 0.2)
    model.bfloat16().save_pretrained(path)
    return path


def test_ms_swifts_classifier_passes(run, tmp_path):
    folder = golden.unpack("peer_swift_qwen3_seq_cls_tp2", tmp_path)
    result = run(folder / "hf", open_side(folder / "torch_dist", like=folder / "hf"))
    assert located(result) is None
    assert result["world_size"] == 2
    assert len(result["whole_model"]["last_token"]["target"]) == 4


@pytest.mark.parametrize(
    ("family", "labels", "to", "dtype"),
    [("qwen3", 3, "megatron", "fp32"), ("qwen2", 1, "megatron-legacy", "fp32"), ("llama", 1, "megatron", "bf16")],
)
def test_the_last_tokens_scores_are_transformers(run, tmp_path, family, labels, to, dtype):
    source = save_classifier(tmp_path / "source", family, labels)
    result = run(source, convert(source, tmp_path / "out", to, tp=2, accept=["num_labels"]), dtype)
    assert located(result) is None
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        want = model(torch.tensor([make_prompt([open_side(source)], None).ids])).logits[0].tolist()
    assert result["whole_model"]["last_token"]["target"] == pytest.approx(want, abs=1e-4 if dtype == "fp32" else 0.1)


def test_labels_in_another_order_on_one_rank_fail(run, tmp_path):
    source = save_classifier(tmp_path / "source", "qwen3", 3)
    target = open_side(convert(source, tmp_path / "out", "megatron-legacy", tp=2, accept=["num_labels"]))
    swapped = load_file(source / "model.safetensors")["score.weight"][[0, 2, 1]]
    edit_rank(tmp_path / "out", "01", lambda model: model.update({"output_layer.weight": swapped}))
    result = run(source, target)
    assert located(result) == (None, "score", None)
    assert "The last token's scores differ" in result["mismatches"][-1]["message"]


def test_eval_refuses_a_classifier(tmp_path):
    (tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    with pytest.raises(InputError, match="is a classifier"):
        reshard.eval(save_classifier(tmp_path / "source", "llama", 2), tmp_path / "data.jsonl", executor="local")
