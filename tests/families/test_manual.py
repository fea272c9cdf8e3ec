"""The tables of families in the manual, held against the code."""

import re
from pathlib import Path

from reshard.families.registry import BUILT_IN, MULTIMODAL

ROOT = Path(__file__).parents[2]
KINDS = {kind.model_type: kind for kind in (*BUILT_IN, *MULTIMODAL.values())}


def table(page):
    """By model_type, the rest of its row."""
    rows = (ROOT / page).read_text().partition("| `model_type` |")[2].partition("\n\n")[0].splitlines()[2:]
    return {name: row.split("|")[2].strip() for row in rows for name in re.findall(r"`(\w+)`", row.split("|")[1])}


def test_the_readme_lists_every_family_and_each_has_a_judge():
    listed = (ROOT / "README.md").read_text().partition("| `model_type` |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", listed)) == sorted(KINDS)
    assert table("docs/contributing/tested-against.md").keys() == KINDS.keys()


def test_the_loaders_of_every_family_are_listed():
    assert table("docs/families.md") == {
        name: ", ".join(build.loader + " (hybrid)" * build.hybrid for build in kind.builds)
        for name, kind in KINDS.items()
    }
