"""Writing at any layout, and what is refused."""

import json

import pytest

import reshard
from reshard.errors import InputError
from reshard.formats.registry import is_entry_file
from tests.formats.nanotron.helpers import contents, convert, differing, save_tiny, shards, unpack

SIDE_FILES = {"tokenizer.json": b'{ "odd":  "spacing" }', "chat_template.jinja": b"{{ x }}", "code.py": b"raise\n"}
MANY_EXPERTS = {"num_experts": 12, "moe_intermediate_size": 48, "mlp_only_layers": [1], "num_hidden_layers": 12}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "changes", "options"),
    [
        ("llama", {}, {"tp": 4, "pp": 3}),
        ("llama", {"tie_word_embeddings": True}, {"tp": 2, "pp": 2, "rope_interleaved": True}),
        ("mistral", {}, {}),
        ("qwen2", {}, {"tp": 4, "rope_interleaved": True}),
        ("qwen2_moe", MANY_EXPERTS, {"tp": 2, "pp": 4, "rope_interleaved": True}),
    ],
)
def test_there_and_back_and_there_again_is_exact(family, changes, options, tmp_path):
    source = save_tiny(tmp_path / "source", family, **changes)
    for name, data in SIDE_FILES.items():
        (source / name).write_bytes(data)
    first = convert(source, tmp_path / "first", "nanotron", **options)
    back = convert(first, tmp_path / "back", "hf")
    assert differing(back, source) == []
    assert contents(back) | {"model.safetensors": b""} == contents(source) | {"model.safetensors": b""}
    assert contents(convert(back, tmp_path / "second", "nanotron", **options)) == contents(first)


def test_the_vocabulary_is_padded_with_zeros_to_suit_tp(tmp_path):
    result = reshard.convert(save_tiny(tmp_path / "hf", "llama"), tmp_path / "out", "nanotron", tp=4, executor="local")
    assert json.loads((tmp_path / "out/model_config.json").read_text())["vocab_size"] == 304
    last, _ = shards(tmp_path / "out")[
        "model/model/lm_head/pp_block/model_weight_pp-rank-0-of-1_tp-rank-3-of-4.safetensors"
    ]
    assert last.any(dim=1).tolist() == [True] * 73 + [False] * 3
    assert any("padded to 304" in warning for warning in result.warnings)


def test_tensors_larger_than_a_unit_are_read_once_and_come_out_the_same(tmp_path):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_hidden_layers": 1, "vocab_size": 2048}
    source = save_tiny(tmp_path / "hf", "qwen2", **sizes)
    options = {"tp": 2, "rope_interleaved": True, "executor": "local"}
    result = reshard.convert(source, tmp_path / "tight", "nanotron", memory_per_worker="16MiB", **options)
    reshard.convert(source, tmp_path / "roomy", "nanotron", **options)
    assert result.read_bytes < 1.01 * (source / "model.safetensors").stat().st_size
    assert contents(tmp_path / "tight") == contents(tmp_path / "roomy")
    assert differing(convert(tmp_path / "tight", tmp_path / "back", "hf", memory_per_worker="16MiB"), source) == []


def test_the_model_config_is_written_last_and_the_plan_shows_nanotrons_cut(tmp_path):
    twin = unpack("llama_tp2pp2_tied_v04", tmp_path) / "hf"
    assert [rank["layers"] for rank in reshard.plan(twin, "nanotron", tp=2, pp=2).ranks] == [[0, 1, 2], [3]]
    written = convert(twin, tmp_path / "out", "nanotron", tp=2, pp=2)
    times = {path: path.stat().st_mtime_ns for path in written.rglob("*") if path.is_file()}
    assert times[written / "model_config.json"] == max(times.values())
    assert list(filter(is_entry_file, contents(written))) == ["model_config.json"]


def config_of(folder, family, **changes):
    sizes = {"hidden_size": 48, "intermediate_size": 48, "num_attention_heads": 8, "num_key_value_heads": 4}
    config = {"model_type": family, "num_hidden_layers": 4, "vocab_size": 100, "head_dim": 6, **sizes, **changes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder / "config.json"


EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", {"rope_scaling": {"rope_type": "llama3", "factor": 8.0}}, "ignores this RoPE scaling"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "ignores this RoPE scaling"),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}, "ignores this RoPE scaling"),
        ("llama", {"head_dim": 8}, "head_dim"),
        ("llama", {"attention_bias": True}, "no bias on attention's output"),
        ("llama", {"mlp_bias": True}, "no biases in the MLP"),
        ("llama", {"hidden_act": "xielu"}, "lacks the activation 'xielu'"),
        ("qwen2", {"use_sliding_window": True, "max_window_layers": 2}, "on every layer or on none"),
        ("llama", {"architectures": ["LlamaForSequenceClassification"], "num_labels": 3}, "no classifier head"),
        ("qwen3", {}, "no norm on queries and keys"),
        ("qwen2_moe", EXPERTS | {"norm_topk_prob": True}, "never renormalises"),
        ("mixtral", EXPERTS, "never renormalises"),
    ],
)
def test_a_model_that_nanotron_would_compute_differently_is_refused(family, changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        reshard.plan(config_of(tmp_path, family, **changes), "nanotron")


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"tp": 8}, "the 4 KV heads at TP 8. The nearest legal is --tp 4"),
        ({"tp": 3}, "The nearest legal is --tp 2 or 4"),
        ({"pp": 6}, "The nearest legal is --pp 5"),
        ({"ep": 2}, "Leave out --ep"),
        ({"tp": 4, "etp": 2}, "Leave out --ep and --etp"),
        ({"pp": 2, "vpp": 2}, "Give --pp 2 with no --vpp"),
        ({"pp": 2, "first_stage_layers": 1}, "no placement flag"),
    ],
)
def test_a_layout_that_nanotron_lacks_is_refused(layout, message, tmp_path):
    with pytest.raises(InputError, match=message):
        reshard.plan(config_of(tmp_path, "qwen2_moe", **EXPERTS), "nanotron", **layout)


def test_between_two_nanotron_checkpoints_a_flag_against_the_source_is_refused(tmp_path):
    saved = unpack("llama_tp2", tmp_path) / "nanotron"
    with pytest.raises(InputError, match="could mean either side"):
        convert(saved, tmp_path / "out", "nanotron", rope_interleaved=True)


def test_a_flag_for_plain_order_against_an_interleaved_source_is_refused_too(tmp_path):
    saved = unpack("llama_tp2_interleaved", tmp_path) / "nanotron"
    with pytest.raises(InputError, match="could mean either side"):
        convert(saved, tmp_path / "out", "nanotron", rope_interleaved=False)
