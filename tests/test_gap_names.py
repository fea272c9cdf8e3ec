"""Every name that --accept takes has its row, and docs/accept.md shows those rows."""

import re
import runpy

import pytest

from reshard import gap_names
from reshard.forward.driver.accepted import INSEPARABLE, OMISSIONS
from tests.support.offline import ROOT

TABLE = ROOT / "reshard/gap_names.py"
SOURCES = {path: path.read_text() for path in (ROOT / "reshard").rglob("*.py") if path != TABLE}


def names_without_rows(source):
    """Names that are spelt out where a gap is made. mypy finds those that come by way of a variable."""
    return re.findall(r'(?:Gap\(|with_gap\(\s*\w+,|\bName\(|\bof_setting\()\s*"(\w+)"', source)


def test_the_page_is_up_to_date():
    script = runpy.run_path(ROOT / "scripts/write-accept-page")
    written = script["PAGE"].read_text()
    assert written == script["page"](), "Run scripts/write-accept-page."
    assert [name for name in gap_names.ROWS if f"`{name}`" not in written] == []


def test_every_gap_takes_its_name_from_the_table():
    missing = [name for source in SOURCES.values() for name in names_without_rows(source)]
    assert missing == [], "Give each a row in reshard/gap_names.py."


@pytest.mark.parametrize(
    "line", ['Gap("new", text)', 'BlockGap(\n    "new",', 'with_gap(model, "new", text)', 'gap_names.Name("new")']
)
def test_a_planted_name_is_noticed(line):
    assert names_without_rows(line) == ["new"]


def test_every_row_is_in_use():
    constants = re.findall(r"^(\w+) = _add\(", TABLE.read_text(), re.MULTILINE)
    used = {name for source in SOURCES.values() for name in re.findall(r"gap_names\.(\w+)", source)}
    assert len(constants) == len(gap_names.ROWS), "A name has two rows."
    assert [name for name in constants if name not in used] == []


def test_the_forward_check_knows_only_names_of_the_table():
    assert {*OMISSIONS, *INSEPARABLE} <= gap_names.ROWS.keys()
