"""Write the table of docs/contributing/engines.md from what the tests assert: python -m tests.engines.table"""

import re

from reshard.engines import ENGINES
from tests.engines import expected
from tests.support.offline import ROOT

PAGE = ROOT / "docs/contributing/engines.md"
START = "<!-- From here to the end mark, `python -m tests.engines.table` writes the page. -->"
END = "<!-- End mark. -->"
TITLES = {
    "twin": "Control",
    "like": "With `--like`",
    "no-like": "Without",
    "parts": "Tower, MTP",
    "cut": "`--layers`",
    "vocab": "`--vocab-size`",
    "merged": "Merged",
    "lora": "`--to peft`",
}


def _line(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _table() -> list[str]:
    titles = ["Family", *(TITLES.get(form, f"`{form}`") for form in expected.COLUMNS)]
    lines = [_line(titles), "|---" * len(titles) + "|"]
    for row, forms in expected.CELLS.items():
        letters = [f"`{forms[form]}`" if form in forms else "" for form in expected.COLUMNS]
        lines.append(_line([f"`{row}`".replace("_classifier`", "` classifier"), *letters]))
    return lines


def _obstacles() -> list[str]:
    lines = []
    for obstacle in expected.OBSTACLES:
        where = ", ".join(f"`{row}`" for row in obstacle.rows) or "any family"
        if obstacle.forms != ("twin",):
            where += f" ({', '.join(TITLES.get(form, f'`{form}`') for form in obstacle.forms)})"
        lines.append(f"- {ENGINES[obstacle.loader]}, {where}: {obstacle.reason}")
    return lines


def updated(page: str) -> str:
    text = "\n".join([START, "", *_table(), "", "Why a cell has `-`:", "", *_obstacles(), "", END])
    changed, count = re.subn(f"{re.escape(START)}.*{re.escape(END)}", lambda _: text, page, flags=re.DOTALL)
    assert count == 1, "The page has lost its marks"
    return changed


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text()))
