"""reshard.plan"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from reshard import gaps
from reshard.api import _guess
from reshard.api._forward import ForwardCheck
from reshard.api.iterations import each_iteration, numbered
from reshard.api.options import Options, parse
from reshard.api.planning import planned, require_applicable
from reshard.api.results import Estimate, Iterations
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.formats.hf.from_config import count
from reshard.forward.driver.estimate import StoreLinks, Workload
from reshard.forward.group import Capacity
from reshard.gc import gc_paused
from reshard.machine import cores, free_memory
from reshard.model import weights
from reshard.ops.base import Copy
from reshard.options.keywords import PlanKeywords
from reshard.options.row import Need
from reshard.planner.plan import Costs, Plan
from reshard.planner.projection import (
    CONNECTION_RATE,
    CPU_BYTES,
    NETWORK_SHARE,
    REQUEST_SECONDS,
    Cluster,
    project,
    read_back,
)
from reshard.progress import Progress
from reshard.report.destination import Report
from reshard.report.job import Job
from reshard.sources.locations import Location


@overload
def plan(
    src: Location | Sequence[Location], to: str, *, iteration: int | None = None, **options: Unpack[PlanKeywords]
) -> Estimate: ...
@overload
def plan(
    src: Location, to: str, *, iteration: Literal["all"] | Sequence[int], **options: Unpack[PlanKeywords]
) -> Iterations: ...
@overload
def plan(
    src: Location | Sequence[Location], to: str, *, iteration: str, **options: Unpack[PlanKeywords]
) -> Estimate | Iterations: ...
def plan(
    src: Location | Sequence[Location],
    to: str,
    *,
    iteration: int | str | Sequence[int] | None = None,
    **options: Unpack[PlanKeywords],
) -> Estimate | Iterations:
    """What `convert` would read, write and need, or its refusal. `src` may be a config.json alone.

    With several sources it plans their `average`.
    """
    asked = parse("plan", src, {"to": to, "iteration": iteration, **options})
    if asked.nodes is None:
        asked.refuse_those_that_need(Need.NODES)
    if asked.verify != "forward":
        asked.refuse_those_that_need(Need.FORWARD, level_flag="--verify")
    if asked.has_several_iterations:
        return each_iteration(asked, _plan, asked.report)
    return _plan(asked)


def _plan(asked: Options) -> Estimate:
    report = asked.report and numbered(asked.report, asked.source.reading.iteration)
    page = Report.at(report, asked.source, target=(None, asked.dst_options))
    format = asked.target_format()
    with gc_paused(), ForwardCheck(asked, asked.verify_dtype, asked.prompt, Progress(asked.progress).note) as check:
        candidates = _guess.candidates(asked, check)
        asked = dataclasses.replace(asked, source=candidates[0])
        source = asked.source.open_for_plan(with_state=asked.optimizer == "keep" or asked.from_master)
        asked = _guess.settled(asked, source, format, check)
        source.warnings += _guess.others_that_fit(candidates)
        made = planned(source, format, asked, asked.budget)
        costs = made.costs(thorough=asked.verify != "none")
    require_applicable(asked, made)
    asked = dataclasses.replace(asked, request=made.request)
    result = _estimate(asked, source, made, costs)
    if page:
        page.write("plan", result.to_dict(), Job(asked.invocation.words(), headers_read=bool(source.files)))
    return result


def _estimate(asked: Options, source: Checkpoint, made: Plan, costs: Costs) -> Estimate:
    checked = asked.verify != "none"
    cluster = Cluster(asked.nodes or 1, asked.node_cpus, asked.node_gbit)
    parameters, tensors, values = count(source.model)
    checks: dict[str, Any] = {}
    if checked:
        checks["bytes"] = read_back(made, cluster)
    if asked.verify == "forward":
        checks["forward"] = _forward_costs(asked, made)
    optimizer = None
    if source.optimizer:
        optimizer = source.optimizer.summary() | {"kept": bool(made.source.training)}
    warnings = made.warnings
    if made.target.undecided:
        warnings = [*warnings, f"convert would refuse this. {made.target.undecided}"]
    return Estimate(
        source=source.store.url,
        format=made.format.name,
        family=source.model.family_name,
        layout=dataclasses.asdict(asked.request.writing.layout),
        parameters=parameters,
        tensors=tensors,
        values=values,
        source_bytes=made.opened.nbytes,
        filled=source.filled,
        folded=made.source.folded,
        not_crossed=made.source.not_crossed,
        read_bytes=costs.read_bytes,
        write_bytes=costs.write_bytes,
        files=costs.files,
        requests=costs.read_requests + costs.write_requests,
        read_requests=costs.read_requests,
        units=len(made.units),
        peak_worker_bytes=made.peak_worker_bytes,
        projection=project(made, costs, checked, cluster) if asked.nodes else None,
        optimizer=optimizer,
        checks=checks,
        ranks=made.target.ranks,
        dropped=made.source.dropped_counts,
        warnings=warnings,
        differences=gaps.rows(made.gaps, asked.request.accept),
        accepted=[name for name in gaps.names(made.gaps) if gaps.is_accepted(name, asked.request.accept)],
        **made.target.choices,
    )


def _forward_costs(asked: Options, made: Plan) -> dict[str, Any]:
    """What the forward check would need on the cluster of --nodes, or else on this machine."""
    if not asked.nodes:
        return forward_costs(asked, made, Capacity(0, cores(), free_memory(), 1, cores()), links=None)
    cpus = asked.nodes * asked.node_cpus
    capacity = Capacity(0, cpus, cpus * CPU_BYTES, asked.nodes, cpus)
    links = StoreLinks(CONNECTION_RATE, REQUEST_SECONDS, asked.node_gbit * 1e9 / 8 * NETWORK_SHARE)
    return forward_costs(asked, made, capacity, links)


def forward_costs(asked: Options, made: Plan, capacity: Capacity, links: StoreLinks | None) -> dict[str, Any]:
    """What the forward check of a planned conversion would need on this hardware."""
    arch = made.opened.model.arch
    sizes = {name: math.prod(weight.shape) for name, weight in weights(arch).items()}
    work = Workload(
        tensors=len(sizes),
        values=sum(sizes.values()),
        routed_values=sum(size for name, size in sizes.items() if ".experts." in name),
        experts_per_token=arch.top_k,
        stored_bytes=(made.opened.nbytes, sum(made.sizes.values())),
        is_exact=all(isinstance(op, Copy) for (op, _), _ in made.recipes.counted()),
    )
    check = ForwardCheck(asked, asked.verify_dtype, asked.prompt, print)
    return check.estimate(made.opened, made.format.name, asked.request.writing.layout, work, capacity, links)
