"""How much an epsilon of 1e-5 in place of 1e-6 in latent norms changes a trained model, beside bf16's rounding.

    python -m benchmarks.latent_epsilon MODEL...

It needs no model with latent attention. A latent is a projection of the normed hidden state, as keys and values are,
so this gives each token's keys and values the factor that the other epsilon would give a latent of their size.
"""

import sys

import torch
import transformers

from reshard.forward.rank.prompts import ANSWER, QUESTION


def other_epsilon(module, inputs, output):
    mean_square = output.square().mean(-1, keepdim=True)
    return output * ((mean_square + 1e-6) / (mean_square + 1e-5)).sqrt()


def error(logits, exact):
    return ((logits.float() - exact).norm() / exact.norm()).item()


@torch.no_grad()
def measure(name):
    ids = transformers.AutoTokenizer.from_pretrained(name)(f"{QUESTION} {ANSWER}", return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    exact = model(ids).logits
    projections = [module for key, module in model.named_modules() if key.endswith(("k_proj", "v_proj"))]
    hooks = [module.register_forward_hook(other_epsilon) for module in projections]
    changed = error(model(ids).logits, exact)
    for hook in hooks:
        hook.remove()
    rounded = error(model.bfloat16()(ids).logits, exact)
    print(f"{name}, {ids.numel()} tokens: the epsilon changes the logits by {changed:.1e}, and bf16 by {rounded:.1e}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        measure(name)
