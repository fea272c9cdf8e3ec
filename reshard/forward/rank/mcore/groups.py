"""Megatron's process groups, and those in which the check shares a step out."""

import datetime

import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core import tensor_parallel

from reshard.forward.rank.mcore.config import parallel_sizes
from reshard.forward.rank.peers import Peers
from reshard.forward.records import RunSpec

_teams = Peers()  # one for the process, as Megatron's groups are


def start(run: RunSpec, timeout: datetime.timedelta) -> None:
    """Make the groups for a run. To Megatron, further teams are data-parallel copies of the first."""
    global _teams
    minutes = int(timeout.total_seconds() // 60)
    mpu.initialize_model_parallel(
        **parallel_sizes(run.layout), distributed_timeout_minutes=minutes, create_gloo_process_groups=False
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    _teams = Peers()
    if run.teams == 1:
        return
    team_size = run.ranks // run.layout.pp
    stage_size = team_size * run.teams
    counterparts = []
    for stage_start in range(0, run.all_ranks, stage_size):
        for first in range(stage_start, stage_start + team_size):
            counterparts.append(list(range(first, stage_start + stage_size, team_size)))
    group, _ = dist.new_subgroups_by_enumeration(counterparts, timeout)
    team = dist.get_rank() % stage_size // team_size
    _teams = Peers(group, run.teams, dist.get_rank() - team * team_size, team, run.teams)


def stop() -> None:
    mpu.destroy_model_parallel()


def stage() -> Peers:
    """The ranks of this pipeline stage."""
    replicas = mpu.get_data_parallel_world_size()
    size = replicas * mpu.get_tensor_model_parallel_world_size()
    return Peers(
        group=mpu.get_tensor_and_data_parallel_group(),
        size=size,
        first=dist.get_rank() // size * size,
        replica=mpu.get_data_parallel_rank(),
        replicas=replicas,
        member=mpu.get_tensor_model_parallel_rank(),
    )


def teams() -> Peers:
    """The ranks that have this one's place in each team."""
    return _teams
