"""verl trains, saves, and resumes from our output with other ranks."""

import pytest
import torch
import transformers

import reshard
from tests.support import tiny, tiny_vision

pytestmark = pytest.mark.slow

FSDP1 = {"strategy": "fsdp"}
FSDP2 = {"strategy": "fsdp2"}
ORIGINAL = FSDP1 | {"use_orig_params": True}
BEFORE, AFTER = 3, 10  # steps
NOISE = 2e-5  # in fp32, other ranks only add up in another order
# Name: family, the engine's settings, ranks before and after. No size divides 301 rows, nor 3 or 5 ranks 4 experts.
CASES = {
    "fsdp2 moe": ("qwen3_moe", FSDP2, 2, 3),
    "fsdp2 tied": ("qwen2", FSDP2, 3, 2),
    "fsdp2 buffers": ("deepseek_v3", FSDP2, 2, 5),
    "fsdp2 to one": ("llama", FSDP2, 2, 1),
    "fsdp2 from one": ("gpt_oss", FSDP2, 1, 2),
    "fsdp1 tied": ("qwen2", FSDP1, 2, 3),
    "fsdp1 moe": ("qwen3_moe", FSDP1, 3, 5),
    "fsdp1 to one": ("deepseek_v3", FSDP1, 2, 1),
    "fsdp1 from one": ("deepseek_v3", FSDP1, 1, 3),
    "fsdp1 unwrapped": ("llama", FSDP1 | {"wrap_policy": {"disable": True}}, 3, 2),
    "original": ("qwen2", ORIGINAL, 2, 3),
    "original aligned": ("deepseek_v3", ORIGINAL, 3, 2),
    "original to one": ("qwen3_moe", ORIGINAL, 2, 1),
    "hybrid fsdp2": ("qwen3", FSDP2 | {"fsdp_size": 2}, 4, 6),
    "hybrid fsdp1": ("qwen2", FSDP1 | {"fsdp_size": 2}, 4, 6),
    "hybrid to plain": ("qwen3", FSDP1 | {"fsdp_size": 2}, 4, 2),
}


def convert(source, target, **options):
    return reshard.convert(source, target, "verl", executor="local", **options)


def distance(resumed, whole):
    return max(abs(a - b) for a, b in zip(resumed["losses"], whole["losses"][BEFORE:], strict=True))


def unbroken(verl, ranks, model, run, **settings):
    return verl.run(ranks, model, ("train", BEFORE), ("save", run), ("train", AFTER), **settings)


def assert_resumes(verl, ranks, model, target, whole, **settings):
    resumed = verl.run(ranks, model, ("resume", target), ("train", AFTER), **settings)
    print(f"kept {distance(resumed, whole):.1e}")
    assert distance(resumed, whole) < NOISE
    assert resumed | {"losses": None} == whole | {"losses": None}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample("fsdp1 tied")
def test_training_goes_on_as_if_unbroken(case, verl, tmp_path):
    family, engine, before, after = CASES[case]
    model = tiny.save(tmp_path / "hf", family)
    whole = unbroken(verl, before, model, tmp_path / "run", engine=engine)
    convert(tmp_path / "run", tmp_path / "out", world_size=after)
    assert_resumes(verl, after, model, tmp_path / "out", whole, engine=engine)
    assert reshard.verify(tmp_path / "run", tmp_path / "out", optimizer="keep").ok

    # The control has the same weights, data and rates, and lacks only Adam's state.
    result = convert(tmp_path / "run", tmp_path / "dropped", world_size=after, optimizer="drop")
    assert any("load_contents set to [model]" in warning for warning in result.warnings)
    actions = [("load", tmp_path / "dropped/global_step_3/actor"), ("advance", BEFORE), ("train", AFTER)]
    dropped = verl.run(after, model, *actions, engine=engine, checkpoint={"load_contents": ["model"]})
    print(f"dropped {distance(dropped, whole):.1e}")
    assert dropped["losses"][0] == pytest.approx(whole["losses"][BEFORE], abs=NOISE)
    assert distance(dropped, whole) > 100 * NOISE


def a_copy_for_as_many_ranks_resumes_bit_for_bit(verl, tmp_path, engine):
    model = tiny.save(tmp_path / "hf", "llama", attention_dropout=0.3)
    whole = unbroken(verl, 2, model, tmp_path / "run", engine=engine)
    convert(tmp_path / "run", tmp_path / "out")
    assert distance(verl.run(2, model, ("resume", tmp_path / "out"), ("train", AFTER), engine=engine), whole) == 0


def the_sft_trainers_ranks_go_on_with_the_same_batches(verl, tmp_path, workers):
    settings = {"engine": FSDP2, "trainer": "sft", "data_workers": workers}
    model = tiny.save(tmp_path / "hf", "qwen3")
    whole = unbroken(verl, 2, model, tmp_path / "run", **settings)
    convert(tmp_path / "run", tmp_path / "out", world_size=3)
    assert_resumes(verl, 3, model, tmp_path / "out", whole, **settings)
    with pytest.raises(reshard.InputError, match=r"5 ranks cannot share 36 samples.*--accept data_loader"):
        convert(tmp_path / "run", tmp_path / "five", world_size=5)


def a_critic_follows_its_actor(verl, tmp_path, engine):
    model = tiny.save(tmp_path / "hf", "qwen2")
    critic = {"engine": engine, "model_config": {"model_type": "value_model"}}
    of_actor = unbroken(verl, 2, model, tmp_path / "run", engine=engine)
    of_critic = unbroken(verl, 2, model, tmp_path / "run", **critic)
    step = tmp_path / "run/global_step_3"
    with pytest.raises(reshard.InputError, match=r"global_step_3/critic as its target.*--accept critic"):
        convert(step / "actor", tmp_path / "out", world_size=3)
    convert(step / "actor", tmp_path / "out", world_size=3, accept="critic")
    convert(step / "critic", tmp_path / "out/global_step_3/critic", world_size=3)
    assert_resumes(verl, 3, model, tmp_path / "out", of_actor, engine=engine)
    assert_resumes(verl, 3, model, tmp_path / "out", of_critic, **critic)
    assert not convert(step / "actor", tmp_path / "out", world_size=3, accept="critic").write_bytes


def a_tower_that_saw_no_image_has_no_state(verl, tmp_path, engine):
    model = tiny_vision.save(tmp_path / "hf", "qwen2_5_vl")
    whole = unbroken(verl, 2, model, tmp_path / "run", engine=engine)
    convert(tmp_path / "run", tmp_path / "out", world_size=3)
    assert_resumes(verl, 3, model, tmp_path / "out", whole, engine=engine)


def a_model_with_no_family_resumes(verl, tmp_path):
    sizes = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model("phi", vocab_size=301, **sizes)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "hf")
    whole = unbroken(verl, 2, tmp_path / "hf", tmp_path / "run")
    convert(tmp_path / "run", tmp_path / "out", world_size=3)
    assert_resumes(verl, 3, tmp_path / "hf", tmp_path / "out", whole)


def a_run_in_bf16_keeps_its_narrow_moments(verl, tmp_path):
    engine = FSDP2 | {"model_dtype": "bf16", "mixed_precision": None}
    model = tiny.save(tmp_path / "hf", "llama")
    whole = unbroken(verl, 2, model, tmp_path / "run", engine=engine)
    convert(tmp_path / "run", tmp_path / "three", world_size=3)
    verl.run(3, model, ("resume", tmp_path / "three"), ("save", tmp_path / "again"), engine=engine)
    convert(tmp_path / "again", tmp_path / "out", world_size=2)
    assert distance(verl.run(2, model, ("resume", tmp_path / "out"), ("train", AFTER), engine=engine), whole) == 0
    state = torch.load(tmp_path / "out/global_step_3/actor/optim_world_size_2_rank_1.pt", weights_only=False)["state"]
    assert state[0]["exp_avg"].dtype == torch.bfloat16


def a_wrap_policy_by_size_is_refused(verl, tmp_path):
    model = tiny.save(tmp_path / "hf", "llama")
    verl.run(2, model, ("train", 1), ("save", tmp_path / "run"), engine={"wrap_policy": {"min_num_params": 3000}})
    with pytest.raises(reshard.InputError, match=r"fit no way to wrap the model.*--optimizer drop"):
        convert(tmp_path / "run", tmp_path / "out", world_size=3)


def a_hugging_face_model_loads_without_state(verl, tmp_path, family):
    model = tiny.save(tmp_path / "hf", family)
    other = tiny.save(tmp_path / "other", family, seed=1)
    convert(model, tmp_path / "out", world_size=3)
    settings = {"engine": FSDP2, "checkpoint": {"load_contents": ["model"]}}
    loaded = verl.run(3, other, ("resume", tmp_path / "out"), ("train", 2), **settings)
    assert loaded == verl.run(3, model, ("train", 2), **settings)


JOBS = {
    "copy fsdp1": (a_copy_for_as_many_ranks_resumes_bit_for_bit, FSDP1),
    "copy fsdp2": (a_copy_for_as_many_ranks_resumes_bit_for_bit, FSDP2),
    "sft": (the_sft_trainers_ranks_go_on_with_the_same_batches, 0),
    "sft with workers": (the_sft_trainers_ranks_go_on_with_the_same_batches, 2),
    "critic fsdp1": (a_critic_follows_its_actor, FSDP1),
    "critic fsdp2": (a_critic_follows_its_actor, FSDP2),
    "tower fsdp1": (a_tower_that_saw_no_image_has_no_state, FSDP1),
    "tower fsdp2": (a_tower_that_saw_no_image_has_no_state, FSDP2),
    "tower original": (a_tower_that_saw_no_image_has_no_state, ORIGINAL),
    "no family": (a_model_with_no_family_resumes,),
    "bf16": (a_run_in_bf16_keeps_its_narrow_moments,),
    "wrapped by size": (a_wrap_policy_by_size_is_refused,),
    "from hf tied": (a_hugging_face_model_loads_without_state, "qwen2"),
    "from hf buffers": (a_hugging_face_model_loads_without_state, "deepseek_v3"),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.sample("wrapped by size")
def test_other_jobs(job, verl, tmp_path):
    check, *details = JOBS[job]
    check(verl, tmp_path, *details)
