"""What the page says of its job: the date, the command line, Megatron's flags, and what was accepted."""

import html
import re
import shlex
from datetime import UTC, datetime, timedelta

import pytest

import reshard
from reshard.options.invocation import Invocation
from tests.released import cases
from tests.support.command_line import run


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return cases.seeded("llama", tmp_path / "source")


def facts(page):
    rows = re.findall(r"<tr><th>([^<]*)</th><td>(.*?)</td>", page.read_text())
    return {label: html.unescape(re.sub("</?(code|span)>", "", text)) for label, text in rows}


def test_a_conversion_shows_its_date_its_command_and_the_flags_that_load_it(source, tmp_path):
    words = ["convert", str(source), "<b>out</b>'s", "--to", "megatron", "--pp", "2", "--report", "page.html"]
    assert run(*words)[0] == 0
    shown = facts(tmp_path / "page.html")
    made = datetime.strptime(shown["Date"], "%Y-%m-%d %H:%M UTC").replace(tzinfo=UTC)
    assert abs(datetime.now(UTC) - made) < timedelta(hours=1)
    assert shlex.split(shown["Command"]) == ["reshard", *words]
    assert shown["reshard args"] == run("args", words[2])[1].strip()
    assert "<b>" not in (tmp_path / "page.html").read_text()


def test_a_check_shows_the_flags_of_the_layout_that_it_was_given(source, tmp_path):
    reshard.convert(source, "out", "megatron")
    reshard.verify(source, "out", pp=2, report="pair.html")
    reshard.verify("out", report="alone.html")
    assert facts(tmp_path / "pair.html")["reshard args"] == reshard.args("out", pp=2).command
    assert facts(tmp_path / "alone.html")["reshard args"] == reshard.args("out").command
    assert facts(tmp_path / "alone.html")["Command"] == "reshard verify out --report alone.html"


def test_only_a_megatron_checkpoint_has_flags(source, tmp_path):
    reshard.convert(source, "out", "hf", report="convert.html")
    reshard.plan(source, "megatron", report="plan.html")
    assert facts(tmp_path / "convert.html").keys() == facts(tmp_path / "plan.html").keys() == {"Date", "Command"}


def test_what_was_accepted_stands_among_the_verdicts(source, tmp_path):
    reshard.convert(source, "out", "megatron", set={"hidden_act": "gelu"}, accept="hidden_act", report="page.html")
    verdicts = (tmp_path / "page.html").read_text().partition('<table id="job">')[0]
    assert "<code>hidden_act</code> (another model): hidden_act is &#x27;gelu&#x27;" in verdicts
    assert "--num-layers" in facts(tmp_path / "page.html")["reshard args"]


def test_a_refusal_of_args_is_shown_and_fails_nothing(source, tmp_path):
    reshard.convert(source, "out", "megatron", set={"rope_theta": 10.5}, loader="bridge", report="page.html")
    assert re.match("error: .* --accept rotary_base", facts(tmp_path / "page.html")["reshard args"])


@pytest.mark.parametrize(
    "options", [["secret=abc", "endpoint_url=http://u:abc@127.0.0.1"], {"abc": 1, "a": {"b": "abc"}}]
)
def test_no_option_of_a_store_is_spelt_out(options):
    words = Invocation("plan", ("a",), {"to": "hf", "dst_options": options}).words()
    assert words == ["reshard", "plan", "a", "--to", "hf", "--dst-option", "***", "--dst-option", "***"]


def test_a_secret_of_the_environment_is_hidden_in_any_word(source, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up-for-this-test")
    reshard.plan(source, "hf", report="a-made-up-for-this-test.html")
    assert facts(tmp_path / "a-made-up-for-this-test.html")["Command"].endswith("--report 'a-***.html'")


def test_a_call_from_python_is_spelt_as_flags():
    keywords = {"layers": [0, 2], "set": {"a": "b"}, "rope_interleaved": False, "overwrite": True, "count_loss": False}
    words = Invocation("average", ("a", "b"), keywords | {"weights": (1, 2), "like": None, "progress": True}).words("c")
    assert shlex.join(words) == (
        """reshard average a b c --layers 0,2 --set 'a="b"' --rope-interleaved false --overwrite --weights 1,2"""
    )
