"""The keys that serving engines read follow the model. tests/engines/test_configs.py has the engines judge them."""

import pytest
import torch

import reshard
from reshard.families.registry import family_of
from tests.edits import helpers
from tests.support import peers, tiny, weights


def text(folder):
    config = weights.config(folder)
    return config.get("text_config", config)


def twin(name, folder):
    return peers.unpack(name, folder) / "hf"


@pytest.mark.parametrize("name", peers.BRIDGE)
@pytest.mark.sample(
    "bridge_beam",
    "bridge_exaone_moe",
    "bridge_glm4_moe_lite",
    "bridge_hy_v3",
    "bridge_minimax_m3_vl",
    "bridge_olmoe",
    "bridge_qwen3_5_moe_text",
)
def test_a_made_config_is_the_twins_model_and_has_no_unknown_key(name, tmp_path):
    folder = peers.unpack(name, tmp_path)
    peers.convert_accepting(folder / "torch_dist", tmp_path / "out", "hf")
    config = weights.config(tmp_path / "out")
    assert family_of(config).read(config).unmapped == {}
    torch.testing.assert_close(helpers.logits(tmp_path / "out"), helpers.logits(folder / "hf"))
    reshard.convert(tmp_path / "out", tmp_path / "again", "hf", loader="sglang")
    assert weights.config(tmp_path / "again") == config


@pytest.mark.parametrize("through", ["hf", "megatron"])
@pytest.mark.parametrize(
    ("name", "layers", "keys"),
    [
        ("bridge_qwen3_next", "1-2", {"full_attention_interval": 2}),
        ("bridge_qwen3_5_moe", "2", {"full_attention_interval": 1}),
        ("swift_llama4", "0,2", {"interleave_moe_layer_step": 3}),
        ("bridge_deepseek_v4", "1-2", {"compress_ratios": [4, 128], "num_hash_layers": 0}),
        ("bridge_mimo_v2_flash", "1", {"hybrid_layer_pattern": [1], "moe_layer_freq": [1]}),
        ("bridge_glm_moe_dsa", "1-2", {"first_k_dense_replace": 0, "index_topk_freq": 2, "index_skip_topk_offset": 1}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_cut_has_the_keys_of_its_layers(name, layers, keys, through, tmp_path):
    loader = peers.loader(name) if through == "megatron" else None
    peers.convert_accepting(twin(name, tmp_path), tmp_path / "cut", through, layers=layers, loader=loader)
    out = tmp_path / "cut"
    if through == "megatron":
        out = tmp_path / "out"
        reshard.convert(tmp_path / "cut", out, "hf")
    assert {key: text(out)[key] for key in keys} == keys


def test_nested_lists_follow_a_cut(tmp_path):
    reshard.convert(twin("bridge_minimax_m3_vl", tmp_path), tmp_path / "whole", "hf", loader="sglang")
    assert text(tmp_path / "whole")["sparse_attention_config"]["sparse_attention_freq"] == [0, 1]
    reshard.convert(tmp_path / "whole", tmp_path / "cut", "hf", layers="1")
    assert text(tmp_path / "cut")["sparse_attention_config"]["sparse_attention_freq"] == [1]


def test_a_setting_carries_the_engines_key_with_it(tmp_path):
    source = twin("bridge_mimo_v2_flash", tmp_path)
    reshard.convert(source, tmp_path / "out", "hf", set={"rms_norm_eps": 1e-4})
    assert text(tmp_path / "out")["layernorm_epsilon"] == 1e-4


def test_a_pattern_that_an_engine_lacks_needs_a_loader_but_its_copy_does_not(tmp_path):
    source = tiny.save(tmp_path / "hf", "gpt_oss")
    reshard.convert(source, tmp_path / "megatron", "megatron", layers="1")
    for start, options in ((source, {"layers": "1"}), (tmp_path / "megatron", {})):
        for loader in (None, "vllm"):
            with pytest.raises(reshard.InputError, match="vLLM gives the sliding window to the even layers"):
                reshard.convert(start, tmp_path / "cut", "hf", loader=loader, **options)
    assert reshard.convert(source, tmp_path / "cut", "hf", layers="1", loader="transformers").warnings == []
    warnings = reshard.convert(tmp_path / "cut", tmp_path / "copy", "hf").warnings
    in_vllm, in_sglang = warnings
    assert "even layers" in in_vllm
    assert "needs a layer with a sliding window" in in_sglang


def test_a_copy_keeps_a_key_that_contradicts_the_model_and_says_so(tmp_path):
    source = weights.edit_config(twin("bridge_qwen3_next", tmp_path), full_attention_interval=2)
    (warning,) = reshard.convert(source, tmp_path / "copy", "hf").warnings
    assert "full_attention_interval" in warning
    assert (tmp_path / "copy/config.json").read_bytes() == (source / "config.json").read_bytes()
    assert reshard.convert(source, tmp_path / "served", "hf", loader="sglang").warnings == []
    assert text(tmp_path / "served")["full_attention_interval"] == 3


def test_a_carried_config_comes_back_as_it_was_unless_a_key_is_wrong(tmp_path):
    source = weights.edit_config(twin("bridge_qwen3_next", tmp_path), full_attention_interval=...)
    reshard.convert(source, tmp_path / "megatron", "megatron", loader="bridge")
    (warning,) = reshard.convert(tmp_path / "megatron", tmp_path / "back", "hf").warnings
    assert "full_attention_interval" in warning
    assert weights.config(tmp_path / "back") == weights.config(source)
    (carried,) = (tmp_path / "megatron").rglob("config.json")
    weights.edit_config(carried.parent, full_attention_interval=2)
    (tmp_path / "megatron/reshard.json").unlink()
    reshard.convert(tmp_path / "megatron", tmp_path / "mended", "hf")
    assert text(tmp_path / "mended")["full_attention_interval"] == 3


@pytest.mark.parametrize("first", ["full_attention", "sliding_attention"])
def test_an_exaone_has_rope_where_transformers_gives_it(first, tmp_path):
    source = weights.edit_config(twin("bridge_exaone_moe", tmp_path), layer_types=[first, "full_attention"])
    config = weights.config(source)
    family = family_of(config)
    arch = family.read(config)
    assert family.expresses(arch)
    before = helpers.logits(source)
    weights.edit_config(source, rope_parameters=config["rope_parameters"] | {"rope_theta": 3.0})
    has_rope = not torch.equal(helpers.logits(source), before)
    assert has_rope == (first == "sliding_attention")
    assert arch.get("gqa.no_rope") == ((1,) if has_rope else (0, 1))


def test_a_window_that_sglang_ignores_needs_a_loader_only_if_the_job_adds_it(tmp_path):
    windowed = tiny.save(tmp_path / "windowed", "mistral")
    (warning,) = reshard.convert(windowed, tmp_path / "kept", "hf", set={"rms_norm_eps": 1e-5}).warnings
    assert "SGLang attends to every token" in warning
    plain = weights.edit_config(tiny.save(tmp_path / "plain", "mistral"), sliding_window=None)
    with pytest.raises(reshard.InputError, match=r"SGLang attends to every token.*--loader"):
        reshard.convert(plain, tmp_path / "added", "hf", set={"sliding_window": 6})
