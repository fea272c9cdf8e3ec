"""DeepSpeed trains, saves ZeRO's partitions, and resumes from our universal checkpoint at another size."""

from collections.abc import Mapping
from typing import NamedTuple

import pytest

import reshard
from reshard.errors import InputError
from tests.oracle.deepspeed import DeepSpeed, distance
from tests.oracle.process import RefusedError
from tests.support import tiny

pytestmark = pytest.mark.slow

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
FROZEN = ["layers.0.mlp.up_proj", "layers.1.input_layernorm"]


class Case(NamedTuple):
    family: str
    before: int  # ranks
    after: int
    settings: dict
    changes: Mapping = {}  # for the job that resumes


CASES = {
    "1-bf16": Case("llama", 2, 4, {"stage": 1}),
    "1-fp32-tied": Case("qwen2", 4, 1, {"stage": 1, "dtype": "fp32"}),
    "2-fp16-tied-frozen": Case("qwen2", 2, 1, {"stage": 2, "dtype": "fp16", "frozen": FROZEN}),
    "2-bf16-offload": Case("llama", 4, 2, {"stage": 2, "zero": OFFLOAD}),
    "2-bf16-its-adam": Case("llama", 2, 1, {"stage": 2, "zero": OFFLOAD, "adam": "deepspeed"}),  # g++ builds it
    "2-fp32-experts": Case("glm4_moe", 1, 2, {"stage": 2, "dtype": "fp32"}),
    "2-to-3": Case("llama", 2, 4, {"stage": 2, "dtype": "fp32"}, {"stage": 3}),
    "3-bf16-tied-frozen": Case("qwen2", 2, 1, {"stage": 3, "frozen": FROZEN, "zero": {"sub_group_size": 5000}}),
    "3-fp16-offload": Case("llama", 2, 4, {"stage": 3, "dtype": "fp16", "zero": OFFLOAD}),
    "3-bf16-its-adam": Case("llama", 1, 2, {"stage": 3, "zero": OFFLOAD, "adam": "deepspeed"}),
    "3-fp32-experts": Case("glm4_moe", 4, 2, {"stage": 3, "dtype": "fp32"}),
    "3-to-1": Case("llama", 2, 1, {"stage": 3, "dtype": "fp32"}, {"stage": 1}),
}


@pytest.fixture(scope="module")
def deepspeed(tmp_path_factory):
    with DeepSpeed(tmp_path_factory.mktemp("deepspeed")) as trainer:
        yield trainer


def convert(source, target, like, **options):
    return reshard.convert(source, target, "deepspeed", like=like, executor="local", **options)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.sample("3-bf16-tied-frozen")
def test_training_goes_on_as_if_uninterrupted(name, deepspeed, tmp_path):
    family, before, after, settings, changes = CASES[name]
    model = tiny.save(tmp_path / "hf", family)
    script = ("to universal", tmp_path / "run/global_step3", tmp_path / "script/global_step3")
    whole = deepspeed.run(before, model, ("train", 3), ("save", tmp_path / "run"), script, ("train", 10), **settings)
    accept = ["frozen_parameters"] if "frozen" in settings else []
    convert(tmp_path / "run", tmp_path / "ours", model, accept=accept)

    def resumed(folder, **keywords):
        load = ("load", tmp_path / folder, keywords)
        return deepspeed.run(after, model, load, ("train", 10), **settings | changes, universal=True)

    kept = resumed("ours")
    other_size = deepspeed.run(after, model, ("train", 13), **settings | changes)
    without = resumed("ours", load_optimizer_states=False)
    noise, ours, dropped = (distance(whole, run) for run in (other_size, kept, without))
    print(f"{name}: noise {noise:.2g}, kept {ours:.2g}, dropped {dropped:.2g}")
    assert ours <= 2 * noise < dropped / 4
    for field in ("steps", "samples", "groups", "scale", "buffers"):
        assert kept[field] == whole[field]
    assert kept["client"] == "[Namespace(seed=7), array([0, 1, 2]), tensor([0.5000, 2.0000])]"
    # DeepSpeed's own script makes the same change, so against that there is no noise to allow for.
    assert kept == resumed("script")
    assert reshard.verify(tmp_path / "script", tmp_path / "ours", like=model, optimizer="keep", executor="local").ok


def test_an_older_deepspeed_keeps_the_weight_decay_of_each_group(tmp_path):
    model = tiny.save(tmp_path / "hf", "llama")
    script = ("to universal", tmp_path / "run/global_step3", tmp_path / "script/global_step3")
    settings = {"stage": 3, "dtype": "fp32"}
    with DeepSpeed(tmp_path, "deepspeed") as older:
        whole = older.run(1, model, ("train", 3), ("save", tmp_path / "run"), script, ("train", 2), **settings)
        convert(tmp_path / "run", tmp_path / "ours", model)
        ours, its_own = (
            older.run(1, model, ("load", tmp_path / folder, {}), ("train", 2), **settings, universal=True)
            for folder in ("ours", "script")
        )
    assert ours["groups"] == whole["groups"] != its_own["groups"]


def test_a_round_robin_run_resumes_only_without_that(deepspeed, tmp_path):
    model = tiny.save(tmp_path / "hf", "llama")
    shuffled = {"dtype": "fp32", "zero": {"round_robin_gradients": True}}
    script = ("to universal", tmp_path / "run/global_step3", tmp_path / "script/global_step3")
    whole = deepspeed.run(2, model, ("train", 3), ("save", tmp_path / "run"), script, ("train", 2), **shuffled)
    with pytest.raises(InputError, match="--accept round_robin_gradients"):
        convert(tmp_path / "run", tmp_path / "ours", model)
    convert(tmp_path / "run", tmp_path / "ours", model, accept="round_robin_gradients")
    actions = (("load", tmp_path / "ours", {}), ("train", 2))
    assert distance(whole, deepspeed.run(1, model, *actions, dtype="fp32", universal=True), 2) < 1e-5
    assert distance(whole, deepspeed.run(2, model, *actions, **shuffled, universal=True), 2) > 0.1
    with pytest.raises(InputError, match="mixes up"):
        reshard.inspect(tmp_path / "script", like=model)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.sample("2")
def test_a_job_that_lacks_load_universal_fails(stage, deepspeed, tmp_path):
    """Had the target no `latest`, DeepSpeed would only log that, and start afresh."""
    model = tiny.save(tmp_path / "hf", "llama")
    deepspeed.run(1, model, ("train", 1), ("save", tmp_path / "run"), stage=stage)
    convert(tmp_path / "run", tmp_path / "ours", model)
    with pytest.raises(RefusedError, match=r"size mismatch|Unable to load ZeRO|AssertionError"):
        deepspeed.run(1, model, ("load", tmp_path / "ours", {}), stage=stage)
