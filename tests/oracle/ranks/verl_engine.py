"""Train with verl's own FSDP engine, which builds, wraps, clips and steps, and saves with its FSDPCheckpointManager."""

import itertools
import json
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader

from tests.oracle.ranks import verl_on_cpu

with verl_on_cpu.importing():
    from verl.trainer.config import CheckpointConfig
    from verl.utils.checkpoint import CheckpointHandler
    from verl.utils.checkpoint.checkpoint_manager import find_latest_ckpt_path, get_checkpoint_tracker_filename
    from verl.workers.config import FSDPEngineConfig, FSDPOptimizerConfig, HFModelConfig
    from verl.workers.engine.fsdp.transformer_impl import FSDPEngine

LENGTH, SAMPLES = 16, 1200
# The rate still rises at the step where a run resumes.
OPTIMIZER = {
    "lr": 2e-3,
    "lr_warmup_steps": 5,
    "lr_scheduler_type": "cosine",
    "total_training_steps": 20,
    "zero_indexed_step": False,
}
IN_FP32 = {"param_dtype": "fp32", "reduce_dtype": "fp32", "buffer_dtype": "fp32"}


def run(job):
    """Each action is ["train", steps], ["load", folder], or another method of the trainer with its argument."""
    engine = _engine(job)
    trainer = (_Supervised if job.get("trainer") == "sft" else _Reinforced)(engine, job)
    losses = []
    for action, detail in job["actions"]:
        if action == "train":
            losses += [trainer.train() for _ in range(detail)]
        elif action == "load":
            engine.load_checkpoint(detail)
        else:
            getattr(trainer, action)(detail)
    if dist.get_rank() == 0:
        settings = {name: value for name, value in engine.optimizer.param_groups[0].items() if name != "params"}
        result = {"losses": losses, "step": trainer.step, "group": settings, "epoch": engine.lr_scheduler.last_epoch}
        Path(job["result"]).write_text(json.dumps(result))


def _engine(job):
    model = {"load_tokenizer": False, "use_remove_padding": False, "enable_gradient_checkpointing": False}
    engine = FSDPEngine(
        HFModelConfig(path=job["model"], **model | job.get("model_config", {})),
        FSDPEngineConfig(**{"use_torch_compile": False, "mixed_precision": IN_FP32} | job["engine"]),
        FSDPOptimizerConfig(**OPTIMIZER | job.get("optimizer", {})),
        CheckpointConfig(**job.get("checkpoint", {})),
    )
    torch.manual_seed(dist.get_rank())
    engine.initialize()
    engine.module.train()
    return engine


class _Reinforced:
    """As verl's PPO trainer lays a run out: a folder for each model, and one data loader for all ranks."""

    def __init__(self, engine, job):
        self.engine = engine
        self.batch = job.get("batch", 12)
        self.loader = self._loader(job)
        self.step = 0
        self._batches = None

    def _loader(self, job):
        return StatefulDataLoader(range(SAMPLES), self.batch, generator=torch.Generator())  # it is no rank's

    def _samples(self, batch):
        return batch[dist.get_rank() :: dist.get_world_size()]

    def _next(self):
        self._batches = self._batches or iter(self.loader)
        self.step += 1
        return self._samples(next(self._batches))[:, None]

    def train(self):
        starts = self._next()
        ids = (5 * starts + (1 + starts % 2) * torch.arange(LENGTH + 1)) % 24  # as in training.py
        self.engine.optimizer_zero_grad()
        logits = self.engine.module(input_ids=ids[:, :-1], use_cache=False).logits.float()
        targets = ids[:, 1:].flatten()
        if logits.shape[-1] == 1:  # a critic
            share = (logits.flatten() - targets / 24).square().sum()
        else:
            share = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, reduction="sum")
        share = share / (self.batch * LENGTH)
        (share * dist.get_world_size()).backward()  # FSDP takes the ranks' mean
        self.engine.optimizer_step()
        self.engine.lr_scheduler_step()
        loss = share.detach()
        dist.all_reduce(loss)
        return loss.item()

    def advance(self, steps):
        for _ in range(steps):
            self._next()
            self.engine.lr_scheduler_step()

    def skip(self, batches):
        """Another trainer's data loader does not cross."""
        self._batches = itertools.islice(self.loader, batches, None)

    def save_dcp(self, run):
        """As torch's own recipe does."""
        model, optimizer = get_state_dict(self.engine.module, self.engine.optimizer)
        dcp.save({"model": model, "optim": optimizer}, checkpoint_id=f"{run}/step_{self.step}")

    def save_dcp_apart(self, run):
        """As accelerate does."""
        model, optimizer = get_state_dict(self.engine.module, self.engine.optimizer)
        dcp.save({"model": model}, checkpoint_id=f"{run}/checkpoint-{self.step}/pytorch_model_fsdp_0")
        dcp.save({"optimizer": optimizer}, checkpoint_id=f"{run}/checkpoint-{self.step}/optimizer_0")

    def _role(self):
        return "critic" if self.engine.model_config.model_type == "value_model" else "actor"

    def save(self, run):
        folder = Path(run, f"global_step_{self.step}")
        self.engine.save_checkpoint(str(folder / self._role()), global_step=self.step)
        if dist.get_rank() == 0:
            torch.save(self.loader.state_dict(), folder / "data.pt")
            Path(get_checkpoint_tracker_filename(run)).write_text(str(self.step))

    def resume(self, run):
        folder = Path(find_latest_ckpt_path(run))
        self.step = int(folder.name.removeprefix("global_step_"))
        self.engine.load_checkpoint(str(folder / self._role()))
        if (folder / "data.pt").exists():
            self.loader.load_state_dict(torch.load(folder / "data.pt", weights_only=False))


class _Supervised(_Reinforced):
    """As its SFT trainer does, through its own CheckpointHandler: one model, and a data loader for each rank."""

    def _loader(self, job):
        sampler = DistributedSampler(range(SAMPLES), shuffle=True, drop_last=True)
        size = self.batch // dist.get_world_size()
        workers = job.get("data_workers", 0)
        return StatefulDataLoader(range(SAMPLES), size, sampler=sampler, num_workers=workers, drop_last=True)

    def _samples(self, batch):
        return batch

    def save(self, run):
        CheckpointHandler(self.engine, self.loader, default_local_dir=run).save_checkpoint(self.step)

    def resume(self, run):
        self.step = CheckpointHandler(self.engine, self.loader, default_local_dir=run).load_checkpoint()
