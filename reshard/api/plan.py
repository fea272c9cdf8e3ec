"""reshard.plan"""

import dataclasses
import math
from typing import Unpack

from reshard.api.options import ConvertOptions, choice, parse
from reshard.api.results import Estimate
from reshard.errors import InputError
from reshard.formats.hf.from_config import count
from reshard.formats.open import Location
from reshard.gc import gc_paused
from reshard.planner.plan import make_plan
from reshard.planner.projection import Cluster, project
from reshard.report.destination import Report


def plan(
    src: Location,
    to: str,
    *,
    verify: str = "bytes",
    nodes: int | None = None,
    node_cpus: int = 64,
    node_gbit: float = 100,
    report: Location | None = None,
    **options: Unpack[ConvertOptions],
) -> Estimate:
    """What `convert` would read, write and need, or its refusal. `src` may be a config.json alone."""
    if not (nodes is None or nodes > 0) or not (node_cpus > 0 and 0 < node_gbit < math.inf):
        raise InputError("--nodes, --node-cpus and --node-gbit must be above zero.")
    asked, checked = parse(src, options, ConvertOptions), choice("verify", verify) != "none"
    page = Report.at(report, asked.source, target=(None, asked.dst_options))
    format = asked.target_format(to)
    with gc_paused():
        source = asked.source.open_for_plan()
        made = make_plan(source, format, asked.request, asked.budget)
        costs = made.costs(thorough=checked)
    parameters, tensors, values = count(source.model)
    result = Estimate(
        source=source.store.url,
        format=format.name,
        family=source.model.family_name,
        layout=dataclasses.asdict(asked.request.writing.layout),
        parameters=parameters,
        tensors=tensors,
        values=values,
        source_bytes=source.nbytes,
        read_bytes=costs.read_bytes,
        write_bytes=costs.write_bytes,
        files=costs.files,
        requests=costs.read_requests + costs.write_requests,
        read_requests=costs.read_requests,
        units=len(made.units),
        peak_worker_bytes=made.peak_worker_bytes,
        projection=project(made, costs, checked, Cluster(nodes, node_cpus, node_gbit)) if nodes else None,
        optimizer=source.optimizer.summary() | {"kept": bool(made.source.training)} if source.optimizer else None,
        ranks=made.target.ranks,
        dropped=made.source.dropped_counts,
        warnings=made.source.warnings + made.target.warnings,
        **made.target.choices,
    )
    if page:
        page.write("plan", result.to_dict(), headers_read=bool(source.files))
    return result
