"""Expressions from a user or a checkpoint match as Python's own do, or are refused in bounded time and memory."""

import itertools
import json
import re

import pytest
from peft.utils.other import get_pattern_key

import reshard
from reshard import expressions
from reshard.expressions import Expressions
from reshard.formats.peft.by_module import ByModule
from reshard.forward.adapters import peft as forward_peft
from tests.support import plain_model, weights

MODULE = "model.layers.10.self_attn.q_proj"
ENDLESS = r"(.|..|.*)*(.|.*)*\1\2\d{3}"


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(expressions, "MAX_SECONDS", 0.2)


@pytest.mark.parametrize(
    "text", [r".*q_proj$", r"q_proj", r"model\.layers\.\d{1,2}\.(?!mlp)", r"(?i)MODEL", r"(\w+\.)+k"]
)
def test_it_matches_as_re_does(text):
    assert Expressions([text], "a test").matches(MODULE) == bool(re.match(text, MODULE))


@pytest.mark.parametrize(
    ("text", "said"),
    [
        (ENDLESS, "limit of 0.2 seconds"),
        ("a{2000000000}", "limit of 1,000,000 characters"),
        ("((a{900}){900}){900}", "limit of 1,000,000 characters"),
        ("(" * 5000 + ")" * 5000, "limit of Python's stack"),
        ("a{0,99999999999}", "no regular expression"),
        (r"\p{L}", "no regular expression"),
        ("(?:modal){e<=1}", "read in different ways"),
        ("[[:alpha:]]", "read in different ways"),
    ],
    ids=lambda text: text[:24],
)
def test_one_past_a_limit_is_refused(text, said):
    with pytest.raises(reshard.InputError, match=f"of a test .*{said}"):
        Expressions([text], "a test").matches(MODULE)


def test_matches_that_are_each_short_of_the_limit_add_up():
    slow = Expressions([ENDLESS], "a test")
    assert not slow.matches(MODULE[:7])
    with pytest.raises(reshard.InputError, match="seconds"):
        for _ in range(100_000):
            slow.matches(MODULE[:7])


def test_keep_plain_and_an_ignore_list_are_bounded(tmp_path):
    source = plain_model.save(tmp_path / "hf", ffn=256, layers=1)
    with pytest.raises(reshard.InputError, match="of --keep-plain backtracks"):
        reshard.convert(source, tmp_path / "out", "hf", dtype="int4", keep_plain=f"re:{ENDLESS}")
    reshard.convert(source, tmp_path / "out", "hf", dtype="int4")
    config = weights.config(tmp_path / "out")
    config["quantization_config"]["ignore"] = [f"re:{ENDLESS}"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(reshard.InputError, match="ignore list backtracks"):
        reshard.plan(tmp_path / "config.json", "hf")


def test_an_adapters_patterns_are_bounded():
    patterns = {ENDLESS.replace(r"\1\2", r"\3\4"): 2}
    with pytest.raises(reshard.InputError, match="of rank_pattern backtracks"):
        ByModule(patterns, 8, "rank_pattern").of(MODULE)
    with pytest.raises(reshard.InputError, match=r"of alpha_pattern .* backtracks"):
        forward_peft._alpha({"alpha_pattern": patterns}, MODULE)


def test_a_module_takes_the_pattern_that_peft_gives_it():
    patterns = [
        "q_proj",
        "q.proj",
        r"q\.proj",
        r"0\.self_attn\.q_proj",
        r"self_attn\.k_proj",
        "proj",
        "0.self_attn.q_proj",
        MODULE,
        f"a.{MODULE}",
        r"1\d\..*",
        "^model.*k_proj",
        ".",
    ]
    for pair in itertools.permutations(patterns, 2):
        setting = ByModule({pattern: pattern for pattern in pair}, None, "a test")
        for module in (MODULE, MODULE.replace("q_", "k_"), MODULE.replace("10", "0"), "q_proj", "x"):
            assert (setting.of(module) or module) == get_pattern_key(pair, module)


@pytest.mark.parametrize("spelled", [str, re.escape])
def test_a_pattern_for_each_module_is_looked_up(monkeypatch, spelled):
    monkeypatch.setattr(expressions, "MAX_EXPRESSIONS", 0)
    ranks = {f"model.layers.{n // 256}.mlp.experts.{n % 256}.up_proj": n for n in range(15_000)}
    setting = ByModule({spelled(module): rank for module, rank in ranks.items()}, None, "a test")
    assert {module: setting.of(module) for module in ranks} == ranks
