"""reshard plan"""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import reshard
from reshard.cli import options as flags
from reshard.cli.output import row, show
from reshard.cli.summaries import dropped_rows, target_text
from reshard.text import count_text, duration_text, holdings_text, size_text

if TYPE_CHECKING:
    from reshard.api.results import Estimate


CLUSTER = (
    flags.count("nodes", "Project the time on this many nodes."),
    flags.count("node_cpus", "CPUs on each of those nodes.", default=64),
    flags.flag("node_gbit", "Each node's network, in Gbit/s.", type=float, default=100, metavar="N"),
)


@flags.command(
    "plan SRC",
    flags.TO,
    CLUSTER,
    flags.LAYOUT,
    flags.TARGET,
    flags.SOURCE,
    flags.DESTINATION,
    flags.WORKERS,
    flags.REPORT,
)
def command(src: str, json: bool, **options: Any) -> None:
    """Say what a conversion would cost, or why it would be refused. Writes nothing.

    SRC is a checkpoint, or a config.json alone.

    \b
    Example:
      reshard plan config.json --to megatron --pp 8 --ep 16
    """
    result = reshard.plan(src, **options)
    show(result.to_dict(), _summary(result), json)


def _summary(result: "Estimate") -> Iterator[str]:
    yield f"{result.family}, {count_text(result.parameters)} parameters, to {target_text(result.format, result.layout)}"
    times = result.read_bytes / result.source_bytes
    yield row("read", f"{size_text(result.read_bytes)}, {times:.2f} times the weights")
    yield row("write", f"{size_text(result.write_bytes)} in {result.files:,} files")
    yield row("requests", f"{result.requests:,}, in {result.units:,} units")
    yield row("memory", f"{result.peak_worker_bytes >> 20} MiB a worker at most")
    if found := result.projection:
        cluster = f"{found['nodes']} nodes of {found['cpus']} CPUs and {found['gbit']:g} Gbit/s"
        yield row(
            "time", f"about {duration_text(found['seconds'])} on {cluster}, bound by {found['limit']} (projected)"
        )
    if state := result.optimizer:
        fate = "kept, as fully_reshardable" if state["kept"] else "dropped"
        yield row("optimizer", f"{state['kind']}, {size_text(state['bytes'])}: {fate}")
    yield from dropped_rows(result.dropped)
    if result.ranks:
        yield ""
        yield "  stage  ranks  experts a rank  parameters a rank  holds"
    for rank in result.ranks:
        sizes = f"{rank['ranks']:>5}  {rank['experts_per_rank']:>14}  {count_text(rank['parameters_per_rank']):>17}"
        yield f"  {rank['pp']:>5}  {sizes}  {holdings_text(rank)}"
