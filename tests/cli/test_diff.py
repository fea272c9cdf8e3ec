"""What `reshard diff` prints: a summary and the worst tensors."""

import json
import math

import pytest

from tests.support import tiny, weights
from tests.support.command_line import run


@pytest.fixture
def pair(tmp_path):
    return [tiny.save(tmp_path / name, "qwen3_moe", num_hidden_layers=5) for name in "ab"]


def printed(a, b):
    return [" ".join(line.split()) for line in run("diff", a, b)[1].splitlines()]


def test_many_differences_are_summed_up_and_the_worst_are_named(pair):
    def change(tensors):
        for key, tensor in tensors.items():
            if ".experts." in key and ".layers.3." not in key:
                tensor.mul_(1.5)
        tensors["model.layers.4.mlp.experts.2.up_proj.weight"].mul_(4)
        tensors["model.layers.2.mlp.experts.1.down_proj.weight"][0, 0] = math.nan

    weights.edit(pair[1], change)
    lines = printed(*pair)
    assert lines[:2] == ["48 of 108 tensors differ, and 0 are in only one checkpoint", "By layer:"]
    assert [line.partition(",")[0] for line in lines[2:6]] == [
        "0-2 12 of 21 differ in each",
        "4 12 of 21 differ",
        "By module:",
        "experts.gate 16 of 20 differ",
    ]
    *worst, rest = lines[lines.index("Worst first:") + 1 :]
    assert [line.split()[0] for line in worst[:2]] == ["layers.2.experts.1.down", "layers.4.experts.2.up"]
    assert len(worst) == 10 and rest == "... and 38 more; --json lists them all"
    assert len(json.loads(run("diff", *pair, "--json")[1])["different"]) == 48


def test_a_few_differences_need_no_tables(pair):
    assert printed(*pair) == ["0 of 108 tensors differ, and 0 are in only one checkpoint"]
    weights.edit(pair[1], lambda tensors: tensors["model.norm.weight"].mul_(2))
    total, heading, line = printed(*pair)
    assert total.startswith("1 of 108") and heading == "Worst first:" and line.endswith("relative error 1")


def test_missing_tensors_do_not_crowd_out_the_rest(pair, tmp_path):
    shorter = tmp_path / "shorter"
    run("convert", pair[0], shorter, "--to", "hf", "--layers", "0-3")
    weights.edit(shorter, lambda tensors: tensors["model.norm.weight"].mul_(2))
    lines = printed(pair[0], shorter)
    assert lines[lines.index("Only in A:") + 11 :][:2] == ["... and 11 more; --json lists them all", "Worst first:"]
