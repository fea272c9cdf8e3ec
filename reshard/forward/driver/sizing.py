"""Choose the layout that a side runs at: its own where the hardware allows, and a smaller one otherwise."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.group import MEMORY_SHARE, RANK_BYTES, RANKS_PER_CORE, Capacity
from reshard.forward.records import RunSpec
from reshard.forward.request import Side
from reshard.layout import Layout

MOST_HF_RANKS = 8  # unless more are idle
MOST_RANKS = 256  # that a check takes only because they are idle
TEAM_BYTES = 256 << 20  # of weights for each rank. With less, starting a rank takes longer than it saves


class RunPair(NamedTuple):
    reference: RunSpec
    target: RunSpec


def plan_pair(reference: Side, target: Side, dtype: str, capacity: Capacity) -> RunPair:
    mtp_layers = _comparable_mtp_layers(reference, target)
    return RunPair(
        plan_check(reference, capacity)._replace(mtp_layers=mtp_layers),
        plan_check(target, capacity)._replace(mtp_layers=mtp_layers, dtype=dtype),
    )


def plan_check(side: Side, capacity: Capacity) -> RunSpec:
    """A run in which each rank holds one step at a time."""
    worthwhile = _worthwhile_ranks(side, capacity)
    if not side.is_megatron:
        # On one machine torch's threads do as well as more ranks would.
        available = capacity.gpus or capacity.machines
        return RunSpec(Layout(), min(available, max(MOST_HF_RANKS, worthwhile)))
    spare_bytes = capacity.memory * MEMORY_SHARE
    for layout in _ever_smaller(side.layout):
        if layout.world_size > most_ranks(capacity):
            continue
        run = RunSpec(layout, layout.world_size)
        teams = min(worthwhile // run.ranks, side.sizes.layers // layout.pp)
        if not capacity.gpus:
            team_bytes = run.ranks * (RANK_BYTES + step_bytes(side, run))
            if team_bytes > spare_bytes:
                continue
            teams = min(teams, int(spare_bytes // team_bytes))
        return run._replace(teams=max(teams, 1))
    return RunSpec(Layout(), 1)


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
    """Roughly the most that a rank holds in one step: the embedding, or a layer without its routed experts."""
    if configs.is_tower(side.config):
        width = configs.native(side.config).get("hidden_size", 1024)
        values = int(12 * width**2)
    else:
        sizes = side.sizes
        layer_rows = 4 * sizes.heads * sizes.head_dim + 3 * sizes.ffn
        values = sizes.hidden * max(sizes.vocabulary, layer_rows)
    return values * SIZE[run.dtype] // run.layout.tp


def _worthwhile_ranks(side: Side, capacity: Capacity) -> int:
    """How many of the idle GPUs or cores would have enough to do."""
    sizes = side.sizes
    mlp_width = sizes.experts * sizes.expert_ffn or sizes.ffn
    layer_values = sizes.hidden * (4 * sizes.heads * sizes.head_dim + 3 * mlp_width)
    model_bytes = sizes.layers * layer_values * SIZE["bf16"]
    return min(capacity.idle, MOST_RANKS, model_bytes // TEAM_BYTES)


def _comparable_mtp_layers(a: Side, b: Side) -> int:
    """How many MTP layers both sides have, and build alike."""
    if a.adapter or b.adapter or a.sizes.mtp_layers != b.sizes.mtp_layers:
        return 0
    if configs.model_type(a.config).averages_streams and not (a.is_megatron and b.is_megatron):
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
