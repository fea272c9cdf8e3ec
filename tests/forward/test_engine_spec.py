"""As much of the GPU path as a CPU can run: Transformer Engine's modules are built on meta, surveyed and filled."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.forward.helpers import convert
from tests.support import tiny

ROOT = Path(__file__).parents[2]
ENGINE = ROOT / ".tools/transformer-engine"


@pytest.mark.slow
def test_the_engine_spec_loads_with_grouped_experts(tmp_path):
    if not (ENGINE / ".installed").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)("No Transformer Engine: run scripts/install-oracles.")
    paths, totals = [], []
    for family in ("llama", "deepseek_v3", "gpt_oss"):
        source = tiny.save(tmp_path / family, family, vocab_size=384)  # no padding
        for to in ("megatron", "megatron-legacy"):
            paths.append(convert(source, tmp_path / f"{family}-{to}", to))
            totals.append(
                sum(
                    float(value.double().abs().sum())
                    for value in tiny.build(family, vocab_size=384).state_dict().values()
                )
            )
    environment = os.environ | {"PYTHONPATH": f"{ENGINE}{os.pathsep}{ROOT}", "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([sys.executable, "-m", "tests.forward.engine_rank", *paths], env=environment)
    for number, (found, total) in enumerate(zip(json.loads(output.splitlines()[-1]), totals, strict=True)):
        spec = "Transformer Engine spec" + " with grouped GEMM" * (number >= 2)
        assert found == {"spec": spec, "problems": [], "differing": [], "total": pytest.approx(total, 1e-9)}
