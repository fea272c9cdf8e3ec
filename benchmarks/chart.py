"""Each figure that has a target, as a bar beside that target."""

import math
from typing import Any

from reshard.report.markup import tag

ROW = 20
LABELS = 560
HALF = 130


def chart(figures: list[dict[str, Any]]) -> str:
    aimed = [figure for figure in figures if figure["met"] is not None]
    centre = LABELS + HALF
    height = ROW * len(aimed) + 34
    marks = [tag("rect", width="100%", height="100%", fill="white")]
    for row, figure in enumerate(aimed):
        most = figure["at_most"]
        least = figure["at_least"]
        y = 30 + row * ROW
        margin = most / max(figure["value"], 1e-9) if most else figure["value"] / least
        length = round(max(min(math.log2(max(margin, 1e-9)) / 2, 1), -1) * HALF)
        colour = "#16a34a" if figure["met"] else "#dc2626"
        marks.append(
            tag(
                "text",
                f"{figure['name']}: {figure['value']:g} ({'≤' if most else '≥'} {most or least:g})",
                x=6,
                y=y + 12,
            )
        )
        marks.append(
            tag("rect", x=centre + min(length, 0), y=y + 2, width=max(abs(length), 2), height=ROW - 6, fill=colour)
        )
    for x, text in ((centre - HALF, "4 x worse"), (centre, "target"), (centre + HALF, "4 x better")):
        marks += [
            tag("line", x1=x, x2=x, y1=24, y2=height, stroke="#94a3b8"),
            tag("text", text, x=x, y=16, text_anchor="middle"),
        ]
    size = {"width": centre + HALF + 40, "height": height}
    return tag("svg", *marks, xmlns="http://www.w3.org/2000/svg", font_family="sans-serif", font_size=12, **size) + "\n"
