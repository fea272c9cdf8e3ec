"""Train torchtitan's Llama with its own optimizers, and save both as it does: python -m ...titan HF_DIR STEP_FOLDER.

It saves after three steps, and prints the losses of those and of ten more.
"""

import json
import sys
from unittest import mock

import torch
import torch.distributed.checkpoint as dcp
import transformers

from tests.oracle.ranks import stand_ins

sys.modules["torch.utils.tensorboard"] = mock.Mock()
with stand_ins.mocked("datasets", "tyro"):  # they are for its data and its command line
    from torchtitan.components.optimizer import OptimizersContainer
    from torchtitan.models.llama3 import Llama3StateDictAdapter, Transformer, TransformerModelArgs
    from torchtitan.models.llama3.model.args import RoPEScalingArgs

LENGTH, BATCH = 16, 4


def build(folder):
    twin = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = twin.config
    args = TransformerModelArgs(
        dim=config.hidden_size,
        n_layers=config.num_hidden_layers,
        n_heads=config.num_attention_heads,
        n_kv_heads=config.num_key_value_heads,
        vocab_size=config.vocab_size,
        multiple_of=config.intermediate_size,
        norm_eps=config.rms_norm_eps,
        rope_theta=config.rope_parameters["rope_theta"],
        rope_scaling_args=RoPEScalingArgs(scaling_factor=1.0),
        max_seq_len=LENGTH,
    )
    model = Transformer(args)
    model.load_state_dict(Llama3StateDictAdapter(args, None).from_hf(twin.state_dict()))
    return model


def train(model, optimizers, step):
    starts = torch.arange(step * BATCH, (step + 1) * BATCH)[:, None]
    ids = (5 * starts + (1 + starts % 2) * torch.arange(LENGTH + 1)) % 24  # as in ranks/training.py
    optimizers.zero_grad()
    loss = torch.nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizers.step()
    return loss.item()


def main(twin, folder):
    model = build(twin)
    optimizers = OptimizersContainer([model], torch.optim.AdamW, {"lr": 2e-3, "betas": (0.9, 0.95), "weight_decay": 0})
    losses = [train(model, optimizers, step) for step in range(3)]
    dcp.save({**model.state_dict(), "optimizer": optimizers}, checkpoint_id=folder, no_dist=True)
    losses += [train(model, optimizers, step) for step in range(3, 13)]
    print(json.dumps(losses))


if __name__ == "__main__":
    main(*sys.argv[1:])
