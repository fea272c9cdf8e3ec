"""The flags of Megatron-LM's precision-aware optimizers, and their master weights as torch computes them."""

import torch

from tests.formats.megatron.optimizer import saved

AWARE = "--use-distributed-optimizer --use-precision-aware-optimizer"
OFFLOAD = f"{AWARE} --optimizer-cpu-offload --optimizer-offload-fraction"
BF16_MOMENTS = "--exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
KINDS = {
    "offload": f"{OFFLOAD} 1.0 --overlap-cpu-optimizer-d2h-h2d",
    "half offload": f"{OFFLOAD} 0.5",
    "remainders": AWARE,
    "remainders, bf16 moments": f"{AWARE} {BF16_MOMENTS} --main-grads-dtype bf16 --grad-reduce-in-bf16",
    "remainders, fp8 moments": f"{AWARE} --exp-avg-dtype fp8 --exp-avg-sq-dtype fp16",
    "fp16 masters": f"{AWARE} --main-params-dtype fp16 --exp-avg-dtype fp16 --exp-avg-sq-dtype fp16",
    "bf16 moments, FP8 recipe": f"{AWARE} {BF16_MOMENTS} --fp8-recipe blockwise",
}
FORMS = ("default", "fully_reshardable", "ranks")
MASTERS = f"{saved.STATE}param."


def saves(folder):
    """The actions that save in every form."""
    return [("save", form, folder / form) for form in FORMS]


def masters(run, kind):
    """Those of a save by name, by their weights' keys."""
    held = saved.tensors(run)
    found = {key.removeprefix(MASTERS): tensor for key, tensor in held.items() if key.startswith(MASTERS)}
    if not kind.startswith("remainders"):
        return found
    return {key: (held[key].float().view(torch.int32) + low.int()).view(torch.float32) for key, low in found.items()}
