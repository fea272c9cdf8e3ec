"""What the page and the summary say of differences."""

import html
import re

import pytest

import reshard
from reshard.cli import summaries
from reshard.report.job import Job
from reshard.report.page import page
from tests.released import cases

JOB = Job(["reshard"])
DIFFERENCES = [
    {"name": "sinks", "message": "The <b>sinks</b> are lost.", "accepted": True},
    {"name": "softcap", "message": "Logits are not capped.", "accepted": False},
]


@pytest.mark.parametrize("command", ["convert", "plan"])
def test_the_page_lists_differences_and_folded_factors(command, tmp_path):
    source = cases.seeded("llama", tmp_path / "source")
    result = reshard.plan(source, "hf") if command == "plan" else reshard.convert(source, tmp_path / "out", "hf")
    assert not re.search("Differences|Accepted", page(command, result.to_dict(), JOB))
    text = page(command, result.to_dict() | {"differences": DIFFERENCES, "folded": ["the logits' 1/6"]}, JOB)
    assert "<b>" not in text
    for line in ("(unknown effect): The <b>sinks", "Refused without --accept softcap: Logits", "the logits' 1/6"):
        assert html.escape(line) in text


@pytest.mark.parametrize("left_out", [[], ["sinks", "softcap"]])
def test_a_forward_verdict_names_what_was_left_out(left_out, tmp_path):
    source = cases.seeded("llama", tmp_path / "source")
    forward = {"ok": True, "seconds": 1, "summary": [], "left_out": left_out}
    text = page("verify", reshard.verify(source, source).to_dict() | {"forward": forward}, JOB)
    line = list(summaries.proof_rows(None, forward))[1]
    assert ("Both models compute the same." in text) == line.endswith("passed") == (not left_out)
    assert ("left out: sinks, softcap" in text) == ("left out: sinks, softcap" in line) == bool(left_out)
    assert re.findall(r"<li><code>(\w+)", text) == left_out
