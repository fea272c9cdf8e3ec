"""Adam's state crosses between Megatron-LM and verl, torch's DCP and torchtitan. The trainer that takes it judges.

The trainers' schedules and weight decays differ, so the rate is constant here, and nothing decays.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

import reshard
from tests.formats.trainers import saves
from tests.support import tiny
from tests.support.offline import ROOT

pytestmark = pytest.mark.slow

BEFORE, AFTER = 3, 10  # steps
NOISE = 5e-5  # between two trainers that start from one model in fp32
CONSTANT = {"lr_scheduler_type": "constant", "lr_warmup_steps": 0, "weight_decay": 0.0}
IN_VERL = {"batch": 4, "optimizer": CONSTANT}
IN_MEGATRON = ["--lr-decay-style=constant", "--lr-warmup-iters=0", "--weight-decay=0", "--moe-aux-loss-coeff=0"]
FSDP2 = {"strategy": "fsdp2"}
# Name: family, verl's engine and ranks, how it saves, and Megatron's ranks and layout.
TO_MEGATRON = {
    "fsdp2 moe": ("qwen3_moe", FSDP2, 2, "save", 2, {"ep": 2}),
    "fsdp1 tied": ("qwen2", {}, 4, "save", 2, {"tp": 2}),
    "fsdp1 moe": ("mixtral", {}, 2, "save", 2, {"pp": 2}),
    "dcp tied": ("qwen2", FSDP2, 2, "save_dcp", 2, {"pp": 2}),
    "dcp moe": ("qwen3_moe", FSDP2, 4, "save_dcp", 2, {"ep": 2}),
    "accelerate": ("llama", FSDP2, 2, "save_dcp_apart", 1, {}),
}
# Name: family, Megatron's ranks and layout, and verl's ranks.
TO_VERL = {
    "moe": ("qwen3_moe", 2, {"ep": 2}, 4),
    "tied": ("qwen2", 2, {"tp": 2}, 2),
    "dense": ("llama", 2, {"pp": 2}, 4),
}


def convert(source, target, to, **options):
    return reshard.convert(source, target, to, executor="local", **options)


def distance(losses, whole):
    return max(abs(a - b) for a, b in zip(losses, whole[BEFORE:], strict=True))


def assert_megatron_goes_on(megatron, ranks, source, whole, folder, **options):
    result = convert(source, folder / "kept", "megatron", optimizer="keep", **options)
    assert "the learning-rate schedule" in result.not_crossed
    options.pop("accept", None)
    convert(source, folder / "dropped", "megatron", **options)
    distances = {}
    for name in ("kept", "dropped"):
        flags = [*reshard.args(folder / name).flags, "--use-distributed-optimizer", *IN_MEGATRON]
        distances[name] = distance(megatron.run(ranks, flags, ("advance", BEFORE), ("train", AFTER))["losses"], whole)
    print("kept", distances)
    assert distances["kept"] < NOISE < distances["dropped"] / 100


@pytest.mark.parametrize("case", [*TO_MEGATRON, "torchtitan"])
@pytest.mark.sample("fsdp2 moe")
def test_megatron_goes_on(case, verl, megatron, tmp_path):
    if case == "torchtitan":
        from_torchtitan(megatron, tmp_path)
        return
    family, engine, before, save, after, layout = TO_MEGATRON[case]
    model = tiny.save(tmp_path / "hf", family, vocab_size=256)
    actions = [("train", BEFORE), (save, tmp_path / "run"), ("train", AFTER)]
    whole = verl.run(before, model, *actions, engine=engine, **IN_VERL)["losses"]
    options = {"accept": "data_loader"} if save == "save" else {"like": model}
    assert_megatron_goes_on(megatron, after, tmp_path / "run", whole, tmp_path, **options, **layout)


def from_torchtitan(megatron, tmp_path):
    overlay = ROOT / ".tools/torchtitan"
    if not (overlay / ".installed").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("No torchtitan: run scripts/install-oracles.")
    sizes = {"hidden_size": 32, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 88}
    model = tiny.save(tmp_path / "hf", "llama", vocab_size=256, **sizes)
    command = [sys.executable, "-m", "tests.oracle.titan", model, tmp_path / "run/step-3"]
    printed = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"PYTHONPATH": f"{overlay}:{ROOT}"})
    whole = json.loads(printed.splitlines()[-1])
    assert_megatron_goes_on(megatron, 2, tmp_path / "run", whole, tmp_path, like=model, tp=2)


def test_parameters_with_different_steps_do_not_cross(tmp_path):
    save = saves.unpack("verl_fsdp2_qwen3_moe", tmp_path)
    for path in save.source.glob("optim_*.pt"):
        saved = torch.load(path, weights_only=False)
        saved["state"][4]["step"] += 5
        torch.save(saved, path)
    with pytest.raises(reshard.InputError, match="differ in their step"):
        convert(save.source, tmp_path / "out", "megatron", optimizer="keep")


def test_accelerates_own_state_crosses_from_the_folder_beside_its_weights(tmp_path):
    save = saves.unpack("dcp_accelerate_llama_tied", tmp_path)
    convert(save.source, tmp_path / "out", "megatron", optimizer="keep", tp=2, **save.options)
    assert reshard.verify(save.source, tmp_path / "out", optimizer="keep", **save.options).ok
    next(save.root.rglob("optimizer_0/__1_0.distcp")).unlink()
    with pytest.raises(reshard.InputError, match=r"__1_0\.distcp"):
        convert(save.source, tmp_path / "again", "megatron", optimizer="keep", **save.options)


def test_state_of_only_some_parameters_does_not_cross(tmp_path):
    save = saves.unpack("titan02_qwen3_moe_ep", tmp_path)
    with pytest.raises(reshard.InputError, match="for which it holds none"):
        convert(save.source, tmp_path / "out", "megatron", optimizer="keep", **save.options)


def train_megatron(megatron, ranks, model, folder, dtype, **layout):
    convert(model, folder / "seed", "megatron", dtype=dtype, **layout)
    flags = [*reshard.args(folder / "seed").flags, "--finetune", "--use-distributed-optimizer", *IN_MEGATRON]
    actions = [("train", BEFORE), ("save", "default", folder / "run"), ("train", AFTER)]
    return megatron.run(ranks, [*flags, "--adam-beta2", "0.95"], *actions)["losses"]


@pytest.mark.parametrize("case", TO_VERL)
@pytest.mark.sample("tied")
def test_verl_goes_on(case, verl, megatron, tmp_path):
    family, before, layout, after = TO_VERL[case]
    model = tiny.save(tmp_path / "hf", family, vocab_size=256)
    # The dense model trains in bf16, so its masters are not its weights, and verl in fp32 follows it only roughly.
    dtype, noise = ("bf16", 2e-2) if case == "dense" else ("fp32", NOISE)
    whole = train_megatron(megatron, before, model, tmp_path, dtype, **layout)
    result = convert(tmp_path / "run", tmp_path / "kept", "verl", world_size=after, optimizer="keep")
    assert "the learning-rate schedule" in result.not_crossed
    assert reshard.verify(tmp_path / "run", tmp_path / "kept", from_master=True, optimizer="keep").ok
    kept = verl.run(
        after, model, ("resume", tmp_path / "kept"), ("skip", BEFORE), ("train", AFTER), engine=FSDP2, **IN_VERL
    )
    assert (kept["step"], kept["epoch"], kept["group"]["betas"]) == (BEFORE + AFTER, BEFORE + AFTER, [0.9, 0.95])

    convert(tmp_path / "run", tmp_path / "dropped", "verl", world_size=after)
    actions = [("resume", tmp_path / "dropped"), ("skip", BEFORE), ("train", AFTER)]
    dropped = verl.run(after, model, *actions, engine=FSDP2, checkpoint={"load_contents": ["model"]}, **IN_VERL)
    print("kept", distance(kept["losses"], whole), "dropped", distance(dropped["losses"], whole))
    assert distance(kept["losses"], whole) < noise < distance(dropped["losses"], whole) / 3
