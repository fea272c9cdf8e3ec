"""`eval` of Granite's first four layers on one long document and many short ones, beside a bare transformers loop."""

import functools
import json
import math
import random
import sys

from benchmarks.harness import RESHARD, WHOLE_TREE, Bench, convert, granite, timed, warmed

LENGTHS = [1100, *[17] * 128]
# One batch for each length, so nothing is padded. Its idle threads do not spin, as those of our ranks do not.
BARE_LOOP = """
import os
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
import itertools, json, sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32)
documents = [json.loads(line)["input_ids"] for line in open(sys.argv[2])]
total = 0.0
with torch.no_grad():
    for _, alike in itertools.groupby(documents, len):
        ids = torch.tensor(list(alike))
        logits = model(ids[:, :-1], use_cache=False).logits
        total += torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum").item()
print(json.dumps({"loss": total / sum(len(ids) - 1 for ids in documents)}))
"""


def run(bench: Bench) -> None:
    model = bench.scratch / "model"
    data = bench.scratch / "data.jsonl"
    timed(convert(granite(), model, "hf", "--layers", "0-3"))
    generator = random.Random(0)
    lines = [json.dumps({"input_ids": generator.choices(range(49152), k=length)}) for length in LENGTHS]
    data.write_text("\n".join(lines))

    evaluate = [*RESHARD, "eval", model, "--data", data, "--executor", "local", "--device", "cpu", "--json"]
    commands = {"eval": [*WHOLE_TREE, *evaluate], "bare loop": [sys.executable, "-c", BARE_LOOP, model, data]}
    bench.time_commands(commands, functools.partial(warmed, remove=None, rehearse=False), rounds=min(bench.rounds, 3))
    ours, theirs = (bench.runs[name][0]["printed"]["loss"] for name in commands)
    if not math.isclose(ours, theirs, abs_tol=1e-4):
        raise RuntimeError(f"eval gives a loss of {ours}, and transformers {theirs}.")
    bench.figure("eval on mixed lengths, times a bare loop's CPU", bench.ratio("eval", "bare loop", "cpu"), at_most=1.2)
