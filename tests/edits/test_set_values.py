"""transformers judges what --set allows, and where it puts it."""

import json

import pytest
import torch
import transformers
from transformers.activations import ACT2FN
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import reshard
from reshard import InputError
from reshard.config import ModelConfig, flattened
from reshard.edits import allowed, generation
from reshard.edits.settings import with_settings
from reshard.families import rope
from reshard.sources.open import SourceSpec
from tests.edits import helpers
from tests.edits.helpers import IDS
from tests.encodings import forms
from tests.support import peers, tiny, tiny_vision, weights

GENERATION = "generation_config.json"
SCALINGS = [
    None,
    {"rope_type": "yarn", "factor": 4},
    {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 16},
    {"type": "linear", "factor": 2},
    {"rope_type": "dynamic", "factor": 2},
    {"rope_type": "proportional"},
    {"rope_type": "llama3", "factor": 2, "low_freq_factor": 1, "high_freq_factor": 4},
]


def runs(config, folder):
    """Whether transformers builds a model from this config, and gets finite logits from it."""
    (folder / "config.json").write_text(json.dumps(config))
    kind = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    try:
        built = transformers.AutoConfig.from_pretrained(folder)
        model = kind.from_config(built, dtype=torch.float32, attn_implementation="eager").eval()
        with torch.no_grad():
            return bool(model(IDS).logits.isfinite().all())
    except Exception:
        return False


def other_values(value):
    if isinstance(value, bool):
        return [not value, None]
    if isinstance(value, int | float):
        return [3, 0.5, 0, -1, None]
    if isinstance(value, list):
        return [value[::-1], value[:1], value[-1:] * len(value), ["x"]]
    return ["gelu", "x", 3, True, None]


@pytest.mark.slow
@pytest.mark.parametrize("name", helpers.MODELS)
@pytest.mark.sample("llama", "deepseek_v3", "bridge_gemma4")
def test_whatever_is_allowed_loads_and_runs(name, tmp_path):
    source = SourceSpec(helpers.save(name, tmp_path)).open()
    config = source.model.config
    assert runs(config, tmp_path)
    tries = [(key, other) for key, value in flattened(config).items() for other in other_values(value)]
    by_kind = [
        key for key, value in (ModelConfig(config).language.get("rope_parameters") or {}).items() if type(value) is dict
    ]
    keys = [f"rope_parameters.{kind}" for kind in by_kind] or ["rope_scaling"]
    tries += [(key, scaling) for key in keys for scaling in SCALINGS]
    tries += [("partial_rotary_factor", 0.5), ("sliding_window", 4), ("final_logit_softcapping", 5)]
    ran = {}
    for key, value in tries:
        if name != "llama" and key.endswith(("_token_id", "use_cache", "_range", "_dropout")) and value is not None:
            continue  # these have one rule for every family
        try:
            edited = with_settings(source, {key: value}).model.config
        except InputError:
            continue
        if json.dumps(edited) != json.dumps(config):
            ran[f"{key}={value}"] = runs(edited, tmp_path)
    assert len(ran) > 5
    assert [setting for setting, ok in ran.items() if not ok] == []


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("llama", "rope_scaling", {"rope_type": "yarm", "factor": 4.0}),
        ("llama", "rope_scaling", {"rope_type": "linear"}),
        ("llama", "rope_scaling", {"rope_type": "yarn"}),
        ("llama", "rope_scaling", {"rope_type": "llama3", "factor": 8.0}),
        ("llama", "rope_scaling", {"rope_type": "linear", "factor": 0}),
        ("llama", "rope_scaling", {"rope_type": "longrope", "short_factor": [1, 1, 1], "long_factor": [1, 1, 1]}),
        ("llama", "hidden_act", "silo"),
        ("llama", "pad_token_id", 301),
        ("llama", "eos_token_id", "2"),
        ("llama", "rms_norm_eps", -1.0),
        ("llama", "rms_norm_eps", None),
        ("llama", "use_cache", "no"),
        ("llama", "initializer_range", 2.0),
        ("llama", "id2label", {"one": "x"}),
        ("mixtral", "num_experts_per_tok", 5),
        ("deepseek_v3", "n_group", 5),
        ("deepseek_v3", "n_group", 12),
        ("deepseek_v3", "topk_group", 4),
        ("granitemoe", "logits_scaling", 0.0),
    ],
)
def test_what_transformers_fails_on_is_refused(family, key, value, tmp_path):
    source = tiny.save(tmp_path / "hf", family)
    assert not runs(weights.config(source) | {key: value}, tmp_path)
    with pytest.raises(InputError, match=f"--set {key}"):
        reshard.convert(source, tmp_path / "out", "hf", set={key: value})


@pytest.mark.parametrize(
    "pairs",
    [
        ["rope_theta=-5"],
        ["max_position_embeddings=0"],
        ["eos_token_id=[2, 301]"],
        ["temperature=0"],
        ["top_p=2"],
        ["num_return_sequences=2"],
        ["temprature=0.5"],
        ["image_token_id=5"],
        ["router_aux_loss_coef=0.1"],
        ["acme_gain=3"],
        ["rope_scaling.factor=4"],
        ['rope_scaling={"rope_type": "linear", "factor": 2, "beta_fast": 8}'],
        ["rope_theta=1e6", "rope_theta=1e5"],
        ["rope_theta=1e6", "rope_parameters.rope_theta=1e5"],
    ],
)
def test_what_is_meaningless_or_unread_is_refused(pairs, tmp_path):
    source = weights.edit_config(tiny.save(tmp_path, "llama"), acme_gain=2)
    with pytest.raises(InputError, match="--set"):
        reshard.plan(source, "hf", set=pairs)


def test_the_lists_of_names_are_transformers():
    assert set(allowed.ACTIVATIONS) == ACT2FN.keys() - {"prelu", "xielu"}
    assert rope.HEEDED.keys() == {"default", *ROPE_INIT_FUNCTIONS}
    assert set(generation.KEYS) <= vars(transformers.GenerationConfig()).keys()


@pytest.mark.parametrize("has_file", [True, False])
@pytest.mark.parametrize("through", ["hf", "megatron"])
@pytest.mark.parametrize("given", [{"eos_token_id": [5, 6]}, {"do_sample": True, "temperature": 2, "min_p": 0.1}])
def test_generation_goes_by_what_was_set(given, through, has_file, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    if not has_file:
        (source / GENERATION).unlink()
    reshard.convert(source, tmp_path / "set", through, set=given)
    reshard.convert(tmp_path / "set", tmp_path / "out", "hf")
    model = peers.model(tmp_path / "out")
    wanted = {"bos_token_id": 1, "eos_token_id": 2} | given
    assert {key: getattr(model.generation_config, key) for key in wanted} == wanted
    assert model.generate(IDS, max_new_tokens=1).shape == (1, IDS.shape[1] + 1)
    assert (tmp_path / "out" / GENERATION).exists() == (has_file or "temperature" in given)


@pytest.mark.parametrize("has_file", [True, False])
@pytest.mark.parametrize("key", ["eos_token_id", "text_config.eos_token_id"])
def test_the_end_of_text_is_set_in_every_part_of_a_nested_config(key, has_file, tmp_path):
    source = weights.edit_config(tiny_vision.save(tmp_path / "hf", "qwen3_vl"), eos_token_id=2)
    if not has_file:
        (source / GENERATION).unlink()
    reshard.convert(source, tmp_path / "out", "hf", set={key: 5})
    model = peers.model(tmp_path / "out")
    assert (model.generation_config.eos_token_id, model.config.text_config.eos_token_id) == (5, 5)


def test_a_new_scaling_leaves_the_sections_of_an_image(tmp_path):
    source = tiny_vision.save(tmp_path / "hf", "qwen3_vl")
    reshard.convert(source, tmp_path / "out", "hf", set={"rope_scaling": {"rope_type": "yarn", "factor": 4.0}})
    found = peers.model(tmp_path / "out").config.text_config.rope_parameters
    assert (found["rope_type"], found["mrope_section"], found["rope_theta"]) == ("yarn", [4, 2, 2], 5e4)


def test_a_quantisations_side_file_stays(tmp_path):
    release = forms.unpack("modelopt_fp8", tmp_path) / "quantised"
    reshard.convert(weights.edit_config(release, quantization_config=...), tmp_path / "out", "hf", set={"top_k": 5})
    assert (tmp_path / "out/hf_quant_config.json").read_bytes() == (release / "hf_quant_config.json").read_bytes()
