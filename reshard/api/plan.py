"""reshard.plan"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Unpack, overload

from reshard import gaps
from reshard.api._forward import ForwardCheck
from reshard.api.iterations import each_iteration, numbered
from reshard.api.options import Options, parse
from reshard.api.planning import planned, require_applicable
from reshard.api.results import Estimate, Iterations
from reshard.formats.hf.from_config import count
from reshard.forward.group import Capacity
from reshard.gc import gc_paused
from reshard.machine import cores, free_memory
from reshard.options.row import Need
from reshard.options.table import PlanKeywords
from reshard.planner.projection import CPU_BYTES, Cluster, project, read_back
from reshard.report.destination import Report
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
    level = asked.verify
    checked = level != "none"
    nodes = asked.nodes
    cluster = Cluster(nodes or 1, asked.node_cpus, asked.node_gbit)
    report = asked.report and numbered(asked.report, asked.source.reading.iteration)
    page = Report.at(report, asked.source, target=(None, asked.dst_options))
    format = asked.target_format()
    with gc_paused():
        source = asked.source.open_for_plan()
        made = planned(source, format, asked, asked.budget)
        costs = made.costs(thorough=checked)
    require_applicable(asked, made)
    asked = dataclasses.replace(asked, request=made.request)
    parameters, tensors, values = count(source.model)
    checks: dict[str, Any] = {"bytes": read_back(made, cluster)} if checked else {}
    if level == "forward":
        memory = cluster.nodes * cluster.cpus * CPU_BYTES if nodes else free_memory()
        cpus = cluster.nodes * cluster.cpus if nodes else cores()
        check = ForwardCheck(asked, asked.verify_dtype, asked.prompt, print)
        layout = asked.request.writing.layout
        capacity = Capacity(0, cpus, memory, cluster.nodes, cpus)
        checks["forward"] = check.estimate(made.opened, format.name, layout, sum(made.sizes.values()), values, capacity)
    warnings = made.warnings
    if made.target.undecided:
        warnings = [*warnings, f"convert would refuse this. {made.target.undecided}"]
    result = Estimate(
        source=source.store.url,
        format=format.name,
        family=source.model.family_name,
        layout=dataclasses.asdict(asked.request.writing.layout),
        parameters=parameters,
        tensors=tensors,
        values=values,
        source_bytes=made.opened.nbytes,
        filled=source.filled,
        folded=made.source.folded,
        read_bytes=costs.read_bytes,
        write_bytes=costs.write_bytes,
        files=costs.files,
        requests=costs.read_requests + costs.write_requests,
        read_requests=costs.read_requests,
        units=len(made.units),
        peak_worker_bytes=made.peak_worker_bytes,
        projection=project(made, costs, checked, cluster) if nodes else None,
        optimizer=source.optimizer.summary() | {"kept": bool(made.source.training)} if source.optimizer else None,
        checks=checks,
        ranks=made.target.ranks,
        dropped=made.source.dropped_counts,
        warnings=warnings,
        differences=gaps.rows(made.gaps, asked.request.accept),
        accepted=[name for name in gaps.names(made.gaps) if gaps.is_accepted(name, asked.request.accept)],
        **made.target.choices,
    )
    if page:
        page.write("plan", result.to_dict(), headers_read=bool(source.files))
    return result
