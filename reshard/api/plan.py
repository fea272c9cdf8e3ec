"""reshard.plan"""

import dataclasses
import os
from typing import Unpack

from reshard.api import planning, sizes
from reshard.api.options import ConvertOptions, Location, check, choice
from reshard.api.reporting import check_report, write_report
from reshard.api.results import Estimate
from reshard.api.sources import keeps_mtp, open_source, side_files_at, store_at
from reshard.api.workers import budget_of
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.describe import describe
from reshard.formats.detect import ConfigOnlyError
from reshard.formats.hf.imagined import imagine
from reshard.planner.plan import collector_paused


def plan(
    src: Location, to: str, *, verify: str = "bytes", report: Location | None = None, **options: Unpack[ConvertOptions]
) -> Estimate:
    """What `convert` would read, write and need, or its refusal. `src` may be a config.json alone."""
    check(options, ConvertOptions)
    check_report(report, src)
    equal_parts = str((options.get("dst_options") or {}).get("equal_parts")).lower() == "true"
    to, budget = planning.target_format(to), budget_of(options, equal_parts)
    writing = planning.writing_of(to, options, budget)
    with collector_paused():
        source = _source(src, options)
        made = planning.plan_for(source, to, writing, options, budget)
        costs = made.costs(thorough=choice("verify", verify) != "none")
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
        ranks=made.target.ranks,
        dropped=planning.dropped_counts(source),
        warnings=source.warnings + made.target.warnings,
    )
    write_report(report, "plan", result)
    return result


def _source(src: Location, options: ConvertOptions) -> Checkpoint:
    if not os.fspath(src).endswith(".json"):
        try:
            return open_source(src, options)
        except ConfigOnlyError:
            pass
    model = describe(side_files_at(src, options.get("src_options")), None)
    assert model
    return imagine(model, keeps_mtp(options), store_at(src, options.get("src_options"), "source"))
