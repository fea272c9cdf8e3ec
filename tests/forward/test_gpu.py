"""The check on real GPUs. test_pretend_gpu.py runs the same path without one."""

import importlib.util

import pytest
import torch

from reshard.forward.driver.local import LocalGroup
from tests.forward import faults
from tests.forward.helpers import convert, located
from tests.support import tiny

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]


@pytest.fixture(scope="module")
def group():
    with LocalGroup("gpu") as ranks:
        yield ranks


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_the_check_runs_on_gpus(dtype, to, run, tmp_path):
    model = tiny.build("qwen3_moe", hidden_size=128, head_dim=32, moe_intermediate_size=64)
    model.save_pretrained(tmp_path / "hf")
    result = run(tmp_path / "hf", convert(tmp_path / "hf", tmp_path / "out", to, ep=2), dtype)
    assert (located(result), result["device"], result["backend"]) == (None, "gpu", "nccl")
    assert result["world_size"] == min(2, torch.cuda.device_count())
    if importlib.util.find_spec("transformer_engine"):
        assert result["target"]["spec"] == "Transformer Engine spec with grouped GEMM"
    with torch.no_grad():
        where = faults.swapped_experts(model)
    model.save_pretrained(tmp_path / "wrong")
    assert located(run(tmp_path / "wrong", tmp_path / "out", dtype)) == (1, *where)
