"""What a nanotron source may look like, and what is refused."""

import json
import shutil

import pytest

import reshard
from reshard.errors import InputError
from tests.formats.nanotron.helpers import QKV, convert, differing, edit_json, edit_shard, shard, unpack

PAIRS = "local_global_slices_pairs"


@pytest.fixture
def saved(tmp_path):
    return unpack("qwen2_tp2", tmp_path) / "nanotron"


def swap_ranks(folder):
    (folder / shard(0)).rename(folder / "aside")
    (folder / shard(1)).rename(folder / shard(0))
    (folder / "aside").rename(folder / shard(1))


def copy_as(name):
    return lambda folder: shutil.copy(folder / shard(0), folder / QKV / name)


def record(**changes):
    return lambda folder: edit_shard(folder / shard(1), **changes)


def config(**changes):
    return lambda folder: edit_json(folder / "model_config.json", **changes)


FAULTS = {
    "a missing shard": (lambda f: (f / shard(1)).unlink(), f"lacks the shard '{shard(1)}'"),
    "a missing parameter": (lambda f: shutil.rmtree(f / QKV), "lacks 'model.decoder.1.pp_block.attn.qkv_proj.weight'"),
    "a missing head": (lambda f: shutil.rmtree(f / "model/model/lm_head"), "lacks 'model.lm_head.pp_block.weight'"),
    "a missing config": (lambda f: (f / "model_config.json").unlink(), "model_config.json is missing"),
    "a short shard": (lambda f: (f / shard(1)).write_bytes((f / shard(1)).read_bytes()[:-2]), "is cut short"),
    "swapped ranks": (swap_ranks, "describes another share"),
    "another TP's shard": (copy_as("model_weight_pp-rank-0-of-1_tp-rank-0-of-1.safetensors"), "more than one save"),
    "an unsharded copy": (copy_as("model_weight.safetensors"), "more than one save"),
    "an unknown parameter": (copy_as("model_scale.safetensors"), "holds 'model.decoder.1.pp_block.attn.qkv_proj.scale"),
    "a rank out of range": (copy_as("model_weight_pp-rank-0-of-1_tp-rank-2-of-2.safetensors"), "not a file that"),
    "a spring 2024 name": (copy_as("model_model_weight.safetensors_pp-rank-0-of-1.safetensors"), "bad_naming.py"),
    "EP": (copy_as("model_w_pp-rank-0-of-1_tp-rank-0-of-2_exp-rank-0-of-2.safetensors"), "expert_parallel_size 1"),
    "integers": (record(change=lambda data: data.int()), "plain floats"),
    "a row too few": (record(change=lambda data: data[1:]), r"has the shape \[63, 64\]"),
    "two types": (record(change=lambda data: data.float()), "differ in type"),
    "no record": (record(**{PAIRS: None}), "no usable slice record"),
    "a sum for a shape": (record(unsharded_shape="(64+64, 64)"), "no usable slice record"),
    "another shape": (record(unsharded_shape="(256, 64)"), r"share of the shape \[256, 64\]"),
    "a step": (record(**{PAIRS: "0,64,None|None,None,None#0,128,2|None,None,None"}), "no usable slice record"),
    "a negative edge": (record(**{PAIRS: "0,64,None|None,None,None#-64,None,None|None,None,None"}), "no usable"),
    "a plain cut": (record(**{PAIRS: "0,64,None|None,None,None#64,128,None|None,None,None"}), "another share"),
    "RoPE scaling": (config(rope_scaling={"rope_type": "llama3", "factor": 8.0}), "which nanotron ignores"),
    "layers without RoPE": (config(no_rope_layer=2), "no_rope_layer"),
    "another model": (config(is_qwen2_config=False, is_starcoder2_config=True), "is_starcoder2_config"),
    "a word for a flag": (config(rope_interleaved="false"), "sets rope_interleaved to 'false'"),
    "no shared expert": (config(moe_config={"num_experts": 4, "top_k": 2, "moe_intermediate_size": 8}), "No family"),
    "no width": (config(without=["hidden_size"]), "lacks hidden_size"),
    "fewer layers": (config(num_hidden_layers=3), "holds 'model.decoder.3"),
    "no biases": (config(attention_bias=False), "qkv_proj.bias"),
    "one KV head": (config(num_key_value_heads=1), "does not divide the 1 KV heads"),
    "bad YAML": (lambda f: (f / "config.yaml").write_text("model: ["), "not valid YAML"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_damaged_checkpoint_is_refused(fault, saved, tmp_path):
    damage, message = FAULTS[fault]
    damage(saved)
    with pytest.raises(InputError, match=message):
        convert(saved, tmp_path / "hf", "hf")
    assert not (tmp_path / "hf").exists()


def test_mup_is_refused_though_only_the_training_config_shows_it(tmp_path):
    saved = unpack("llama_tp1", tmp_path) / "nanotron"
    (saved / "config.yaml").write_text("model:\n  init_method:\n    use_mup: true\n")
    with pytest.raises(InputError, match="use_mup"):
        reshard.inspect(saved)


def test_a_tied_model_with_another_head_is_refused(saved, tmp_path):
    edit_json(saved / "model_config.json", tie_word_embeddings=True)
    with pytest.raises(InputError, match="tie_word_embeddings false"):
        convert(saved, tmp_path / "hf", "hf")


def test_the_weights_and_the_model_config_are_enough(saved, tmp_path):
    (saved / "config.yaml").unlink()
    (saved / "checkpoint_metadata.json").unlink()
    edit_shard(saved / shard(0), unsharded_shape="(128, 64)")  # the other rank keeps NumPy 2's spelling
    assert differing(convert(saved, tmp_path / "hf", "hf"), saved.parent / "hf") == []


def test_a_config_without_a_rope_order_is_refused_with_the_choices(saved, tmp_path):
    edit_json(saved / "model_config.json", without=["rope_interleaved"])
    with pytest.raises(InputError, match=r"--rope-interleaved true if.*--rope-interleaved false if"):
        convert(saved, tmp_path / "guessed", "hf")
    assert differing(convert(saved, tmp_path / "wrong", "hf", rope_interleaved=True), saved.parent / "hf")
    assert differing(convert(saved, tmp_path / "told", "hf", rope_interleaved=False), saved.parent / "hf") == []
    again = convert(saved, tmp_path / "again", "nanotron", rope_interleaved=False)
    assert differing(convert(again, tmp_path / "back", "hf"), saved.parent / "hf") == []


@pytest.mark.parametrize("to", ["hf", "megatron", "nanotron"])
def test_a_forks_settings_are_refused_at_every_depth_unless_accepted(to, tmp_path):
    saved = unpack("qwen2moe_tp1", tmp_path) / "nanotron"
    experts = json.loads((saved / "model_config.json").read_text())["moe_config"] | {"jitter": 0.1}
    edit_json(saved / "model_config.json", logit_cap=30, moe_config=experts)
    (saved / "config.yaml").write_text("model: {dtype: bfloat16, logit_scale: 2}")
    names = ["logit_cap", "model.logit_scale", "moe_config.jitter"]
    with pytest.raises(InputError, match=" --accept ".join(names)):
        convert(saved, tmp_path / "out", to)
    assert reshard.convert(saved, tmp_path / "out", to, executor="local", accept=names).accepted == names


def test_a_runs_folder_gives_its_latest_step_or_the_one_asked_for(saved, tmp_path):
    run = tmp_path / "run"
    for step in (9, 10):
        shutil.copytree(saved, run / str(step))
        edit_json(run / str(step) / "checkpoint_metadata.json", metas={"last_train_step": step})
    with pytest.raises(InputError, match=r"several checkpoints: '10', '9'"):
        reshard.inspect(run)
    (run / "latest.txt").write_bytes(b"\xef\xbb\xbf10\r\n\r\n")
    assert (reshard.inspect(run).iteration, reshard.inspect(run, iteration=9).iteration) == (10, 9)
    with pytest.raises(InputError, match=r"step 8, .* no weights of that step\. It has '10', '9'"):
        reshard.inspect(run, iteration=8)


def test_like_brings_the_original_files(saved, tmp_path):
    like = saved.parent / "hf"
    (like / "tokenizer.json").write_text("{ }")
    exported = convert(saved, tmp_path / "hf", "hf", like=like)
    for name in ("config.json", "tokenizer.json"):
        assert (exported / name).read_bytes() == (like / name).read_bytes()


@pytest.mark.parametrize(
    "change",
    [{"rope_theta": 10000.0}, {"rms_norm_eps": 1e-6}, {"vocab_size": 100}, {"rope_scaling": {"type": "yarn"}}],
    ids=lambda change: next(iter(change)),
)
def test_like_is_refused_where_it_disagrees(change, saved):
    edit_json(saved.parent / "hf/config.json", **change)
    with pytest.raises(InputError, match=f"of --like disagrees.*{next(iter(change))} is"):
        reshard.inspect(saved, like=saved.parent / "hf")


def test_like_removes_the_padding_that_the_trainer_added(saved, tmp_path):
    (saved / "config.yaml").write_text("model:\n  make_vocab_size_divisible_by: 32\n")
    edit_json(saved.parent / "hf/config.json", vocab_size=100)
    assert reshard.inspect(saved, like=saved.parent / "hf").vocab_size == 100


def test_stretched_positions_become_linear_scaling(saved, tmp_path):
    edit_json(saved / "model_config.json", rope_seq_len_interpolation_factor=2)
    config = json.loads((convert(saved, tmp_path / "hf", "hf") / "config.json").read_text())
    assert config["rope_scaling"] == {"rope_type": "linear", "factor": 2.0}
