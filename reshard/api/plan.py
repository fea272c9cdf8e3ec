"""reshard.plan"""

import dataclasses
import math
import os
from typing import Unpack

from reshard.api import optimizer, planning, sizes
from reshard.api.options import ConvertOptions, Location, check, choice
from reshard.api.reporting import Report
from reshard.api.results import Estimate
from reshard.api.sources import keeps_mtp, open_source, side_files_at, store_at
from reshard.api.workers import budget_of
from reshard.dtypes import SIZE
from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.describe import describe
from reshard.formats.hf.from_config import from_config
from reshard.formats.open import ConfigOnlyError
from reshard.gc import gc_paused
from reshard.ops.base import Copy
from reshard.planner.projection import Cluster, Work, project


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
    check(options, ConvertOptions)
    page = Report.at(report, [(src, options.get("src_options"))], options.get("dst_options"))
    equal_parts = str((options.get("dst_options") or {}).get("equal_parts")).lower() == "true"
    to, budget = planning.target_format(to), budget_of(options, equal_parts)
    writing = planning.writing_of(to, options, budget)
    with gc_paused():
        source = _source(src, options)
        made = planning.plan_for(source, to, writing, options, budget)
        checked = choice("verify", verify) != "none"
        costs = made.costs(thorough=checked)
    projection = None
    if nodes:
        unpacked = (r for r in made.recipes.values() if not isinstance(r.op, Copy))
        changed = sum(math.prod(recipe.shape) * SIZE[recipe.op.dtype] for recipe in unpacked)
        work, cluster = (
            Work(costs.read_bytes, costs.write_bytes, changed, len(made.units), checked),
            Cluster(nodes, node_cpus, node_gbit),
        )
        projection = cluster._asdict() | project(work, cluster)._asdict()
    parameters, tensors, values = sizes.count(source.model)
    result = Estimate(
        source=source.store.url,
        format=to,
        family=source.model.family.model_type,
        layout=dataclasses.asdict(writing.layout),
        parameters=parameters,
        tensors=tensors,
        values=values,
        source_bytes=sizes.weight_bytes(source),
        read_bytes=costs.read_bytes,
        write_bytes=costs.write_bytes,
        files=costs.files,
        requests=costs.read_requests + costs.write_requests,
        read_requests=costs.read_requests,
        units=len(made.units),
        peak_worker_bytes=made.peak_worker_bytes,
        projection=projection,
        optimizer=(state := optimizer.summary(source)) and state | {"kept": made.source.training is not None},
        ranks=made.target.ranks,
        dropped=sizes.dropped_counts(made.source),
        warnings=made.source.warnings + made.target.warnings,
    )
    if page:
        page.write("plan", result, headers_read=bool(source.files))
    return result


def _source(src: Location, options: ConvertOptions) -> Checkpoint:
    if not os.fspath(src).endswith(".json"):
        try:
            return open_source(src, options)
        except ConfigOnlyError:
            pass
    model = describe(side_files_at(src, options.get("src_options")), None)
    assert model
    return from_config(model, keeps_mtp(options), store_at(src, options.get("src_options"), "source"))
