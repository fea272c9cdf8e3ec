"""A picture of what each rank holds: a row for each pipeline stage, and a cell for each rank."""

from collections.abc import Mapping, Sequence
from typing import Any

from reshard.layout import Layout
from reshard.report.markup import Markup, note, section, table, tag
from reshard.text import count_text, holdings_text, ranges_text

MAX_CELLS, MAX_LABELLED = 256, 8


def picture(stages: Sequence[Mapping[str, Any]], sizes: Mapping[str, Any] | None) -> Markup:
    layout = Layout(**sizes or {})
    rows = (
        (stage["pp"], holdings_text(stage), count_text(stage["parameters_per_rank"]), _cells(stage, layout))
        for stage in stages
    )
    header = ("Stage", "Holds", "Parameters a rank", "Ranks")
    return section("What each rank holds", note("Ranks of one colour hold the same experts."), table(header, rows))


def _cells(stage: Mapping[str, Any], layout: Layout) -> Markup:
    cells, count = [], stage["experts_per_rank"]
    for rank in range(min(stage["ranks"], MAX_CELLS)):
        group = rank // layout.etp % layout.ep
        label = f"TP {rank % layout.tp}"
        if count:
            label += f", experts {ranges_text(range(group * count, (group + 1) * count))}"
        colour = f"background: hsl({50 + (155 + group * 149) % 240} 60% 84%)" if count else ""  # never red
        cells.append(tag("span", label if stage["ranks"] <= MAX_LABELLED else "", title=label, style=colour))
    more = f"and {stage['ranks'] - MAX_CELLS} more" if stage["ranks"] > MAX_CELLS else None
    return tag("div", *cells, more, class_="ranks")
