"""A target runs with what its printed flags say, and the check makes up for none that is missing."""

import dataclasses
import json

import pytest
import torch

from reshard.forward.driver.data import parse
from reshard.forward.driver.evaluate import Settings, evaluate
from reshard.forward.driver.printed import read_flags
from reshard.layout import Layout
from tests.forward.helpers import YARN, convert, located, open_side, without_flag
from tests.support import tiny


def test_flags_are_read_as_megatron_lm_reads_them():
    words = "--num-layers 3 --swiglu --disable-bias-linear --no-a-b --window-size 5,0 --moe-layer-freq [0]*1+[1]*2"
    words += " --rope-type yarn --hybrid-layer-pattern=-M* --norm-epsilon 1e-06 --beta-fast 1"
    assert read_flags(words.split()) == {
        "num_layers": 3,
        "swiglu": True,
        "add_bias_linear": False,
        "a_b": False,
        "window_size": (5, 0),
        "moe_layer_freq": [0, 1, 1],
        "rope_type": "yarn",
        "hybrid_layer_pattern": "-M*",
        "norm_epsilon": 1e-6,
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "flag", "module"),
    [
        ("llama", "--rotary-base", "attention"),
        ("llama", "--disable-bias-linear", "load"),
        ("mistral", "--window-size", "attention"),
        ("qwen2_moe", "--moe-router-pre-softmax", "routing"),
        ("deepseek_v3", "--moe-router-topk-scaling-factor", "routing"),
    ],
)
def test_a_flag_that_is_saved_and_not_printed_fails(family, flag, module, run, tmp_path):
    source = tiny.save(tmp_path / "hf", family)
    target = without_flag(open_side(convert(source, tmp_path / "out")), flag)
    assert located(run(source, target))[1] == module


@pytest.mark.slow
def test_eval_does_not_apply_what_no_flag_says(group, tmp_path):
    rope = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
    source = tiny.save(tmp_path / "hf", "deepseek_v3", rope_parameters=rope | {"beta_fast": 1})
    side = open_side(convert(source, tmp_path / "out", accept=["beta_fast"]))
    ids = torch.arange(5, 65)[None]
    documents = parse(json.dumps({"input_ids": ids[0].tolist()}).encode(), "d.jsonl")
    want = tiny.build("deepseek_v3", rope_parameters=rope)(ids, labels=ids).loss.item()
    result = evaluate(group, side, documents, Settings(Layout()), print)
    assert result.loss == pytest.approx(want, abs=1e-5)
    assert "beta_fast, which no flag" in result.summary[-1]
    in_code = evaluate(group, dataclasses.replace(side, flags=None), documents, Settings(Layout()), print)
    assert in_code.loss != pytest.approx(want, abs=1e-5)
