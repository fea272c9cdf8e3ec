"""The table of options, held against the functions' signatures and the formats, and what follows from a row."""

import inspect
import json
import re
import typing

import pytest

import reshard
from reshard.api.choices import choices
from reshard.api.options import parse
from reshard.cli.app import app
from reshard.formats.registry import FORMATS, WRITABLE
from reshard.options.row import Need
from reshard.options.table import OPTIONS, options_of
from tests.support import golden
from tests.support.command_line import run

PATHS = {"src", "srcs", "dst", "ckpt", "a", "b", "framework"}
FUNCTIONS = [*app.commands, "open"]
MEGATRONS_FLAGS = {
    "--tensor-model-parallel-size": "tp",
    "--pipeline-model-parallel-size": "pp",
    "--virtual-pipeline-model-parallel-size": "vpp",
    "--num-virtual-stages-per-pipeline-rank": "vpp",
    "--expert-model-parallel-size": "ep",
    "--expert-tensor-parallel-size": "etp",
    "--decoder-first-pipeline-num-layers": "first_stage_layers",
    "--decoder-last-pipeline-num-layers": "last_stage_layers",
    "--account-for-embedding-in-pipeline-split": "count_embedding",
    "--account-for-loss-in-pipeline-split": "count_loss",
    "--pipeline-model-parallel-layout": "pipeline_layout",
    "--make-vocab-size-divisible-by": "vocab_multiple",
}


def keywords_by_flag(command):
    return {flag: parameter.name for parameter in app.commands[command].params for flag in parameter.opts}


def unusual_value(name):
    others = [choice for choice in choices(name) if choice != OPTIONS[name].default]
    return others[0] if others else 3


@pytest.mark.parametrize("command", FUNCTIONS)
def test_a_functions_annotations_name_the_options_that_the_table_gives_it(command):
    parameters = dict(inspect.signature(getattr(reshard, command)).parameters)
    (keywords,) = typing.get_args(parameters.pop("options").annotation)
    annotated = [*parameters.keys() - PATHS, *keywords.__annotations__]
    assert sorted(annotated) == sorted(option.keyword for option in options_of(command).values())


def test_each_row_names_commands_and_formats_that_exist():
    for option in OPTIONS.values():
        assert option.commands and set(option.commands) <= set(FUNCTIONS)
        assert set(option.formats) <= set(WRITABLE)
    assert set(OPTIONS["loader"].formats) == {name for name in WRITABLE if FORMATS[name].loaders}


def test_megatrons_spellings_are_aliases():
    assert MEGATRONS_FLAGS.items() <= keywords_by_flag("convert").items()


def test_plan_takes_every_flag_of_convert(tmp_path):
    assert keywords_by_flag("convert").keys() - keywords_by_flag("plan").keys() == {"DST"}
    source = golden.unpack("mixtral_tp2ep2", tmp_path) / "hf"
    flags = ["--overwrite", "--verify", "forward", "--device", "cpu", "--verify-dtype", "bf16", "--prompt", "Why?"]
    status, summary, _ = run("plan", source, "--to", "megatron", *flags, "--json")
    assert status == 0 and "forward" in json.loads(summary)["checks"]


@pytest.mark.parametrize("name", [name for name, option in OPTIONS.items() if option.formats])
def test_a_format_refuses_an_option_that_is_for_others(name, tmp_path):
    for to in set(WRITABLE) - set(OPTIONS[name].formats):
        with pytest.raises(reshard.InputError, match=f"{OPTIONS[name].flag} is for --to .*, and --to is {to}"):
            reshard.convert(tmp_path / "model", tmp_path / "out", to, **{name: unusual_value(name)})


@pytest.mark.parametrize(("to", "flags"), [("hf", "--key-scheme stacked"), ("nanotron", "--max-shard-size 5GB")])
def test_plan_refuses_an_option_of_another_format(to, flags, tmp_path):
    status, _, message = run("plan", tmp_path, "--to", to, *flags.split())
    assert status == 2 and f"{flags.split()[0]} is for --to" in message


@pytest.mark.parametrize("need", [Need.FORWARD, Need.NODES])
def test_plan_refuses_an_option_whose_need_is_not_met(need, tmp_path):
    names = [name for name, option in OPTIONS.items() if need in option.needs]
    assert names
    for name in names:
        refusal = f"{OPTIONS[name].flag} {need.value.format(level_flag='--verify')}"
        with pytest.raises(reshard.InputError, match=re.escape(refusal)):
            reshard.plan(tmp_path, "hf", **{name: unusual_value(name)})


def test_none_and_a_default_choice_ask_for_nothing():
    asked = parse("convert", "model", {"tp": None, "key_scheme": "AUTO", "overwrite": False, "dst_options": {}})
    assert asked.given == () and asked.layout is None


@pytest.mark.parametrize("spelling", ["transformer_layer", "Transformer-Layer"])
def test_a_choice_reaches_its_writer_as_the_table_spells_it(spelling):
    assert parse("convert", "model", {"mtp_module": spelling}).request.writing.mtp_module == "transformer_layer"


def test_a_switch_given_as_text_is_refused(tmp_path):
    with pytest.raises(reshard.InputError, match="--overwrite is the text 'false'"):
        reshard.convert(tmp_path / "source", tmp_path / "out", "hf", overwrite="false")


def test_a_keyword_of_another_command_is_a_type_error():
    with pytest.raises(TypeError, match="unexpected keyword argument 'nodes'"):
        reshard.convert("model", "out", "hf", nodes=2)


def test_eval_has_a_dtype_of_its_own():
    assert parse("eval", "model", {"dtype": "bfloat16"}).eval_dtype == "bf16"
    with pytest.raises(reshard.InputError, match=r"--dtype is 'fp8'\. Choose from fp32, bf16\."):
        parse("eval", "model", {"dtype": "fp8"})
