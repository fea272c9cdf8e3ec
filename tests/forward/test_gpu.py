"""All that needs a real GPU. `make test-gpu` runs it, and test_pretend_gpu.py runs the same path without one."""

import contextlib
import json
import subprocess
import sys

import pytest
import torch

import reshard
from reshard.api import _forward
from reshard.forward.driver.local import LocalGroup
from tests.forward import block_kinds, faults, hardware
from tests.forward.helpers import convert, located, open_side
from tests.support import golden, tiny

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.skipif(not hardware.GPUS, reason="no GPU")]
DTYPES = ["fp32", "bf16"]
WIDE = {"hidden_size": 128, "head_dim": 32, "moe_intermediate_size": 64}  # enough for tensor cores and grouped GEMM


@pytest.fixture(scope="module")
def group():
    with LocalGroup("gpu") as ranks:
        yield ranks


@pytest.fixture(autouse=True)
def on_our_ranks(group, monkeypatch):
    """Starting ranks takes longer than a check, so the commands that run in this process share them."""
    monkeypatch.setattr(_forward, "LocalGroup", lambda device: contextlib.nullcontext(group))


def assert_passed(result, dtype="fp32"):
    assert not result["mismatches"], [mismatch["message"] for mismatch in result["mismatches"]]
    assert (result["ok"], result["device"], result["dtype"]) == (True, "gpu", dtype)
    if dtype == "fp32":  # TF32 would give ten times this
        assert result["whole_model"]["all"]["max_error"] < 1e-4


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("family", block_kinds.FAMILIES)
def test_each_kind_of_block(family, dtype, tmp_path):
    _, done = block_kinds.convert(family, tmp_path, verify="forward", verify_dtype=dtype, device="gpu")
    assert_passed(done.verify["forward"], dtype)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_swapped_experts_are_named(to, dtype, run, tmp_path):
    model = tiny.build("qwen3_moe", **WIDE)
    model.save_pretrained(tmp_path / "hf")
    target = convert(tmp_path / "hf", tmp_path / "out", to, ep=2)
    result = run(tmp_path / "hf", target, dtype)
    assert_passed(result, dtype)
    assert (result["backend"], result["world_size"]) == ("nccl", min(2, hardware.GPUS))
    with torch.no_grad():
        where = faults.swapped_experts(model)
    model.save_pretrained(tmp_path / "wrong")
    assert located(run(tmp_path / "wrong", target, dtype)) == (1, *where)


def test_a_quantised_source(run, tmp_path):
    source = golden.unpack("quantised/quant_fp8_ue8m0", tmp_path) / "quantised"
    assert_passed(run(source, convert(source, tmp_path / "out", dtype="fp32")))


def test_an_adapter(run, tmp_path):
    root = golden.unpack("peer_swift_qwen3_moe_lora_tp2ep2", tmp_path)
    result = run(open_side(root / "torch_dist", like=root / "hf", adapter=root / "adapter"), root / "merged_hf")
    assert (located(result), result["device"]) == (None, "gpu")


@pytest.mark.parametrize(("dtype", "error"), [("fp32", 1e-4), ("bf16", 0.05)])
def test_eval(dtype, error, tmp_path):
    ids = torch.arange(5, 45)[None]
    with torch.no_grad():
        wanted = float(tiny.build("mixtral")(ids, labels=ids).loss)
    (tmp_path / "data.jsonl").write_text(json.dumps({"input_ids": ids[0].tolist()}))
    source = tiny.save(tmp_path / "hf", "mixtral")
    for model in (source, convert(source, tmp_path / "out")):
        result = reshard.eval(model, tmp_path / "data.jsonl", dtype=dtype, executor="local", device="gpu")
        assert (result.loss, result.device) == (pytest.approx(wanted, abs=error), "gpu")


@pytest.mark.parametrize("executor", ["local", "ray"])
def test_the_command_finds_the_gpu_by_itself(executor, tmp_path):
    if executor == "ray" and (hardware.PRETEND or not hardware.version("ray")):
        pytest.skip("Not run: ranks as Ray actors. That needs Ray and a real GPU.")
    source = tiny.save(tmp_path / "hf", "qwen3_moe", **WIDE)
    flags = ["--to", "megatron", "--verify", "forward", "--executor", executor, "--json"]
    printed = subprocess.check_output([sys.executable, "-m", "reshard", "convert", source, tmp_path / "out", *flags])
    assert_passed(json.loads(printed)["verify"]["forward"])


@pytest.mark.skipif(hardware.GPUS < 2, reason="Not run: NCCL between ranks. That needs two GPUs.")
@pytest.mark.parametrize("layout", [{"tp": 2, "ep": 2, "etp": 1}, {"pp": 2}], ids=["tp and ep", "pp"])
def test_two_gpus(layout, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "deepseek_v3")
    result = run(source, convert(source, tmp_path / "out", **layout))
    assert_passed(result)
    assert result["world_size"] == 2


@pytest.mark.skipif(
    not hardware.version("transformer-engine"), reason="Not run: Transformer Engine's kernels. It is not installed."
)
def test_transformer_engine(run, tmp_path):
    source = tiny.save(tmp_path / "hf", "qwen3_moe", **WIDE)
    result = run(source, convert(source, tmp_path / "out"))
    assert_passed(result)
    assert result["target"]["spec"] == "Transformer Engine spec with grouped GEMM"
