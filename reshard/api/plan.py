"""reshard.plan"""

import dataclasses
import functools
import math
import os
from collections.abc import Sequence
from typing import Any, Unpack, cast

from reshard import gaps
from reshard.api._forward import ForwardCheck
from reshard.api.iterations import are_several, each_iteration, numbered
from reshard.api.options import ConvertOptions, Options, Weights, choice, one_of_several, parse
from reshard.api.planning import planned, require_applicable
from reshard.api.results import Estimate
from reshard.errors import InputError
from reshard.formats.hf.from_config import count
from reshard.forward.group import Capacity
from reshard.gc import gc_paused
from reshard.machine import cores, free_memory
from reshard.planner.projection import CPU_BYTES, Cluster, project, read_back
from reshard.report.destination import Report
from reshard.sources.open import Location

NODE_CPUS = 64
NODE_GBIT = 100


def plan(
    src: Location | Sequence[Location],
    to: str,
    *,
    verify: str = "bytes",
    nodes: int | None = None,
    node_cpus: int = NODE_CPUS,
    node_gbit: float = NODE_GBIT,
    report: Location | None = None,
    weights: Weights = None,
    **options: Unpack[ConvertOptions],
) -> Estimate:
    """What `convert` would read, write and need, or its refusal. `src` may be a config.json alone.

    With several sources it plans their `average`. With several iterations the result is an Iterations instead.
    """
    if not (nodes is None or nodes > 0) or not (node_cpus > 0 and 0 < node_gbit < math.inf):
        raise InputError("--nodes, --node-cpus and --node-gbit must be above zero.")
    if nodes is None and (node_cpus, node_gbit) != (NODE_CPUS, NODE_GBIT):
        raise InputError("--node-cpus and --node-gbit describe a cluster to project for. Add --nodes.")
    job = functools.partial(
        _plan, to, choice("verify", verify), nodes, Cluster(nodes or 1, node_cpus, node_gbit), report
    )
    if isinstance(src, str | os.PathLike) and are_several(options):
        return cast(Estimate, each_iteration(src, options, lambda asked: job(one_of_several(asked)), report))
    return job(parse(src, options, ConvertOptions, weights))


def _plan(
    to: str, level: str, nodes: int | None, cluster: Cluster, report: Location | None, asked: Options
) -> Estimate:
    checked = level != "none"
    report = report and numbered(report, asked.source.reading.iteration)
    page = Report.at(report, asked.source, target=(None, asked.dst_options))
    format = asked.target_format(to)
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
        check = ForwardCheck(asked, "fp32", None, print)
        layout = asked.request.writing.layout
        capacity = Capacity(0, cpus, memory, cluster.nodes, cpus)
        checks["forward"] = check.estimate(
            made.source if format.extract else source, format.name, layout, sum(made.sizes.values()), values, capacity
        )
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
        source_bytes=(made.source if format.extract else source).nbytes,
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
