"""Choose the layout that a side runs at: its own where the hardware allows, and a smaller one otherwise."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.group import AHEAD_BYTES, MEMORY_SHARE, RANK_BYTES, RANKS_PER_CORE, Capacity
from reshard.forward.records import RunSpec
from reshard.forward.request import Side
from reshard.layout import Layout

MOST_RANKS = 128  # that a side takes only because they are idle
CORES_PER_RANK = 8  # of the idle ones. A rank fetches on several, and the other side has as many ranks
WORTH_BYTES = 256 << 20  # of weights for each rank. With less, starting a rank takes longer than it saves


class RunPair(NamedTuple):
    reference: RunSpec
    target: RunSpec

    @property
    def ranks(self) -> int:
        """The processes of both sides."""
        return self.reference.all_ranks + self.target.all_ranks

    def gpus(self, capacity: Capacity) -> int:
        """How many GPUs they take. One may serve a rank of each side."""
        return min(capacity.gpus, max(self.reference.all_ranks, self.target.all_ranks))


def plan_pair(reference: Side, target: Side, dtype: str, capacity: Capacity) -> RunPair:
    """Both sides run at once. One that has a layout to prove gets its memory first."""
    spare_bytes = capacity.memory * MEMORY_SHARE
    if reference.is_megatron == target.is_megatron:
        runs = [plan_side(side, capacity, spare_bytes / 2) for side in (reference, target)]
    else:
        megatron, other = (target, reference) if target.is_megatron else (reference, target)
        first = plan_side(megatron, capacity, spare_bytes - host_bytes(other, RunSpec(Layout(), 1), capacity))
        second = plan_side(other, capacity, spare_bytes - host_bytes(megatron, first, capacity))
        runs = [second, first] if target.is_megatron else [first, second]
    mtp_layers = _comparable_mtp_layers(reference, target)
    return RunPair(runs[0]._replace(mtp_layers=mtp_layers), runs[1]._replace(mtp_layers=mtp_layers, dtype=dtype))


def plan_side(side: Side, capacity: Capacity, spare_bytes: float) -> RunSpec:
    """The largest run of one side that the hardware holds, and that has work for its ranks."""
    worthwhile = _worthwhile_ranks(side, capacity)
    if side.is_megatron:
        runs = _megatron_runs(side, capacity, worthwhile)
    else:
        runs = (RunSpec(Layout(), ranks) for ranks in range(min(worthwhile, _most_shares(side, 1)), 0, -1))
    fitting = (run for run in runs if capacity.gpus or host_bytes(side, run, capacity) <= spare_bytes)
    return next(fitting, RunSpec(Layout(), 1))


def _megatron_runs(side: Side, capacity: Capacity, worthwhile: int) -> Iterator[RunSpec]:
    """The ways to run a Megatron side, the best first: its own layout, with as many teams as are worthwhile."""
    for layout in _ever_smaller(side.layout):
        ranks = layout.world_size
        has_idle_stages = layout.pp > 1 and ranks > MOST_RANKS  # they take turns, and each rank is slow to start
        if ranks > most_ranks(capacity) or has_idle_stages:
            continue
        teams = min(worthwhile // ranks, _most_shares(side, layout.ep))
        for count in range(max(teams, 1), 0, -1):
            yield RunSpec(layout, ranks, teams=count)


def _most_shares(side: Side, ep: int) -> int:
    """Among how many an EP rank's work can be shared out: its experts, or else the layers."""
    return side.sizes.experts // ep or side.sizes.layers


def host_bytes(side: Side, run: RunSpec, capacity: Capacity) -> int:
    """Roughly the memory of all of a side's ranks, outside any GPU."""
    each = RANK_BYTES + (min(AHEAD_BYTES, _model_bytes(side)) if side.store.remote else 0)
    if capacity.gpus:
        return run.all_ranks * each
    sizes = side.sizes
    expert_bytes = 3 * sizes.hidden * sizes.expert_ffn * SIZE[run.dtype] // run.layout.etp
    return run.all_ranks * (each + expert_bytes) + run.layout.tp * step_bytes(side, run)


def plan_eval(layout: Layout, dp: int, capacity: Capacity) -> RunSpec:
    """A run with at least this much data parallelism."""
    ranks = layout.pp * math.lcm(layout.tp * dp, layout.ep * layout.etp)
    most = most_ranks(capacity)
    if ranks <= most:
        return RunSpec(layout, ranks)
    fitting = next(smaller for smaller in _ever_smaller(layout) if smaller.world_size <= most)
    remedy = f"--tp {fitting.tp} --pp {fitting.pp} --ep {fitting.ep} --etp {fitting.etp} --dp 1"
    if capacity.gpus:
        hardware = f"{capacity.gpus} GPUs"
        remedy += ", or --device cpu"
    else:
        hardware = f"{capacity.cpus:g} cores, for {most} ranks"
    raise InputError(
        f"{layout} with --dp {dp} takes {ranks} ranks, and there are {hardware}. Use a larger cluster, or {remedy}."
    )


def most_ranks(capacity: Capacity) -> int:
    return capacity.gpus or max(1, int(capacity.cpus * RANKS_PER_CORE))


def step_bytes(side: Side, run: RunSpec) -> int:
    """Roughly the most that a rank holds in one step: a layer without its routed experts."""
    if configs.is_tower(side.config):
        width = configs.native(side.config).get("hidden_size", 1024)
        values = int(12 * width**2)
    else:
        sizes = side.sizes
        values = sizes.hidden * (4 * sizes.heads * sizes.head_dim + 3 * sizes.ffn)
    return values * SIZE[run.dtype] // run.layout.tp


def _worthwhile_ranks(side: Side, capacity: Capacity) -> int:
    """How many ranks the idle GPUs or cores have room for, and would have enough to do."""
    room = capacity.idle
    if not capacity.gpus:
        room = max(capacity.idle // CORES_PER_RANK, min(capacity.machines, capacity.idle))
    return min(room, MOST_RANKS, _model_bytes(side) // WORTH_BYTES)


def _model_bytes(side: Side) -> int:
    sizes = side.sizes
    mlp_width = sizes.experts * sizes.expert_ffn or sizes.ffn
    layer_values = sizes.hidden * (4 * sizes.heads * sizes.head_dim + 3 * mlp_width)
    return sizes.layers * layer_values * SIZE["bf16"]


def _comparable_mtp_layers(a: Side, b: Side) -> int:
    """How many MTP layers both sides have, and build alike."""
    if a.adapter or b.adapter or a.sizes.mtp_layers != b.sizes.mtp_layers:
        return 0
    model_type = configs.model_type(a.config)
    if (model_type.averages_streams or model_type.unlike_mtp) and not (a.is_megatron and b.is_megatron):
        return 0
    return a.sizes.mtp_layers


def _ever_smaller(layout: Layout) -> Iterator[Layout]:
    """The layout, then ever smaller ones. The pipeline goes first, since it changes no tensor's shape."""
    yield layout
    layout = Layout(tp=layout.tp, ep=layout.ep, etp=layout.etp)
    yield layout
    while layout.world_size > 1:
        if layout.ep > 1 and layout.stage_ranks > layout.tp:
            layout = Layout(tp=layout.tp, ep=_largest_divisor(layout.ep), etp=layout.etp)
        else:
            layout = Layout(tp=_largest_divisor(layout.tp), ep=layout.ep, etp=_largest_divisor(layout.etp))
        yield layout


def _largest_divisor(number: int) -> int:
    """The largest below the number itself, or 1."""
    return max((divisor for divisor in range(1, number) if number % divisor == 0), default=1)
