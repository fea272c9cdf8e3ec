"""Megatron-LM loads our buckets of remainders at another layout, and then holds the saved state bit for bit."""

import functools
from typing import NamedTuple

import pytest
import torch

import reshard
from tests.formats.megatron.optimizer import precise, saved
from tests.oracle import reference
from tests.support import golden, peers

pytestmark = pytest.mark.slow

BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 3000"
COUNTED = "--overlap-grad-reduce --ddp-num-buckets 7"
FOUR = {"num_hidden_layers": 4}
INTERLEAVED = {"pp": 2, "vpp": 2}
CUT = {"tp": 2, "ep": 2, "etp": 1}


class Job(NamedTuple):
    model: str  # a family, a peer's save or a golden's settings
    before: tuple  # ranks and layout
    after: tuple
    flags: str = ""
    config: dict = {}  # noqa: RUF012
    layers: str = "te"


JOBS = {
    "tied, to VPP and DP": Job("qwen2", (2, {"tp": 2}), (4, INTERLEAVED), BUCKETS, FOUR),
    "tied, from VPP": Job("qwen2", (2, INTERLEAVED), (4, {"tp": 2}), BUCKETS, FOUR, "local"),
    "a number of buckets": Job("qwen2", (1, {}), (2, INTERLEAVED), COUNTED, FOUR),
    "experts in VPP": Job("qwen3_moe", (1, {}), (4, INTERLEAVED | {"ep": 2}), BUCKETS, FOUR),
    "MTP, to a stage with no experts": Job("deepseek_v3", (1, {}), (4, {"pp": 2, "ep": 2}), config={"mtp": 1}),
    "MTP, to ETP": Job("deepseek_v3", (4, {"pp": 2, "ep": 2}), (4, {"tp": 2, "pp": 2}), BUCKETS, {"mtp": 1}),
    "latent, local": Job("deepseek_v3", (1, {}), (2, CUT), BUCKETS, layers="local"),
    "biases, sinks": Job("gpt_oss", (2, CUT), (4, {"tp": 2, "ep": 4, "etp": 1}), BUCKETS),
    "sequential, EP 1": Job("glm4_moe", (2, {"ep": 2}), (2, {"tp": 2, "etp": 1}), "--no-moe-grouped-gemm"),
    "ETP beside EP": Job("qwen3_moe", (2, {"tp": 2}), (4, {"ep": 2, "etp": 2})),
    "a rank of padding alone": Job("llama", (1, {}), (4, {"tp": 4})),
    "a padded copy": Job("qwen2", (4, {"tp": 4}), (4, {"tp": 4})),
    "DeltaNet": Job("bridge_qwen3_next", (1, {}), (2, CUT)),
    "Mamba": Job("bridge_nemotron_h", (2, {"pp": 2}), (2, CUT), BUCKETS),
    "frozen indexers": Job("bridge_glm_moe_dsa", (2, CUT), (2, {"ep": 2}), "--dsa-kernel-backend none"),
    "weights in fp32": Job("bridge_deepseek_v4", (2, {"ep": 2}), (2, {"pp": 2}), "--dsa-kernel-backend none"),
    "no family": Job("megatron_gpt_defaults", (1, {}), (4, {"tp": 2, "pp": 2}), BUCKETS),
}


def _seed(job, folder):
    """Convert the job's model to `seed`, and give the options that any conversion of it needs."""
    options = {}
    if job.model.startswith("megatron_"):
        model = golden.unpack(f"settings/{job.model}", folder) / "ckpt"
        saved.convert(model, folder / "seed", dtype="bf16", **job.before[1])
        return options
    if job.model.startswith("bridge_"):
        model = peers.unpack(job.model, folder) / "hf"
    else:
        model = reference.make(folder / "hf", job.model, **job.config).path
    if job.model == "bridge_qwen3_next":
        options["loader"] = "bridge"
    saved.convert(model, folder / "seed", **job.before[1], **options)
    return options | {"like": model}


@pytest.fixture(scope="module")
def saves(te, tmp_path_factory):
    @functools.cache
    def run(name):
        job = JOBS[name]
        folder = tmp_path_factory.mktemp("saves")
        options = _seed(job, folder)
        flags = [*reshard.args(folder / "seed").flags, "--finetune", *precise.AWARE.split(), *job.flags.split()]
        actions = [("invent gradients",), ("train", 2), *precise.saves(folder)]
        te.run(job.before[0], flags, *actions, layers=job.layers)
        return folder, options

    return run


def assert_same_state(ours, theirs, vocab):
    """A weight in fp32 is its own master. Fused Adam saves a copy of it that it never updates, and we do not."""
    found, wanted = saved.tensors(ours), saved.tensors(theirs)
    keys = [key for key in wanted if key.startswith(saved.STATE)]
    assert {key.split(".")[2] for key in keys} == {"param", "exp_avg", "exp_avg_sq"}
    for key in keys:
        weight = wanted.get(key.removeprefix(precise.MASTERS))
        tensor = weight if weight is not None and weight.dtype == torch.float32 else wanted[key]
        rows = vocab if key.endswith(("word_embeddings.weight", "output_layer.weight")) else None
        assert tensor.any(), f"{key} is all zeros, and would prove nothing"
        assert torch.equal(found[key][:rows], tensor[:rows]), key


@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sample("MTP, to a stage with no experts")
def test_the_job_loads_our_buckets(name, saves, te, tmp_path):
    job = JOBS[name]
    folder, options = saves(name)
    ranks, layout = job.after
    assert saved.convert(folder / "default", tmp_path / "out", **layout, **options).verify["ok"]
    flags = reshard.args(tmp_path / "out").flags
    assert ("local" in flags) == (job.layers == "local")
    if "dsa" in job.flags:
        flags += job.flags.split()
    result = te.run(ranks, flags, ("save", "fully_reshardable", tmp_path / "again"), layers=job.layers)
    assert set(result["steps"]) == {2}
    assert_same_state(tmp_path / "again", folder / "fully_reshardable", reshard.inspect(tmp_path / "out").vocab_size)


@pytest.mark.parametrize("form", ["fully_reshardable", "ranks"])
@pytest.mark.parametrize("name", JOBS)
@pytest.mark.sample("MTP, to a stage with no experts-fully_reshardable", "MTP, to a stage with no experts-ranks")
def test_every_form_gives_the_same_buckets(name, form, saves, tmp_path):
    folder, options = saves(name)
    for source in ("default", form):
        saved.convert(folder / source, tmp_path / source, **JOBS[name].after[1], **options)
    ours, expected = saved.tensors(tmp_path / form), saved.tensors(tmp_path / "default")
    keys = [key for key in expected if "optimizer." in key]
    assert keys and all(torch.equal(ours[key], expected[key]) for key in keys)
    assert reshard.verify(folder / form, tmp_path / "default", executor="local", like=options.get("like")).ok


@pytest.mark.parametrize(("form", "words"), [("default", "do not fit"), ("fully_reshardable", "weight' frozen")])
@pytest.mark.sample("fully_reshardable-weight' frozen")
def test_remainders_of_a_run_that_a_script_froze_are_refused(form, words, te, tmp_path):
    _seed(Job("llama", (1, {}), ()), tmp_path)
    flags = [*reshard.args(tmp_path / "seed").flags, "--finetune", *precise.AWARE.split()]
    te.run(
        1, flags, ("freeze", "self_attention"), ("invent gradients",), ("train", 1), ("save", form, tmp_path / "run")
    )
    with pytest.raises(reshard.InputError, match=f"{words}.*--optimizer drop"):
        saved.convert(tmp_path / "run", tmp_path / "out")
    assert not list((tmp_path / "out").rglob("*.distcp"))
