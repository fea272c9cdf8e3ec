"""What a forward check will need, and how long it may take. docs/contributing/benchmarks.md gives the basis."""

import math
from typing import Any, NamedTuple

from reshard.forward.driver import sizing
from reshard.forward.group import AHEAD_BYTES, CONNECTIONS, RANK_BYTES, REQUEST_BYTES, Capacity
from reshard.forward.records import RunSpec
from reshard.forward.request import Side

# Measured on CPU ranks, in seconds of one core.
IMPORT_SECONDS = 4.0  # for each rank of a cluster. Local ranks share one import
BUILD_SECONDS = 0.0004  # for each stored tensor: every rank reads the whole index
FETCH_SECONDS = 1.0e-9  # for each byte, over TLS. One rank fetches about as fast as one core does
LOAD_SECONDS = 1.0e-9  # for each weight: widening it, and looking at it
DECODE_SECONDS = 1.5e-9  # more for one that is quantised
ROUND_SECONDS = 1.0e-9  # and for the pass that measures noise
PASS_SECONDS = 0.5e-9  # for each weight in each pass, even if few tokens meet it
TOKEN_SECONDS = 0.02e-9  # and for each token that does
STEP_SECONDS = 0.1  # for each step: the driver's calls, the shelf and the collectives
# Assumed.
TOKENS = 260  # of the built-in prompt
PROBES = 16
ROUND_TRIPS = 10  # before the first weight is asked for
THREAD_SHARE = 0.5  # of a core's worth, that each further thread of a rank adds
GPU_LOAD_SECONDS = 0.5e-9  # for each weight, to copy it to a GPU. The products there count for nothing


class StoreLinks(NamedTuple):
    """The way to the store."""

    connection_rate: float  # bytes a second, for one request
    request_seconds: float  # until its first byte
    machine_rate: float  # bytes a second, for all of one machine's


class Workload(NamedTuple):
    """The model that both sides hold."""

    tensors: int
    values: int
    routed_values: int  # those of its routed experts
    experts_per_token: int
    stored_bytes: tuple[int, int]  # the reference's, then the target's
    is_exact: bool  # both hold the same values


class _Effort(NamedTuple):
    """What a side does with each weight."""

    passes: int
    preparing: float  # seconds, before those


def estimate(
    sides: tuple[Side, Side], work: Workload, dtype: str, capacity: Capacity, links: StoreLinks | None
) -> dict[str, Any]:
    """What `reshard plan` says of the check. With no `links`, the sides are on this machine's disks."""
    runs = sizing.plan_pair(*sides, dtype, capacity)
    efforts = _efforts(work, work.is_exact and dtype == "fp32", capacity)
    bounds = {}
    for role, side, run, stored, effort in zip(
        ("reference", "target"), sides, runs, work.stored_bytes, efforts, strict=True
    ):
        bounds[f"the {role}'s busiest rank"] = _computing(side, run, work, effort, capacity, runs.ranks)
        if links:
            bounds[f"the {role}'s connections"] = _busiest_share(run, work) * stored / _rank_rate(links)
    read_bytes = sum(work.stored_bytes)
    cpu_seconds = sum(sum(_cpu_seconds(side, work, each)) for side, each in zip(sides, efforts, strict=True))
    if links:
        cpu_seconds += read_bytes * FETCH_SECONDS
        bounds["the network"] = read_bytes / (capacity.machines * links.machine_rate)
    bounds["CPU"] = cpu_seconds / capacity.cpus
    limit = max(bounds, key=bounds.__getitem__)
    step_bytes = max(sizing.step_bytes(side, run) for side, run in zip(sides, runs, strict=True))
    return {
        "read_bytes": read_bytes,
        "ranks": runs.ranks,
        "layout": str(runs.target.layout),
        "rank_bytes": RANK_BYTES + step_bytes + (AHEAD_BYTES if links else 0),
        "seconds": math.ceil(_starting(runs, work, capacity, links) + bounds[limit]),
        "limit": limit,
    }


def _efforts(work: Workload, is_exact: bool, capacity: Capacity) -> list[_Effort]:
    """Each side's. Where values differ, the reference also measures its noise, and the target has a forced pass."""
    if capacity.gpus:
        return [_Effort(0, GPU_LOAD_SECONDS)] * 2
    reference, target = (LOAD_SECONDS + _decoding(stored, work.values) for stored in work.stored_bytes)
    if is_exact:
        return [_Effort(1, reference), _Effort(1, target)]
    return [_Effort(2, reference + ROUND_SECONDS), _Effort(2, target)]


def _decoding(stored_bytes: int, values: int) -> float:
    is_quantised = stored_bytes < 1.5 * values
    return DECODE_SECONDS if is_quantised else 0


def _cpu_seconds(side: Side, work: Workload, effort: _Effort) -> tuple[float, float]:
    """One core's time for a side's dense weights, and for its routed experts."""

    def seconds(values: float, tokens: float) -> float:
        return values * (effort.preparing + effort.passes * (PASS_SECONDS + tokens * TOKEN_SECONDS))

    routed_tokens = PROBES + TOKENS * work.experts_per_token / max(side.sizes.experts, 1)
    return seconds(work.values - work.routed_values, TOKENS), seconds(work.routed_values, routed_tokens)


def _computing(side: Side, run: RunSpec, work: Workload, effort: _Effort, capacity: Capacity, ranks: int) -> float:
    """The steps follow each other. In each, the leaders run the dense weights, and then all run their experts."""
    dense, routed = _cpu_seconds(side, work, effort)
    machine_cores = capacity.cpus / capacity.machines
    leader_cores = machine_cores / (2 * run.layout.tp)
    seconds = dense / run.layout.tp / _speed_up(leader_cores)
    seconds += routed / _stage_ranks(run) / _speed_up(capacity.cpus / ranks)
    return seconds + side.sizes.layers * STEP_SECONDS


def _speed_up(cores: float) -> float:
    return 1 + max(cores - 1, 0) * THREAD_SHARE


def _stage_ranks(run: RunSpec) -> int:
    return run.all_ranks // run.layout.pp


def _busiest_share(run: RunSpec, work: Workload) -> float:
    """The most of a side's bytes that pass through one rank. Ranks take the layers of a dense model in turn."""
    routed = work.routed_values / work.values
    if not routed:
        return 1 / _stage_ranks(run)
    return (1 - routed) / run.layout.tp + routed / _stage_ranks(run)


def _rank_rate(links: StoreLinks) -> float:
    """The bytes a second that one rank can fetch."""
    request = links.request_seconds + REQUEST_BYTES / links.connection_rate
    return min(CONNECTIONS * REQUEST_BYTES / request, 1 / FETCH_SECONDS)


def _starting(runs: sizing.RunPair, work: Workload, capacity: Capacity, links: StoreLinks | None) -> float:
    """The time before the first weight is asked for."""
    sharing = max(1, runs.ranks / capacity.cpus)  # ranks on one core
    building = work.tensors * BUILD_SECONDS * sharing
    if links is None:
        return IMPORT_SECONDS + building
    return IMPORT_SECONDS * sharing + building + ROUND_TRIPS * links.request_seconds
