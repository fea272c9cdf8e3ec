"""Real nanotron 0.4 loads our output at TP 2, and transformers says what it should compute."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from tests.formats.nanotron.helpers import convert, save_tiny
from tests.support.offline import ROOT

pytestmark = pytest.mark.slow
INSTALLED = ROOT / ".tools/nanotron"
RANKS = 2
CASES = {
    "as saved": (False, {"tp": 2, "rope_interleaved": True}),
    "tied": (True, {"tp": 2, "rope_interleaved": True}),
    "from another layout": (False, {"tp": 4, "pp": 2, "rope_interleaved": True}),
    "not interleaved": (False, {"tp": 2}),
}


def run_ranks(folders, scratch):
    settings = {"WORLD_SIZE": str(RANKS), "MEET": str(scratch / "meet"), "PYTHONPATH": str(INSTALLED)}
    command = [sys.executable, "-P", Path(__file__).with_name("real.py"), *folders]
    with (scratch / "log").open("w") as log:
        environments = [os.environ | settings | {"RANK": str(rank), "OMP_NUM_THREADS": "1"} for rank in range(RANKS)]
        ranks = [subprocess.Popen(command, env=env, stdout=log, stderr=log) for env in environments]
    try:
        assert all(rank.wait(timeout=600) == 0 for rank in ranks), (scratch / "log").read_text()
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    """For each case, the largest difference between nanotron's logits and transformers'."""
    if not (INSTALLED / ".installed").exists():
        (pytest.fail if "CI" in os.environ else pytest.skip)("nanotron is missing. Run scripts/install-nanotron.")
    scratch = tmp_path_factory.mktemp("real")
    ids = torch.randint(301, (2, 24), generator=torch.Generator().manual_seed(0))
    rope, wanted = {"rope_type": "default", "rope_theta": 10000.0}, {}
    for case, (tied, options) in CASES.items():
        source = save_tiny(scratch / f"{case} hf", "llama", tie_word_embeddings=tied, rope_parameters=rope)
        torch.save(ids, convert(source, scratch / case, "nanotron", **options) / "ids.pt")
        with torch.no_grad():
            wanted[case] = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)(ids).logits
    run_ranks([scratch / case for case in CASES], scratch)
    got = {case: torch.cat([torch.load(scratch / case / f"logits{r}.pt") for r in range(RANKS)], -1) for case in CASES}
    return {case: float((got[case][..., :301] - wanted[case]).abs().max()) for case in CASES}


@pytest.mark.parametrize("case", ["as saved", "tied", "from another layout"])
def test_nanotron_matches_transformers(case, errors):
    assert errors[case] < 1e-4


def test_the_other_rope_order_does_not_match(errors):
    assert errors["not interleaved"] > 0.1
