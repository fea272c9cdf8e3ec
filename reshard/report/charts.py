"""What each rank holds, error by layer, error by expert, and throughput."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from reshard.layout import Layout
from reshard.report.markup import Markup, note, section, table, tag
from reshard.text import count_text, duration_text, holdings_text, ranges_text, size_text

Record = Mapping[str, Any]
WIDTH = 960
HEIGHT = 220
MARGIN = 52
MAX_CELLS = 256
MAX_LABELLED = 8
MAX_AXIS_LABELS = 32
DECADES = range(-9, 2)
COLOURS = ("#2563eb", "#0d9488", "#a855f7", "#ca8a04", "#475569", "#65a30d", "#0ea5e9", "#92400e")


def ranks(stages: Sequence[Record], sizes: Record | None) -> Markup:
    layout = Layout(**sizes or {})
    rows = (
        (
            stage["pp"],
            holdings_text(stage),
            count_text(stage["parameters_per_rank"]),
            size_text(stage["weight_bytes_per_rank"]),
            size_text(stage["adam_bytes_per_rank"]),
            _cells(stage, layout),
        )
        for stage in stages
    )
    header = ("Stage", "Holds", "Parameters a rank", "Weights a rank", "Adam's state a rank", "Ranks")
    return section("What each rank holds", note("Ranks of one colour hold the same experts."), table(header, rows))


def _cells(stage: Record, layout: Layout) -> Markup:
    cells = []
    count = stage["experts_per_rank"]
    for rank in range(min(stage["ranks"], MAX_CELLS)):
        group = rank // layout.etp % layout.ep
        label = f"TP {rank % layout.tp}"
        colour = ""
        if count:
            label += f", experts {ranges_text(range(group * count, (group + 1) * count))}"
            hue = 50 + (155 + group * 149) % 240  # never red
            colour = f"background: hsl({hue} 60% 84%)"
        cells.append(tag("span", label if stage["ranks"] <= MAX_LABELLED else "", title=label, style=colour))
    more = f"and {stage['ranks'] - MAX_CELLS} more" if stage["ranks"] > MAX_CELLS else None
    return tag("div", *cells, more, class_="ranks")


def errors_by_layer(modules: Sequence[Record]) -> Markup:
    columns = list(dict.fromkeys(_column(module) for module in modules))
    kinds = list(dict.fromkeys(module["module"] for module in modules if module["layer"] is not None))
    step = (WIDTH - MARGIN) / len(columns)
    marks = _axes(columns, step)
    for module in modules:
        x = round(MARGIN + (columns.index(_column(module)) + 0.5) * step, 1)
        limit = _height(module["tolerance"])
        colour = _colour(kinds, module["module"]) if module["layer"] is not None else "#94a3b8"
        title = tag("title", f"{_column(module)} {module['module']}: {_number(module['error'])}")
        marks.append(tag("line", x1=x - step / 3, x2=x + step / 3, y1=limit, y2=limit, stroke=colour))
        state = "" if module["ok"] else "over"
        marks.append(tag("circle", title, cx=x, cy=_height(module["error"]), r=4, fill=colour, class_=state))
    legend = (tag("span", f"● {kind} ", style=f"color: {_colour(kinds, kind)}") for kind in kinds)
    return section(
        "Error by layer",
        note("Dots are relative errors and dashes their tolerances. A red ring marks an error above its tolerance."),
        tag("p", *legend),
        tag("svg", *marks, viewBox=f"0 0 {WIDTH} {HEIGHT + 24}", id="layers"),
    )


def _axes(columns: Sequence[object], step: float) -> list[Markup]:
    marks = []
    for decade in DECADES[::2]:
        y = _height(10.0**decade)
        marks.append(tag("line", x1=MARGIN, x2=WIDTH, y1=y, y2=y, class_="grid"))
        marks.append(tag("text", f"1e{decade}", x=4, y=y + 4))
    for i in _labelled(len(columns)):
        marks.append(tag("text", columns[i], x=round(MARGIN + (i + 0.5) * step), y=HEIGHT + 16, text_anchor="middle"))
    return marks


def _labelled(columns: int) -> range:
    """The columns that get a label, evenly spaced."""
    return range(0, columns, math.ceil(columns / MAX_AXIS_LABELS))


def expert_map(experts: Record) -> Markup:
    count = max(map(len, experts["error"]))
    width = min((WIDTH - MARGIN) / count, 40)
    height = 14 if len(experts["layers"]) < 40 else 8
    marks = [tag("text", expert, x=round(MARGIN + expert * width + 2), y=11) for expert in _labelled(count)]
    for row, layer in enumerate(experts["layers"]):
        y = 16 + row * height
        if height > 10 or row % 2 == 0:
            marks.append(tag("text", layer, x=4, y=y + height - 2))
        cells = zip(experts["error"][row], experts["tolerance"][row], experts["ok"][row], strict=True)
        for expert, (error, limit, ok) in enumerate(cells):
            share = min(error / limit, 1) if error and limit else 0
            title = tag("title", f"layer {layer}, expert {expert}: {_number(error)}")
            shade = {"fill": f"hsl(210 70% {92 - 50 * share:.0f}%)"} if ok else {"class_": "over"}
            size = {"width": round(width * 0.94, 1), "height": height - 1}
            marks.append(tag("rect", title, x=round(MARGIN + expert * width, 1), y=y, **size, **shade))
    return section(
        "Error by layer and expert",
        note(f"{experts['exercised']} of {experts['total']} experts ran. Darker is nearer the tolerance; red is over."),
        tag("svg", *marks, viewBox=f"0 0 {WIDTH} {20 + len(experts['layers']) * height}", id="experts"),
    )


def throughput(stages: Sequence[Record], seconds: float) -> Markup:
    rates = [stage["bytes"] / max(stage["seconds"], 1e-3) for stage in stages]
    rows = (
        (
            stage["stage"],
            size_text(stage["bytes"]),
            duration_text(stage["seconds"]),
            f"{size_text(rate)}/s",
            tag("div", class_="bar", style=f"width: {300 * rate / (max(rates) or 1):.0f}px"),
        )
        for stage, rate in zip(stages, rates, strict=True)
    )
    return section(
        "Throughput", note(f"{duration_text(seconds)} in all."), table(("Stage", "Bytes", "Time", "Rate", ""), rows)
    )


def _column(module: Record) -> object:
    """The label of the column that a module is drawn in."""
    if module["layer"] is not None:
        return f"v{module['layer']}" if module["module"].startswith("vision_") else module["layer"]
    if module["module"].startswith(("vision_", "projector", "deepstack")):
        return "image"
    return "out" if module["module"] in ("final_norm", "output", "score") else "in"


def _colour(kinds: list[str], kind: str) -> str:
    return COLOURS[kinds.index(kind) % len(COLOURS)]


def _height(error: float | None) -> float:
    """Where an error is drawn. None stands for NaN, which is at the top."""
    low = DECADES[0]
    high = DECADES[-1]
    decade = high if error is None else min(math.log10(max(error, 10.0**low)), high)
    return round(8 + (high - decade) / (high - low) * (HEIGHT - 16), 1)


def _number(error: float | None) -> str:
    return "not finite" if error is None else f"{error:.2g}"
