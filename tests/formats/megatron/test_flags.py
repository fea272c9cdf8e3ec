"""Megatron-LM's own parser takes these flags in tests/oracle. These hold the spellings that have a reason."""

import pytest

from reshard.formats.megatron.args.flags import flags
from reshard.formats.megatron.args.layout import layout_args
from reshard.layout import Layout


def test_switches_appear_only_when_they_change_the_default():
    args = {"swiglu": True, "bf16": False, "add_bias_linear": False, "q_lora_rank": None, "hidden_dropout": 0.0}
    assert flags(args) == ["--swiglu", "--disable-bias-linear", "--hidden-dropout", "0.0"]
    assert flags({"add_bias_linear": True}) == []


def test_settings_without_a_flag_are_left_out():
    assert flags({"softmax_scale": 0.3, "beta_fast": 1.0}) == []


@pytest.mark.parametrize(
    ("marks", "text"),
    [([0] * 3 + [1] * 58, "[0]*3+[1]*58"), ([1, 0] * 18, "[1,0]*18"), ([1, 0, 1], "[1]*1+[0]*1+[1]*1")],
)
def test_layer_patterns_are_short(marks, text):
    assert flags({"moe_layer_freq": marks}) == ["--moe-layer-freq", text]


def test_virtual_stages_are_given_once():
    virtual = "--num-virtual-stages-per-pipeline-rank"
    assert virtual in flags(layout_args(Layout(pp=2, vpp=2)))
    assert virtual not in flags(layout_args(Layout(pp=2, pipeline_layout="Et|tt|tt|L")))


def test_sequential_experts_are_asked_for_only_where_names_depend_on_it():
    args = {"num_experts": 4, "moe_grouped_gemm": False, "transformer_impl": "transformer_engine"}
    assert "--no-moe-grouped-gemm" in flags(args | {"ckpt_format": "torch"})
    assert "--no-moe-grouped-gemm" not in flags(args | {"ckpt_format": "torch_dist"})
