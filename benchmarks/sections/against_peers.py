"""A 2.5 GB Qwen3-MoE to torch_dist and back, beside ms-swift, mbridge and Megatron Bridge on the CPU."""

import functools
import sys

from benchmarks.harness import Bench, convert, timed, warmed

PEERS = ("swift", "mbridge", "bridge")
MAKE = """
import sys, torch, transformers
from benchmarks.peers.tokenizer import write_tokenizer
config = transformers.Qwen3MoeConfig(
    vocab_size=98304, hidden_size=1024, num_hidden_layers=10, num_attention_heads=16, num_key_value_heads=4,
    head_dim=128, num_experts=64, moe_intermediate_size=512, num_experts_per_tok=8, norm_topk_prob=True)
model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
model.save_pretrained(sys.argv[1], max_shard_size="1GB")
write_tokenizer(sys.argv[1])
"""


def run(bench: Bench) -> None:
    hf, mcore, back = (bench.scratch / name for name in ("hf", "mcore", "back"))
    timed([sys.executable, "-c", MAKE, hf])
    jobs = {}
    for name in ("reshard", *PEERS):
        peer = [sys.executable, "-m", "benchmarks.peers.peer", name]
        there = convert(hf, mcore, "megatron") if name == "reshard" else [*peer, "import", hf, mcore]
        home = convert(mcore, back, "hf") if name == "reshard" else [*peer, "export", hf, mcore, back]
        jobs[f"{name} to torch_dist"] = functools.partial(warmed, there, mcore, rehearse=False)
        jobs[f"{name} to HF"] = functools.partial(warmed, home, back, rehearse=False)
    bench.interleave(jobs)
    if failed := [name for name, runs in bench.runs.items() if any(run["printed"].get("error") for run in runs)]:
        raise RuntimeError(f"these did not convert: {failed}")
    for way in ("to torch_dist", "to HF"):
        ours = f"reshard {way}"
        theirs = [f"{name} {way}" for name in PEERS]
        bench.figure(
            f"{way}, times as fast as the best peer", min(bench.ratio(job, ours) for job in theirs), at_least=10
        )
        working = min(
            bench.ratio(job, ours, lambda run: run["wall"] - run["printed"].get("import_seconds", 0)) for job in theirs
        )
        bench.figure(f"{way}, the same without the peers' imports", working)
        share = max(bench.ratio(ours, job, "peak_mib") for job in theirs)
        bench.figure(f"{way}, share of the leanest peer's memory", share, at_most=0.1)
