"""Choose the layout that a side runs at: its own where the hardware allows, and a smaller one otherwise."""

import math
from collections.abc import Iterator

from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.group import MEMORY_SHARE, RANK_BYTES, RANKS_PER_CORE, Capacity
from reshard.forward.records import Run
from reshard.forward.request import MEGATRON, Side
from reshard.layout import Layout

MOST_HF_RANKS = 8  # unless more are idle
MOST_RANKS = 256  # that a check takes only because they are idle
TEAM_BYTES = 256 << 20  # of weights for each rank. With less, starting a rank takes longer than it saves


def plan_check(side: Side, capacity: Capacity) -> Run:
    """A run in which each rank holds one step at a time."""
    if side.format not in MEGATRON:
        # On one machine torch's threads do as well as more ranks would.
        most = capacity.gpus or capacity.machines
        return Run(Layout(), max(min(most, MOST_HF_RANKS), min(most, _worthwhile(side, capacity))))
    for layout in _smaller(side.layout):
        memory = layout.world_size * (RANK_BYTES + 4 * step_elements(side) // layout.tp)
        if layout.world_size <= most_ranks(capacity) and (capacity.gpus or memory <= capacity.memory * MEMORY_SHARE):
            teams = min(
                _worthwhile(side, capacity) // layout.world_size, side.megatron_args.get("num_layers", 0) // layout.pp
            )
            room = teams if capacity.gpus else int(capacity.memory * MEMORY_SHARE // memory)
            return Run(layout, layout.world_size, teams=max(min(teams, room), 1))
    return Run(Layout(), 1)


def _worthwhile(side: Side, capacity: Capacity) -> int:
    """How many of the idle GPUs or cores would have enough to do."""
    if not capacity.idle or configs.is_tower(side.config):
        return 0
    args = side.megatron_args
    routed = 3 * (args.get("num_experts") or 0) * (args.get("moe_ffn_hidden_size") or 0)
    layer = args["hidden_size"] * (
        4 * args["num_attention_heads"] * args["kv_channels"] + (routed or 3 * args["ffn_hidden_size"])
    )
    return int(min(capacity.idle, MOST_RANKS, 2 * args["num_layers"] * layer // TEAM_BYTES))


def plan_pair(a: Side, b: Side, dtype: str, capacity: Capacity) -> tuple[Run, Run]:
    mtp = _mtp_layers(a, b)
    return plan_check(a, capacity)._replace(mtp_layers=mtp), plan_check(b, capacity)._replace(
        dtype=dtype, mtp_layers=mtp
    )


def _mtp_layers(a: Side, b: Side) -> int:
    """Those that both have alike. Where Megatron averages its streams, only it has hyper-connections in them."""
    args = a.megatron_args
    unlike = args.get("mhc_learned_output_contract") is False and not {a.format, b.format} <= {*MEGATRON}
    counts = {_stored_mtp_layers(side) for side in (a, b)}
    return 0 if unlike or a.adapter or b.adapter or len(counts) > 1 else counts.pop()


def _stored_mtp_layers(side: Side) -> int:
    """Megatron counts a repeated layer once for each depth."""
    depths: int = side.megatron_args.get("mtp_num_layers") or 0
    return min(depths, 1) if side.megatron_args.get("mtp_use_repeated_layer") else depths


def plan_eval(layout: Layout, dp: int, capacity: Capacity) -> Run:
    """A run with at least this much data parallelism."""
    ranks = layout.pp * math.lcm(layout.tp * dp, layout.ep * layout.etp)
    if ranks > most_ranks(capacity):
        held = (
            f"{capacity.gpus} GPUs" if capacity.gpus else f"{capacity.cpus:g} cores, for {most_ranks(capacity)} ranks"
        )
        smaller = next(small for small in _smaller(layout) if small.world_size <= most_ranks(capacity))
        raise InputError(
            f"{layout} with --dp {dp} takes {ranks} ranks, and there are {held}. Use a larger cluster, or "
            f"--tp {smaller.tp} --pp {smaller.pp} --ep {smaller.ep} --etp {smaller.etp} --dp 1"
            f"{', or --device cpu' * bool(capacity.gpus)}."
        )
    return Run(layout, ranks)


def most_ranks(capacity: Capacity) -> int:
    return capacity.gpus or max(1, int(capacity.cpus * RANKS_PER_CORE))


def _smaller(layout: Layout) -> Iterator[Layout]:
    """The layout, then ever smaller ones. The pipeline goes first, since it changes no tensor's shape."""
    yield layout
    tp = layout.tp
    ep = layout.ep
    etp = layout.etp
    while True:
        yield Layout(tp=tp, ep=ep, etp=etp)
        if tp == ep == etp == 1:
            return
        if ep > 1 and Layout(tp=tp, ep=ep, etp=etp).stage_ranks > tp:
            ep = _divisor(ep)
        else:
            tp = _divisor(tp)
            etp = _divisor(etp)


def _divisor(number: int) -> int:
    return max((n for n in range(1, number) if number % n == 0), default=1)


def step_elements(side: Side) -> int:
    """Roughly the most that one step holds: the embedding, or a layer without its routed experts."""
    args = side.megatron_args
    if configs.is_tower(side.config):
        tower = configs.native(side.config)
        return int(12 * tower.get("hidden_size", 1024) ** 2)
    attention = 4 * args["num_attention_heads"] * args["kv_channels"]
    return int(args["hidden_size"] * max(args["vocab_size"], attention + 3 * args["ffn_hidden_size"]))
