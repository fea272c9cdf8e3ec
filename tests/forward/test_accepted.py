"""A difference fails the check unless it was accepted. It is then left out and named, and wrong weights still fail."""

import contextlib
import dataclasses

import pytest

import reshard
from reshard.api import _forward
from reshard.errors import InputError
from reshard.forward.driver import accepted
from reshard.forward.driver.data import parse
from reshard.forward.driver.evaluate import Settings, evaluate
from reshard.layout import Layout
from tests.forward.helpers import LLAMA3, YARN, convert, edit, located, open_side
from tests.support import peers, tiny, weights

pytestmark = pytest.mark.slow
LONGROPE = {**YARN, "rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4}
LATENT_YARN = YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 4096}
CASES = {
    "gelu": ("hidden_act", "llama", {"hidden_act": "gelu"}),
    "bidirectional": ("is_causal", "llama", {"is_causal": False}),
    "longrope": ("rope_scaling", "llama", {"rope_parameters": LONGROPE}),
    "llama3": ("rope_scaling", "llama", {"rope_parameters": LLAMA3 | {"original_max_position_embeddings": 32}}),
    "unrounded": ("rope_scaling", "deepseek_v3", {"rope_parameters": LATENT_YARN | {"truncate": False}}),
    "partial": ("partial_rotary_factor", "glm4_moe", {"rope_parameters": YARN | {"partial_rotary_factor": 0.5}}),
    "beta": ("beta_fast", "deepseek_v3", {"rope_parameters": LATENT_YARN | {"beta_fast": 1}}),
    "theta": ("rotary_base", "llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 20.5}}),
    "unnormalised": ("norm_topk_prob", "deepseek_v3", {"norm_topk_prob": False}),
    "groups": ("topk_group", "deepseek_v3", {"topk_group": 1}),
    "epsilon": ("rms_norm_eps", "deepseek_v3", {"rms_norm_eps": 1e-2}),
}


@pytest.fixture
def on_our_ranks(group, monkeypatch):
    monkeypatch.setattr(_forward, "LocalGroup", lambda device: contextlib.nullcontext(group))


def unaccepted(path):
    return dataclasses.replace(open_side(path), accepted=())


def negate_output(tensors):
    tensors["model.layers.1.self_attn.o_proj.weight"].neg_()


@pytest.mark.parametrize("case", CASES)
def test_only_the_accepted_difference_is_left_out(case, run, tmp_path):
    name, family, changes = CASES[case]
    source = tiny.save(tmp_path / "hf", family, **changes)
    target = convert(source, tmp_path / "out", accept=[name])
    result = run(source, target)
    assert (located(result), result["left_out"]) == (None, [name])
    assert f"Left out of the comparison: {name}." in result["summary"][0]
    result = run(source, unaccepted(target))
    assert (result["ok"], result["left_out"]) == (False, [])
    assert located(run(edit(source, negate_output), target)) == (1, "attention", None)


def test_llama4s_differences_are_left_out(run, newest, tmp_path):
    source = peers.unpack("swift_llama4", tmp_path) / "hf"
    config = open_side(source).config["text_config"]
    changes = {"attention_chunk_size": 8, "attn_temperature_tuning": True, "floor_scale": 4, "use_qk_norm": True}
    weights.edit_config(source, text_config=config | changes)
    names = ["attention_chunk_size", "attn_temperature_tuning", "use_qk_norm"]
    target = convert(source, tmp_path / "out", accept=names)
    result = run(source, target, on=newest)
    assert (located(result), result["left_out"]) == (None, names)
    assert not run(source, unaccepted(target), on=newest)["ok"]


def test_an_unknown_key_that_was_accepted_leaves_the_config(tmp_path):
    source = tiny.save(tmp_path / "hf", "granitemoe", sliding_window=4)
    a, b = accepted.shared(open_side(source), open_side(convert(source, tmp_path / "out", accept=["sliding_window"])))
    assert a.config.keys() - accepted.left_out(a, b).config.keys() == {"sliding_window"}


def test_convert_and_verify_take_the_option_and_the_record(on_our_ranks, tmp_path):
    source, target = tiny.save(tmp_path / "hf", "llama", hidden_act="gelu"), tmp_path / "out"
    done = reshard.convert(source, target, "megatron", verify="forward", accept=["hidden-act"], executor="local")
    assert done.verify["forward"]["left_out"] == ["hidden_act"]
    back = reshard.convert(target, tmp_path / "back", "hf", verify="forward", executor="local")
    assert back.verify["forward"]["left_out"] == ["hidden_act"]
    assert reshard.verify(source, target, level="forward", executor="local").forward["left_out"] == ["hidden_act"]
    (target / "reshard.json").unlink()
    assert reshard.verify(source, target, level="forward", executor="local").first_mismatch["module"] == "mlp"
    assert reshard.verify(source, target, level="forward", accept=["hidden_act"], executor="local").ok
    with pytest.raises(InputError, match="no difference named 'is_causal'"):
        reshard.verify(source, target, level="forward", accept=["is_causal"], executor="local")


@pytest.mark.parametrize(("name", "changes"), [("linear_biases", {"attention_bias": True}), ("not_finite", {})])
def test_what_cannot_be_left_out_is_refused_before_the_work(name, changes, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama", **changes)
    with pytest.raises(InputError, match=f"cannot leave out .*{name}"):
        reshard.convert(source, tmp_path / "out", "megatron", verify="forward", accept=[name], executor="local")
    assert not (tmp_path / "out").exists()


def test_a_query_norm_that_the_release_would_add_is_omitted_only_if_accepted(run, newest, tmp_path):
    source = tiny.save(tmp_path / "hf", "deepseek_v2", q_lora_rank=None)
    target = convert(source, tmp_path / "out", accept=["q_lora_rank"])
    assert located(run(source, target, on=newest)) is None
    assert "puts a norm before" in run(source, unaccepted(target), on=newest)["first_mismatch"]["message"]
    with pytest.raises(InputError, match="puts a norm before"):
        evaluate(newest, unaccepted(target), parse(b'{"input_ids": [1, 2]}', "d.jsonl"), Settings(Layout()), print)


def test_an_epsilon_too_slight_to_be_a_gap_passes_and_is_listed(run, tmp_path):
    source = tiny.save(tmp_path / "hf", "deepseek_v3", rms_norm_eps=1e-5)
    edit(source, lambda tensors: tensors["model.layers.0.self_attn.kv_a_proj_with_mqa.weight"].div_(16))
    result = run(source, convert(source, tmp_path / "out"))
    assert located(result) is None
    assert any("epsilon in the latent norms" in note for note in result["unexercised"])


@pytest.mark.parametrize(
    ("case", "loader", "left_out"), [("beta", "bridge", []), ("longrope", "swift", ["rope_scaling"])]
)
def test_a_loader_that_needs_no_flag_is_not_held_to_them(case, loader, left_out, run, tmp_path):
    _, family, changes = CASES[case]
    source = tiny.save(tmp_path / "hf", family, **changes)
    result = run(source, convert(source, tmp_path / "out", loader=loader))
    assert (located(result), result["left_out"]) == (None, left_out)


def test_delta_attention_gets_its_gates_only_if_that_was_accepted(run, newest, tmp_path):
    source = peers.unpack("bridge_glm5_next", tmp_path) / "hf"
    target = convert(source, tmp_path / "out", loader="megatron", mtp="drop", accept=["kda_two_stage_gates"])
    result = run(source, target, on=newest)
    assert (located(result), result["left_out"]) == (None, ["kda_two_stage_gates"])
    assert not run(source, unaccepted(target), on=newest)["ok"]
