"""Inkling 2 in SGLang, which has only GPU kernels for it. vLLM does not build it without its own tokenizer."""

import reshard
from tests.engines.verdict import LOADS
from tests.support import peers


def test_an_export_with_a_made_config_loads(sglang, tmp_path):
    saved = peers.unpack("bridge_inkling2", tmp_path)
    reshard.convert(saved / "torch_dist", tmp_path / "out", "hf")
    verdict = sglang.load(tmp_path / "out", dtype="bfloat16")
    assert verdict.outcome == LOADS, verdict
