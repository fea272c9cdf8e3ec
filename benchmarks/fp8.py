"""Block FP8 to bf16 at DeepSeek-V3's widths, from disk to disk."""

from benchmarks import synthetic
from benchmarks.harness import Bench, convert, warmed
from tests.support.presets import PRESETS

SMALLER = {"num_hidden_layers": 1, "first_k_dense_replace": 0, "num_nextn_predict_layers": 0, "vocab_size": 128}


def run(bench: Bench) -> None:
    config = PRESETS["deepseek-v3"] | SMALLER | {"n_routed_experts": 40}
    source, out = synthetic.save(bench.scratch / "fp8", config, sparse=False), bench.scratch / "out"
    bench.interleave({"fp8": lambda: warmed(convert(source, out, "megatron", "--ep", 8), out)})
    rate = bench.median("fp8", lambda run: run["printed"]["write_bytes"] / 1e9 / run["cpu"])
    bench.figure("FP8 to bf16, GB a CPU-second", rate, at_least=1.2)
