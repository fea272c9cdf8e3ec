"""Train with DeepSpeed's own engine, save_checkpoint and load_checkpoint, on its CPU accelerator."""

import argparse
import json
import os
import sys

os.environ["DS_ACCELERATOR"] = "cpu"

import deepspeed
import numpy as np
import torch
import torch.distributed as dist
import transformers
from deepspeed.checkpoint import ds_to_universal

# The one stand-in: gloo sums, in place of a shared-memory kernel that would be compiled at each start.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
# It asks for oneDNN's fp16, and torch has slower kernels of its own on any CPU.
deepspeed.get_accelerator().is_fp16_supported = lambda: True
deepspeed.utils.logger.setLevel("ERROR")
transformers.LlamaForCausalLM  # noqa: B018  (imported once, before the ranks are forked)

# The data and the schedule are those of training.py, so that a run can go on in Megatron.
LENGTH, BATCH = 16, 4
PEAK_RATE, DECAY = 2e-3, 0.1
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def rate(step):
    """From half of the peak up to it in five steps, and then down to zero at the twentieth."""
    return 0.5 + step / 10 if step <= 5 else (20 - step) / 15


def run(job):
    """Each action is ["train", steps], ["save", path], ["load", path, keywords] or
    ["to universal", step's folder, new folder].
    """
    torch.set_num_threads(1)
    engine = _engine(job)
    losses = []
    client = None
    for action, *details in job["actions"]:
        if action == "train":
            losses += [_step(engine) for _ in range(*details)]
        elif action == "save":
            own = {"options": argparse.Namespace(seed=7), "seen": np.arange(3), "best": torch.tensor([0.5, 2.0])}
            engine.save_checkpoint(details[0], client_state=own)
        elif action == "load":
            path, client = engine.load_checkpoint(details[0], **details[1])
            assert path, "DeepSpeed found no checkpoint"
            client = repr([client[name] for name in ("options", "seen", "best")])
        elif dist.get_rank() == 0:
            _to_universal(*details)
    result = {
        "losses": losses,
        "steps": engine.global_steps,
        "samples": engine.global_samples,
        "groups": [[group["lr"], group["weight_decay"]] for group in engine.optimizer.param_groups],
        "scale": engine.optimizer.loss_scaler.cur_scale if job["dtype"] == "fp16" else None,
        "buffers": {name: buffer.sum().item() for name, buffer in engine.module.named_buffers() if "e_score" in name},
        "client": client,
    }
    if dist.get_rank() == 0:
        with open(job["result"], "w") as file:
            json.dump(result, file)


def _engine(job):
    model = transformers.AutoModelForCausalLM.from_pretrained(job["model"], dtype=DTYPES[job["dtype"]]).train()
    trained = []
    for name, parameter in model.named_parameters():
        parameter.requires_grad = not any(part in name for part in job.get("frozen", ()))
        if parameter.requires_grad:
            trained.append(parameter)
    groups = [
        {"params": [one for one in trained if one.ndim > 1], "weight_decay": DECAY},
        {"params": [one for one in trained if one.ndim == 1], "weight_decay": 0.0},
    ]
    adam = deepspeed.ops.adam.DeepSpeedCPUAdam if job.get("adam") == "deepspeed" else torch.optim.AdamW
    optimizer = adam(groups, lr=PEAK_RATE, betas=(0.9, 0.95), eps=1e-7)
    config = {
        "train_batch_size": BATCH,
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": job["stage"], "reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000},
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": job["dtype"] == "bf16"},
        "fp16": {"enabled": job["dtype"] == "fp16", "initial_scale_power": 3, "loss_scale_window": 2},
        "checkpoint": {"load_universal": job.get("universal", False)},
    }
    config["zero_optimization"] |= job.get("zero", {})
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def _step(engine):
    """The data follow from the samples consumed, so a run that lost that count sees others."""
    first = engine.global_samples
    total = torch.zeros(())
    for start in range(first + dist.get_rank(), first + BATCH, dist.get_world_size()):
        ids = (5 * start + (1 + start % 2) * torch.arange(LENGTH + 1)[None]) % 24
        loss = torch.nn.functional.cross_entropy(engine(ids[:, :-1]).logits[0].float(), ids[0, 1:])
        engine.backward(loss)
        engine.step()
        total += loss.detach() / BATCH
    dist.all_reduce(total)
    return total.item()


def _to_universal(source, target):
    flags = ["--input_folder", source, "--output_folder", target, "--num_extract_workers", "1"]
    sys.argv = ["ds_to_universal.py", *flags, "--num_merge_workers", "1"]
    ds_to_universal.main(ds_to_universal.parse_arguments())
