"""DeepSpeed trains and saves, and Megatron-LM goes on from our output."""

import pytest
import torch

import reshard
from reshard.errors import InputError
from tests.formats.megatron.optimizer import saved
from tests.formats.trainers import saves
from tests.oracle.deepspeed import DeepSpeed, distance
from tests.support import peers, tiny, weights

ADAM = ["--min-lr", "0", "--adam-beta2", "0.95", "--adam-eps", "1e-7", "--use-distributed-optimizer"]
CASES = {  # family, DeepSpeed's settings, Megatron's ranks and layout
    "2-bf16-TP2": ("llama", {"stage": 2}, 2, {"tp": 2}),
    "3-fp32-PP2-tied": ("qwen2", {"stage": 3, "dtype": "fp32"}, 2, {"pp": 2}),
    "1-fp32-EP2": ("qwen3_moe", {"stage": 1, "dtype": "fp32"}, 2, {"ep": 2}),
}


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    with DeepSpeed(tmp_path_factory.mktemp("deepspeed")) as trainer:
        yield trainer


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sample("3-fp32-PP2-tied")
def test_megatron_goes_on_as_deepspeed_would_have(name, deepspeed, local, tmp_path):
    family, settings, world, layout = CASES[name]
    dtype = settings.get("dtype", "bf16")
    model = tiny.save(tmp_path / "hf", family, vocab_size=256)
    whole = deepspeed.run(2, model, ("train", 3), ("save", tmp_path / "run"), ("train", 10), **settings)

    def megatron(source, target, flags, *actions, **options):
        saved.convert(source, tmp_path / target, **layout, **options)
        flags = [*reshard.args(tmp_path / target).flags, *flags, "--moe-aux-loss-coeff", "0"]
        return local.run(world, flags, *actions)

    from_the_start = megatron(model, "seed", [*ADAM, "--finetune"], ("train", 13), dtype=dtype)
    kept = megatron(tmp_path / "run", "kept", [], ("train", 10), like=model, optimizer="keep")
    without = megatron(tmp_path / "run", "dropped", ADAM, ("advance", 3), ("train", 10), like=model, dtype=dtype)
    noise, ours, dropped = (distance(whole, run) for run in (from_the_start, kept, without))
    print(f"{name}: noise {noise:.2g}, kept {ours:.2g}, dropped {dropped:.2g}")
    assert ours <= 2 * noise < dropped / 4
    assert (kept["iteration"], kept["samples"]) == (whole["steps"], whole["samples"])
    assert kept["scheduler"] == from_the_start["scheduler"]


@pytest.mark.slow
def test_megatron_finds_its_groups_at_the_rates_that_were_given(local, tmp_path):
    model = tiny.save(tmp_path / "hf", "llama")
    cross(save_zero(tmp_path / "run", model), tmp_path / "out", model, lr=4e-3, min_lr=2e-4)
    result = local.run(1, reshard.args(tmp_path / "out").flags)
    assert [result["scheduler"][name] for name in ("max_lr", "min_lr", "num_steps")] == [4e-3, 2e-4, 28]


def save_zero(folder, model, **settings):
    """A ZeRO 2 save of one rank, whose moments are twice and four times their weights."""
    state = {key: tensor.float() for key, tensor in weights.load(model).items()}
    flat = torch.cat([tensor.flatten() for tensor in state.values()])
    group = {"params": [0], "lr": 1e-4, "initial_lr": 3e-4, "betas": (0.8, 0.9), "eps": 1e-6, "weight_decay": 0.2}
    adam = {"state": {0: {"step": 7, "exp_avg": 2 * flat, "exp_avg_sq": 4 * flat}}, "param_groups": [group | settings]}
    zero = {"partition_count": [1], "single_partition_of_fp32_groups": [flat], "base_optimizer_state": adam}
    module = {key: tensor.bfloat16() for key, tensor in state.items()}
    shapes = {key: tensor.shape for key, tensor in state.items()}
    step = folder / "global_step7"
    step.mkdir(parents=True)
    torch.save({"optimizer_state_dict": zero}, step / "zero_pp_rank_0_mp_rank_00_optim_states.pt")
    torch.save({"module": module, "param_shapes": [shapes], "global_samples": 28}, step / "mp_rank_00_model_states.pt")
    return folder


def cross(source, target, like, **options):
    return saved.convert(source, target, like=like, optimizer="keep", workers=1, **options)


def test_a_moment_is_moved_as_its_weight_is_and_never_shifted(tmp_path):
    model = peers.unpack("bridge_qwen3_next", tmp_path) / "hf"
    cross(save_zero(tmp_path / "run", model), tmp_path / "out", model, loader="bridge", tp=2, vocab_multiple=1)
    found = saved.tensors(tmp_path / "out")
    keys = [key.removeprefix(f"{saved.STATE}param.") for key in found if key.startswith(f"{saved.STATE}param.")]
    assert any("out_norm" in key for key in keys)
    for key in keys:
        master, first, second = (found[f"{saved.STATE}{role}.{key}"] for role in ("param", "exp_avg", "exp_avg_sq"))
        shift = 1 if "out_norm" in key else 0  # Megatron alone stores this norm minus one
        assert torch.equal(first / 2 - shift, master) and torch.equal(second, 2 * first), key
        assert torch.equal(found[key], master.to(found[key].dtype)), key
    assert found["embedding.word_embeddings.weight"].dtype == torch.bfloat16


def test_the_result_and_the_flags_say_what_crossed(tmp_path):
    model = tiny.save(tmp_path / "hf", "llama")
    run = save_zero(tmp_path / "run", model, decoupled_weight_decay=False)
    assert reshard.plan(run, "megatron", like=model).optimizer["kept"] is False
    result = cross(run, tmp_path / "out", model)
    assert {"the learning-rate schedule", "weight decay as an L2 penalty"} <= set(result.not_crossed)
    assert any("the learning-rate schedule" in warning for warning in result.warnings)
    assert reshard.verify(run, tmp_path / "out", like=model, optimizer="keep").ok
    wanted = "--lr 0.0003 --min-lr 0.0 --adam-beta1 0.8 --adam-beta2 0.9 --adam-eps 1e-06 --weight-decay 0.2 --override"
    assert wanted in reshard.args(tmp_path / "out").command
    saved.convert(tmp_path / "out", tmp_path / "again", tp=2)
    assert wanted in reshard.args(tmp_path / "again").command
    other = save_zero(tmp_path / "other", model, eps=1e-5)
    assert reshard.verify(other, tmp_path / "out", like=model).first_mismatch["tensor"] == "eps"


def test_the_rates_are_for_a_crossing_alone(tmp_path):
    model = tiny.save(tmp_path / "hf", "llama")
    run = save_zero(tmp_path / "run", model)
    with pytest.raises(InputError, match="above the peak rate"):
        cross(run, tmp_path / "out", model, min_lr=1e-3)
    with pytest.raises(InputError, match="are for --optimizer keep"):
        saved.convert(run, tmp_path / "out", like=model, min_lr=0)
    cross(run, tmp_path / "out", model, lr=2e-3, min_lr=1e-3)
    assert "--lr 0.002 --min-lr 0.001 " in reshard.args(tmp_path / "out").command


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"maximize": True}, "maximize"), ({"max_coeff": 10.0}, "LAMB"), ({"betas": None}, "betas"), ({"lr": "x"}, "lr")],
    ids=str,
)
def test_anything_but_plain_adam_is_refused(settings, words, tmp_path):
    model = tiny.save(tmp_path / "hf", "llama")
    with pytest.raises(InputError, match=f"{words}.*--optimizer drop"):
        cross(save_zero(tmp_path / "run", model, **settings), tmp_path / "out", model)


def test_a_frozen_parameter_is_refused(tmp_path):
    save = saves.unpack("zero2_llama_frozen_tied", tmp_path)
    with pytest.raises(InputError, match=r"Megatron trains .*layers\.0\.mlp.*frozen"):
        cross(save.source, tmp_path / "out", None)


def test_megatrons_state_does_not_go_to_deepspeed(named, tmp_path):
    with pytest.raises(InputError, match="takes only DeepSpeed's own"):
        saved.convert(named, tmp_path / "out", "deepspeed", optimizer="keep")
