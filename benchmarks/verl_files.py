"""Write a step of a run with Adam's state, as verl's FSDP1 and FSDP2 and as DCP. torch writes each file."""

import functools
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor

from benchmarks.sections.values import CONFIG
from benchmarks.trainer_files import RANKS, empty_state
from tests.support.trainers import as_rank

GROUP = {"lr": 1e-5, "initial_lr": 1e-5, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}


def adam(moments: dict, own_copy: Callable) -> dict:
    """One set of values serves as both moments. `own_copy` makes a rank's part of one."""
    state = {}
    for key, value in moments.items():
        state[key] = {"step": torch.tensor(1.0), "exp_avg": own_copy(value), "exp_avg_sq": own_copy(value)}
    return {"state": state, "param_groups": [GROUP | {"params": list(state)}]}


def flat_parameters(state: dict) -> list[torch.Tensor]:
    by_layer: dict[str, list[torch.Tensor]] = {}
    for key, value in state.items():
        by_layer.setdefault(key.split(".")[2] if ".layers." in key else "", []).append(value.flatten())
    return [torch.cat(values) for values in by_layer.values()]


def main(folder: Path) -> None:
    config, shapes = empty_state(CONFIG | {"num_hidden_layers": 2, "num_experts": 16})
    state = {key: torch.rand(value.shape) for key, value in shapes.items()}
    moments = {key: torch.rand(value.shape) for key, value in shapes.items()}
    flat = flat_parameters(moments)
    actors = {version: folder / f"fsdp{version}/global_step_1/actor" for version in (1, 2)}
    for actor in actors.values():
        config.save_pretrained(actor / "huggingface")
    for rank in range(RANKS):
        with as_rank(rank, (RANKS,)) as mesh:
            by_rows = functools.partial(distribute_tensor, device_mesh=mesh, placements=[Shard(0)], src_data_rank=None)
            optimizers = {
                1: adam(dict(enumerate(one.chunk(RANKS)[rank] for one in flat)), torch.clone),
                2: adam(dict(enumerate(moments.values())), lambda value, cut=by_rows: cut(value.clone())),
            }
            for version, actor in actors.items():
                name = f"world_size_{RANKS}_rank_{rank}.pt"
                torch.save({key: by_rows(value) for key, value in state.items()}, actor / f"model_{name}")
                torch.save(optimizers[version], actor / f"optim_{name}")
                torch.save({"lr_scheduler": None}, actor / f"extra_state_{name}")
    dcp.save({"model": state, "optim": adam(moments, torch.clone)}, checkpoint_id=folder / "dcp/step_1", no_dist=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
