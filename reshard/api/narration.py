"""The first and last lines of a conversion's log."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard.api import sizes
from reshard.api.results import Conversion
from reshard.api.workers import executor_name
from reshard.layout import Layout
from reshard.planner.plan import Plan
from reshard.run.executor import default_workers
from reshard.storage import Store
from reshard.text import duration_text, size_text
from reshard.version import __version__


def opening(plan: Plan, target: Store, layout: Layout, options: Mapping[str, Any]) -> Iterator[str]:
    source, asked = plan.source, options.get("workers")
    on_ray = f"up to {asked}" if asked else "one for each free CPU"  # the cluster has its say when they start
    workers = (asked or default_workers()) if executor_name(options) == "local" else on_ray
    yield f"reshard {__version__}: convert {plan.model.family.model_type}"
    yield f"Source: {source.store.url} ({source.format})"
    yield f"Target: {target.url} ({plan.format})"
    yield f"Layout: {layout}"
    yield f"Bytes: {size_text(sizes.weight_bytes(source))} of weights, {size_text(plan.write_bytes)} to write"
    yield f"Workers: {workers}, of {plan.budget.memory >> 20} MiB, on the {executor_name(options)} executor"


def closing(result: Conversion, published: bool) -> str:
    verdicts = {True: "passed", False: "FAILED", None: "not run"}
    checks = [f"{level} check {verdicts[result.verify.get(level, {}).get('ok')]}" for level in ("bytes", "forward")]
    amounts = {"read": result.read_bytes, "written": result.write_bytes, "kept": result.resumed_bytes}
    return (
        f"{'Failed' if result.verify.get('ok') is False else 'Done'} in {duration_text(result.seconds)} with "
        f"{result.workers} workers: {', '.join(f'{size_text(size)} {what}' for what, size in amounts.items())}; "
        f"{', '.join(checks)}; {result.target} is {'published' if published else 'not published'}"
    )
