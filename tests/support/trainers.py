"""Save a state dict as a trainer's ranks would. The DTensors are torch's own, made one rank at a time."""

import contextlib
import math

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore


@contextlib.contextmanager
def as_rank(rank, shape):
    dist.init_process_group("fake", rank=rank, world_size=math.prod(shape), store=FakeStore())
    try:
        yield init_device_mesh("cpu", shape)
    finally:
        dist.destroy_process_group()


def save_verl(folder, state, config, shape=(3,), place=lambda key, value: [Shard(0)]):
    """`place` gives a tensor's placements, or None for a plain copy on every rank."""
    config.save_pretrained(folder / "huggingface")
    for rank in range(world := math.prod(shape)):
        with as_rank(rank, shape) as mesh:
            own = {
                key: distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)
                if value.ndim and (placements := place(key, value))
                else value
                for key, value in state.items()
            }
            torch.save(own, folder / f"model_world_size_{world}_rank_{rank}.pt")
    return folder
