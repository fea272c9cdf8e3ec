"""`open` refuses what `convert --to hf` refuses, in the same words, and hands out no damaged value."""

import json
import math
import os

import pytest
import torch

import reshard
from reshard.checkpoint.guess import GUESS
from reshard.families.family import Guess
from tests.open.comparing import assert_as_converted, refusal_of_both
from tests.support import golden, tiny, weights

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def model(tmp_path):
    return tiny.save(tmp_path / "model", "llama")


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "like"},
        {"dtype": "int3"},
        {"keep_plain": "mlp"},
        {"layers": [9]},
        {"loader": "bridge"},
        {"accept": "nothing"},
        {"from_master": True},
        {"iteration": 3},
        {"drop_dummy_heads": True},
        {"rope_interleaved": True},
    ],
    ids=str,
)
def test_options_that_do_not_apply(options, model, tmp_path):
    assert refusal_of_both(model, tmp_path, **options)


def test_a_source_that_lacks_a_tensor(model, tmp_path):
    weights.edit(model, lambda tensors: tensors.pop(UP))
    assert UP in refusal_of_both(model, tmp_path)


def test_a_setting_that_transformers_would_lose(tmp_path):
    run = golden.unpack("v021_llama_tp2pp2vpp2", tmp_path) / "legacy"
    for path in weights.rank_files(run).values():
        weights.edit_rank(path, lambda state: setattr(state["args"], "apply_residual_connection_post_layernorm", True))
    assert "apply_residual_connection_post_layernorm" in refusal_of_both(run, tmp_path)


def test_a_guessed_family_opens_only_where_no_forward_check_is_needed(model, tmp_path):
    reshard.convert(model, tmp_path / "run", "megatron")
    next((tmp_path / "run").rglob("config.json")).unlink()
    guess = Guess("other", "LlamaForCausalLM", "llama", {}, {}, {}, [])
    (model / GUESS).write_text(json.dumps(guess._asdict()))
    weights.edit_config(model, model_type="other")
    assert_as_converted(model, tmp_path)
    assert "needs the model's own family" in refusal_of_both(model, tmp_path, layers=[0])
    with pytest.raises(reshard.InputError, match="only the forward check proves, and that needs a written target"):
        reshard.open(tmp_path / "run", like=model)


def test_calls_that_only_open_can_get_wrong(model):
    with pytest.raises(reshard.InputError, match='Give "pt" for torch'):
        reshard.open(model, "tf")
    with pytest.raises(reshard.InputError, match="forward check needs a written target"):
        reshard.open(model, verify="forward")
    with pytest.raises(reshard.InputError, match="several iterations"):
        reshard.open(model, iteration="all")
    with pytest.raises(TypeError, match="tp"):
        reshard.open(model, tp=2)
    with reshard.open(model) as opened:
        for call in (opened.get_tensor, opened.get_slice, lambda key: opened.items([key])):
            with pytest.raises(reshard.InputError, match="no tensor 'nothing'"):
                call("nothing")


@pytest.mark.parametrize("dtype", ["keep", "fp32"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_nan_stops_every_read_that_meets_it(value, dtype, model, tmp_path):
    weights.edit(model, lambda tensors: tensors[UP][50, 3].fill_(value))
    assert "NaN or infinity in layers.1.mlp.up" in refusal_of_both(model, tmp_path, dtype=dtype)
    with reshard.open(model, dtype=dtype) as opened:
        assert opened.get_slice(UP)[:50].isfinite().all()
        with pytest.raises(reshard.InputError, match="NaN or infinity"):
            opened.get_slice(UP)[50:]
        with pytest.raises(reshard.InputError, match="NaN or infinity"):
            opened.get_tensor(UP)
    assert_as_converted(model, tmp_path, dtype=dtype, accept="not_finite")


def test_a_value_that_fp16_cannot_hold(model, tmp_path):
    weights.edit(model, lambda tensors: tensors[UP][5, 3].fill_(1e6))
    assert "too large for fp16" in refusal_of_both(model, tmp_path, dtype="fp16")


def test_a_wiped_matrix_stops_a_slice_too(model, tmp_path):
    weights.edit(model, lambda tensors: tensors[UP].zero_())
    assert "nothing but zeros" in refusal_of_both(model, tmp_path)
    with reshard.open(model) as opened, pytest.raises(reshard.InputError, match="nothing but zeros"):
        opened.get_slice(UP)[:8]
    assert_as_converted(model, tmp_path, accept="zeros")


def test_rows_of_zeros_in_a_sound_matrix_are_given(model):
    weights.edit(model, lambda tensors: tensors[UP][:8].zero_())
    with reshard.open(model) as opened:
        assert not opened.get_slice(UP)[:8].any()


def test_a_wiped_matrix_that_an_adapter_would_hide(tmp_path):
    root = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    weights.edit(root / "hf", lambda tensors: tensors[UP].zero_())
    assert "nothing but zeros" in refusal_of_both(root / "hf", tmp_path, adapter=root / "adapter")


def test_ranks_that_disagree(model, tmp_path):
    reshard.convert(model, tmp_path / "run", "megatron-legacy", tp=2)
    second = weights.rank_files(tmp_path / "run")["mp_rank_01"]
    weights.edit_rank(second, lambda state: state["model"]["decoder.final_layernorm.weight"][20].neg_())
    assert "The ranks disagree" in refusal_of_both(tmp_path / "run", tmp_path)
    with reshard.open(tmp_path / "run") as opened, pytest.raises(reshard.InputError, match="The ranks disagree"):
        opened.get_slice("model.norm.weight")[12:]
    assert_as_converted(tmp_path / "run", tmp_path, verify="none")


def test_a_tied_head_that_differs(tmp_path):
    model = tiny.save(tmp_path / "model", "qwen2")
    weights.edit(model, lambda tensors: tensors.update({"lm_head.weight": -tensors["model.embed_tokens.weight"]}))
    assert "tie_word_embeddings" in refusal_of_both(model, tmp_path, verify="none")


def negate(model):
    weights.edit(model, lambda tensors: tensors[UP].neg_())


def negate_and_keep_the_time(model):
    before = (model / "model.safetensors").stat()
    negate(model)
    os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))


def remove(model):
    (model / "model.safetensors").unlink()


@pytest.mark.parametrize("change", [negate, negate_and_keep_the_time, remove])
def test_a_file_that_changes_under_an_open_model(change, model):
    with reshard.open(model) as opened:
        before = opened.get_tensor(UP)
        kept = before.clone()
        change(model)
        with pytest.raises(reshard.InputError, match="changed while it was being read"):
            opened.get_tensor(UP)
    assert torch.equal(before, kept)


def test_an_object_that_changes_under_an_open_model(model, bucket):
    with reshard.open(bucket.upload(model, "run"), src_options=bucket.options) as opened:
        assert torch.equal(opened.get_tensor(UP), weights.load(model)[UP])
        negate(model)
        bucket.upload(model, "run")
        with pytest.raises(reshard.InputError, match="changed while it was being read"):
            opened.get_slice(UP)[:4]
