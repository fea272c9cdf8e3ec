"""What a run saves beside its model and optimizer: its generators, its data loader, and a step to run again."""

import types

import torch
from megatron.core import rerun_state_machine
from megatron.core.tensor_parallel import random
from megatron.training import checkpointing, global_vars


def use_cpu_generator():
    """The CPU's generator stands in for the GPU's, so that dropout draws from the streams that Megatron tracks."""
    torch.cuda.manual_seed = torch.manual_seed
    torch.cuda.set_rng_state = random._set_cuda_rng_state = lambda state, *args, **kwargs: torch.set_rng_state(state)


def save_loader(folder):
    """Save a loader whose state is its DP rank, as Megatron-LM saves Energon's."""
    rank = checkpointing.mpu.get_data_parallel_rank()
    iterator = types.SimpleNamespace(iterable=types.SimpleNamespace(save_state=lambda: rank))
    checkpointing.maybe_save_dataloader_state(iterator, global_vars.get_train_state().iteration, folder)


def set_rerun_state(name):
    machine = rerun_state_machine.get_rerun_state_machine()
    machine.mode = rerun_state_machine.RerunMode.VALIDATE_RESULTS
    machine.state = rerun_state_machine.RerunState[name]


ACTIONS = {"save loader": save_loader, "rerun state": set_rerun_state}
