"""The trained Granite, converted with no flag but the layout, trains in Megatron-LM and comes back as a Granite.

    python -m tests.long.granite_training DIR

Megatron-LM gets the flags that `reshard args` prints, and no hooks. It needs scripts/install-oracles, and 16 GiB.
"""

import sys
from pathlib import Path

import torch
import transformers

import reshard
from benchmarks.harness import granite
from reshard.forward.rank.prompts import ANSWER
from tests.oracle.trainer import Trainer

STEPS = 3
BATCH = (4, 17)  # the trainer's: each row is 16 tokens and the one that follows
# Adam's state would not fit in memory.
SGD = "--optimizer sgd --sgd-momentum 0 --lr 2e-2 --min-lr 2e-2 --lr-warmup-iters 0 --lr-warmup-init 0 --no-save-optim"


@torch.no_grad()
def logits(folder, ids):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids).logits


def main(folder):
    tokens = transformers.AutoTokenizer.from_pretrained(granite())(ANSWER, return_tensors="pt").input_ids[0]
    batch = tokens[: BATCH[0] * BATCH[1]].view(BATCH)
    ids = batch[:, :-1]
    before = logits(granite(), ids)
    wanted = torch.nn.functional.cross_entropy(before.flatten(0, 1), batch[:, 1:].flatten()).item()

    converted = reshard.convert(granite(), folder / "mcore", "megatron", pp=2)
    assert converted.warnings == converted.differences == []
    flags = [*reshard.args(folder / "mcore").flags, "--finetune", *SGD.split()]
    actions = [
        ("train on", [batch.tolist()] * STEPS),
        ("save", "default", folder / "run"),
        ("logits", ids.tolist(), folder / "logits"),
    ]
    with Trainer("local", folder) as trainer:
        losses = trainer.run(2, flags, *actions)["losses"]
    print(f"transformers' loss in fp32: {wanted:.4f}. Megatron-LM's in bf16: {', '.join(f'{x:.4f}' for x in losses)}")
    assert abs(losses[0] - wanted) < 0.01 * wanted and losses[-1] < losses[0]

    trained = torch.load(folder / "logits/1.pt")["logits"][..., : before.shape[-1]]
    print(f"Training moved the logits by up to {(trained - before).abs().max():.2g}")
    for name, like in (("with --like", granite()), ("alone", None)):
        exported = reshard.convert(folder / "run", folder / name, "hf", like=like)
        error = (logits(folder / name, ids)[..., : before.shape[-1]] - trained).abs().max().item()
        print(f"Exported {name} as {exported.family}: the logits are within {error:.1e} of the trained model's")
        assert exported.family == "granitemoe" and error < 1e-3


if __name__ == "__main__":
    main(Path(sys.argv[1]))
