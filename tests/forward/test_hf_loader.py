"""transformers' own loader judges a Hugging Face checkpoint's keys, and where the check puts each tensor."""

import dataclasses

import pytest
import torch
import transformers

from reshard.forward.rank.hf import loader
from reshard.storage import open_store
from tests.forward.helpers import edit, located, open_side
from tests.support import tiny, weights

EXPERT = "model.layers.1.block_sparse_moe.experts.{}.{}.weight"
FUSED = "model.layers.1.mlp.experts.gate_up_proj"
NORM = "model.norm.weight"


@pytest.fixture
def index(tmp_path):
    """The shapes of a saved Mixtral, which has a tensor for each expert."""
    shapes = {}
    edit(tiny.save(tmp_path, "mixtral"), lambda tensors: shapes.update({n: tuple(t.shape) for n, t in tensors.items()}))
    return shapes


def judge(shapes, places):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(tiny.build("mixtral").config)
    return [(problem.layer, problem.message) for problem in loader.judge(model, shapes, places)]


def parts(experts=range(4), order=("w1", "w3")):
    return [[EXPERT.format(expert, part) for part in order] for expert in experts]


def test_a_right_index_passes(index):
    assert judge(index, {FUSED: parts(), NORM: [NORM]}) == []


@pytest.mark.parametrize(
    ("changes", "layer", "words"),
    [
        ({NORM: None}, None, "finds no stored tensor for 'model.norm.weight'"),
        ({NORM: (25,)}, None, "another shape than it needs for 'model.norm.weight'"),
        ({"model.layers.0.extra": (1,)}, 0, "has no place for 'model.layers.0.extra'"),
        ({EXPERT.format(2, "w1"): (41, 24)}, 1, f"cannot convert the stored tensors into '{FUSED}'"),
        ({EXPERT.format(3, "w1"): None, EXPERT.format(3, "w3"): None}, 1, f"another shape than it needs for '{FUSED}'"),
    ],
)
def test_what_from_pretrained_would_report_is_a_problem(changes, layer, words, index):
    (problem,) = judge({name: shape for name, shape in (index | changes).items() if shape}, {})
    assert (problem[0], words in problem[1]) == (layer, True)


@pytest.mark.parametrize(
    "places",
    [
        {FUSED: parts(order=("w3", "w1"))},
        {FUSED: parts(experts=(0, 2, 1, 3))},
        {FUSED: [name for of_expert in parts() for name in of_expert]},
        {"model.layers.1.input_layernorm.weight": ["model.layers.1.post_attention_layernorm.weight"]},
    ],
)
def test_a_tensor_that_the_check_would_put_elsewhere_is_a_problem(places, index):
    ((layer, message),) = judge(index, places)
    assert (layer, message.startswith(f"transformers does not fill {next(iter(places))!r}")) == (1, True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "spellings"),
    [
        ("llama", {".mlp.": ".block_sparse_moe."}),
        ("qwen3_moe", {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}),
    ],
)
def test_a_spelling_that_only_the_check_knows_fails_on_either_side(family, spellings, run, tmp_path):
    def respell(tensors):
        for ours, theirs in spellings.items():
            for name in [name for name in tensors if ours in name and "layers.1." in name]:
                tensors[name.replace(ours, theirs)] = tensors.pop(name)

    source = tiny.save(tmp_path / "hf", family)
    respelled = edit(tiny.save(tmp_path / "wrong", family), respell)
    wrong = dataclasses.replace(open_side(source), store=open_store(respelled))
    for role, pair in (("target", (source, wrong)), ("reference", (wrong, source))):
        result = run(*pair)
        assert located(result) == (1, "load", None)
        assert result["first_mismatch"]["message"].startswith(f"The {role} does not load. transformers finds no")


@pytest.mark.slow
def test_a_config_that_names_an_absent_file_of_weights_fails(run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    wrong = weights.edit_config(tiny.save(tmp_path / "wrong", "llama"), transformers_weights="old.safetensors")
    assert "open 'old.safetensors', which is missing" in run(source, wrong)["first_mismatch"]["message"]
