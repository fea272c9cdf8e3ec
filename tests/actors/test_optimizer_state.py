"""Each kind of optimizer state, on Ray and into a bucket: a stopped job ends with the same bytes, and damage shows."""

import re

import pytest
import torch

import reshard
from tests.formats.megatron.optimizer import saved
from tests.formats.trainers import saves
from tests.support import golden
from tests.support.ray_cluster import grow
from tests.support.trials import digests

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(head):
    grow(head)


def verl_fsdp1(folder):
    return saves.unpack("verl_fsdp1_qwen3_moe", folder).source, {"to": "verl", "world_size": 2}


def verl_fsdp2(folder):
    return saves.unpack("verl_fsdp2_qwen3_moe", folder).source, {"to": "verl", "world_size": 2}


def deepspeed(folder):
    return saves.unpack("zero3_llama_frozen_tied", folder).source, {"to": "deepspeed", "accept": "frozen_parameters"}


def muon(folder):
    return golden.unpack("field/muon", folder) / "ckpt", {"to": "megatron", "tp": 2}


def remainders(folder):
    """Megatron-LM's save of Adam by name, with each master cut to its low half as a precision-aware job saves it."""
    run = golden.unpack("v021_llama_tp2dp2_optim_fully_reshardable", folder) / "torch_dist"
    for chunk in chunks(run, rf"{saved.STATE}param\."):
        edit(run, chunk, lambda master: master.view(torch.int32).short().float())
    config = saved.folder(run) / "run_config.yaml"
    settings = r"(use_precision_aware_optimizer|store_param_remainders): \w+"
    config.write_text(re.sub(settings, r"\1: true", config.read_text()))
    return run, {"to": "megatron", "tp": 2}


def stop(stage, done, total):
    if stage == "Reading back":
        raise KeyboardInterrupt


def chunks(run, pattern):
    return [(item.fqn, tuple(item.offset)) for item in saved.index(run).storage_data if re.search(pattern, item.fqn)]


def edit(run, chunk, change):
    key, offset = chunk
    saved.edit_chunk(run, (key, key), offset, change)


def flip_a_byte_of_state(target):
    """Of a momentum, a remainder or Adam's first moment, where torch finds it."""
    if list(target.glob("iter_*")):
        edit(target, min(chunks(target, r"momentum_buffer|bucket_idx_0\.param")), flipped)
        return
    if ranks := list(target.rglob("optim_*_rank_0.pt")):
        [path] = ranks
        moment = torch.load(path, weights_only=False)["state"][0]["exp_avg"]
        moment = getattr(moment, "_local_tensor", moment)
    else:
        path = min(target.rglob("exp_avg.pt"))
        moment = torch.load(path)
    data = bytearray(path.read_bytes())
    data[data.index(moment.numpy().tobytes())] ^= 1
    path.write_bytes(data)


def flipped(tensor):
    tensor.view(-1).view(torch.uint8)[-2] ^= 1
    return tensor


@pytest.mark.parametrize("make", [verl_fsdp1, verl_fsdp2, deepspeed, muon, remainders])
@pytest.mark.sample("verl_fsdp1")
def test_a_stopped_job_on_ray_ends_with_the_local_bytes(make, cluster, bucket, tmp_path):
    source, options = make(tmp_path)
    local = tmp_path / "local"
    reshard.convert(source, local, executor="local", **options)
    on_ray = options | {"executor": "ray", "dst_options": bucket.options}
    with pytest.raises(KeyboardInterrupt):
        reshard.convert(source, f"{bucket.url}/out", on_progress=stop, **on_ray)
    result = reshard.convert(source, f"{bucket.url}/out", **on_ray)
    assert result.resumed_bytes and result.verify["ok"]
    assert digests((bucket, "out")) == digests(local)

    flip_a_byte_of_state(local)
    assert "#" in reshard.verify(source, local, executor="local").first_mismatch["tensor"]
    assert not reshard.verify(local, executor="local").ok
