"""Whether the arguments are right is judged by Megatron-LM, in tests/oracle. These hold the rest."""

from dataclasses import replace

import pytest

from reshard.checkpoint.checkpoint import Description
from reshard.checkpoint.side_files import SideFiles
from reshard.families.llama import LLAMA
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.gaps import of_target
from reshard.formats.megatron.args.layout import layout_args, read_layout
from reshard.formats.megatron.args.read import read_arch
from reshard.formats.megatron.args.write import megatron_args
from reshard.layout import Layout
from reshard.loaders import Build
from tests.formats.megatron.archs import DENSE, EXPRESSIBLE, LATENT, LLAMA3, MOE, SIGMOID, YARN

GAPS = [
    ("norms inside its blocks", replace(MOE, residual_scale=0.22, qk_norm=True)),
    ("hidden_act", replace(DENSE, activation="gelu")),
    ("bias", replace(DENSE, qkv_bias=True, out_bias=True)),
    ("rope_theta", replace(DENSE, rope_theta=10000.5)),
    ("high_freq_factor", replace(DENSE, rope_scaling=LLAMA3 | {"high_freq_factor": 1.0})),
    ("'dynamic'", replace(DENSE, rope_scaling={"rope_type": "dynamic", "factor": 2.0})),
    ("'longrope'", replace(DENSE, rope_scaling={"rope_type": "longrope", "short_factor": [1.0]})),
    ("whole numbers", replace(DENSE, rope_scaling={"rope_type": "linear", "factor": 2.5})),
    ("partial_rotary_factor", replace(DENSE, rope_scaling=YARN, rope_fraction=0.5)),
    ("'linear'", replace(LATENT, rope_scaling={"rope_type": "linear", "factor": 2.0})),
    ("beta_fast", replace(LATENT, rope_scaling=YARN | {"beta_fast": 1.0})),
    ("truncate", replace(LATENT, rope_scaling=YARN | {"truncate": False})),
    ("latent norms", replace(LATENT, norm_eps=1e-4)),
    ("q_lora_rank", replace(LATENT, q_rank=0)),
    ("norm_topk_prob", replace(SIGMOID, normalise_top_k=False)),
    ("one expert", replace(MOE, top_k=1)),
    ("best 2, but Megatron by its best 3", replace(SIGMOID, top_k=6)),
    ("best 1, but Megatron by its best 2", replace(MOE, groups=3, top_groups=2, normalise_top_k=False)),
]


def untranslated(arch, loader="megatron"):
    model = Description(LLAMA, arch, {}, SideFiles())
    return [gap.sentence for gap in of_target(model, Build(loader), {}, same_job=False)]


@pytest.mark.parametrize("arch", EXPRESSIBLE)
def test_what_megatron_can_express_comes_back(arch):
    assert untranslated(arch) == []
    assert read_arch(megatron_args(arch)) == arch


@pytest.mark.parametrize(("words", "arch"), GAPS, ids=[words for words, _ in GAPS])
def test_what_it_cannot_is_named_and_is_no_conflict_with_our_own_output(words, arch):
    [sentence] = untranslated(arch)
    assert words in sentence
    assert conflicts(arch, megatron_args(arch)) == []


def test_a_loader_that_builds_from_the_config_needs_no_flag():
    kimi = replace(LATENT, rope_scaling=YARN | {"beta_fast": 1.0})
    assert [loader for loader in ("megatron", "slime", "bridge", "swift") if untranslated(kimi, loader)] == [
        "megatron",
        "slime",
    ]


def test_the_multipliers_that_earlier_releases_saved_are_read():
    arch = replace(MOE, embedding_scale=12.0, residual_scale=0.22, logit_divisor=6.0, attention_scale=0.015625)
    saved = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_scaling": 6.0}
    assert read_arch(megatron_args(arch) | saved) == arch


def test_moe_layer_freq_is_a_list_only_with_dense_layers():
    assert megatron_args(MOE)["moe_layer_freq"] == 1
    assert megatron_args(SIGMOID)["moe_layer_freq"] == [0, 1, 1, 1]


@pytest.mark.parametrize(
    "layout",
    [
        Layout(),
        Layout(tp=4, pp=2, vpp=2, ep=8, etp=1),
        Layout(pp=4, first_stage_layers=1, last_stage_layers=2),
        Layout(pp=2, count_embedding=True, count_loss=True),
        Layout(pp=2, pipeline_layout="Et|tt|tt|L"),
    ],
)
def test_a_layout_comes_back(layout):
    assert read_layout(layout_args(layout)) == layout
