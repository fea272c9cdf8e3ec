"""docs/contributing/engines.md, held against the tests' data."""

import re

from tests.engines import expected, table
from tests.support.offline import ROOT

PAGE = table.PAGE.read_text()


def test_the_table_is_what_the_tests_assert():
    assert table.updated(PAGE) == PAGE, "Run python -m tests.engines.table"


def test_a_changed_cell_is_noticed(monkeypatch):
    monkeypatch.setitem(expected.CELLS["llama"], "fp8", "RRR")
    assert table.updated(PAGE) != PAGE


def test_the_page_names_the_versions_that_ran():
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "tests/engines/constraints.txt").read_text(), re.MULTILINE))
    assert f"vLLM {pins['vllm']}" in PAGE
    assert f"SGLang {pins['sglang']}" in PAGE


def test_every_cell_that_fails_has_its_reason():
    failing = [
        (row, form, loader)
        for row, forms in expected.CELLS.items()
        for form in forms
        for loader in expected.LOADERS
        if expected.letter(row, form, loader) == expected.UNJUDGED and expected.is_run(row, form, loader)
    ]
    assert {expected.obstacle(*cell) for cell in failing} == set(expected.OBSTACLES)
