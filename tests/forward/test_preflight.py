"""What would stop the check is found before a byte moves, and what lies around an install does not stop it."""

import contextlib
import dataclasses
import json
import os
import re
import subprocess
import sys

import pytest
import torch

import reshard
from reshard.api import _forward as forward
from reshard.api.options import parse
from reshard.errors import InputError
from reshard.forward.driver import preflight, sizing
from reshard.forward.driver.session import Session
from reshard.layout import Layout
from tests.forward.helpers import convert, edit_rank, located, open_side
from tests.forward.installs import group_with, overlay
from tests.support import golden, tiny, tiny_vision, weights

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("hf"), "llama")


@pytest.fixture
def dry_run(group, monkeypatch):
    monkeypatch.setattr(forward, "LocalGroup", lambda device: contextlib.nullcontext(group))

    def dry_run(a, b, prompt=None, converting=True):
        options = parse("verify", "", {"executor": "local", "device": "cpu"})
        forward.ForwardCheck(options, "fp32", prompt, print).dry_run(a, b, converting)

    return dry_run


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_no_gpu_is_refused_with_nothing_written(source, tmp_path):
    with pytest.raises(InputError, match=r"sees no GPU.*--device cpu"):
        reshard.convert(source, tmp_path / "out", "megatron", verify="forward", device="gpu", executor="local")
    assert not (tmp_path / "out").exists()
    (tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}')
    command = ["eval", source, "--data", tmp_path / "data.jsonl", "--device", "gpu", "--executor", "local"]
    done = subprocess.run([sys.executable, "-m", "reshard", *command], capture_output=True, text=True)
    assert (done.returncode, "sees no GPU" in done.stderr) == (2, True)


def test_a_model_that_transformers_refuses_is_refused_with_nothing_written(dry_run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"initializer_range": "small"}))
    with pytest.raises(InputError, match="transformers refuses the config"):
        reshard.convert(source, tmp_path / "out", "megatron", verify="forward", executor="local")
    assert not (tmp_path / "out").exists()


def test_the_layout_is_blamed_only_for_its_own_faults(dry_run, source, tmp_path):
    a = open_side(source)
    b = open_side(convert(source, tmp_path / "out", tp=2))
    dry_run(a, b)
    with pytest.raises(InputError, match=r"refuses this model at TP5: .*Choose another layout"):
        dry_run(a, dataclasses.replace(b, layout=Layout(tp=5)))
    with pytest.raises(InputError, match=r"megatron-core 0\.\d+.* cannot build this model: .*Try another release"):
        dry_run(a, dataclasses.replace(b, megatron_args={**b.megatron_args, "num_experts": -1}))


def test_a_conversion_needs_a_source_that_loads_and_takes_the_prompt(dry_run, source, tmp_path):
    with pytest.raises(InputError, match="--prompt cannot be used"):
        dry_run(open_side(source), open_side(source), "Why?")
    root = golden.unpack("mixtral_tp2ep2", tmp_path)
    a, b = open_side(root / "legacy"), open_side(root / "hf")
    edit_rank(root / "legacy", "01_001", lambda model: model.pop("decoder.layers.1.pre_mlp_layernorm.weight"))
    with pytest.raises(InputError, match=r"cannot load .* lacks"):
        dry_run(a, b)
    dry_run(a, b, "Why?", converting=False)


@pytest.mark.parametrize("form", ["torch_dist", "legacy"])
def test_a_megatron_source_is_tried_with_one_expert_a_layer(form, dry_run, monkeypatch, tmp_path):
    root = golden.unpack("mixtral_tp2ep2", tmp_path)
    opened = []
    open_sides = Session.open
    monkeypatch.setattr(Session, "open", lambda *args: opened.extend(open_sides(*args)) or opened)
    dry_run(open_side(root / form), open_side(root / "hf"))
    built = {name: value for name, value in weights.load(root / "hf").items() if not re.search(r"experts\.[1-9]", name)}
    layers = sum(value.numel() for name, value in built.items() if ".layers." in name)
    tables = 2 * opened[0].side.megatron_args["padded_vocab_size"] * 24
    assert opened[0].survey.whole_bytes == 4 * (layers + tables + 24)


def test_a_step_that_no_rank_could_hold_is_refused(group, source):
    side = open_side(source)
    runs = sizing.plan_pair(side, side, "fp32", group.capacity())
    session, _ = preflight.dry_run(group, side, side, runs, print)
    huge = dataclasses.replace(side, sizes=side.sizes._replace(ffn=1 << 40))
    with pytest.raises(InputError, match=r"holds 294912\.0 GiB at once"):
        preflight.require_room(session, huge, runs[0])


@pytest.mark.parametrize("overlays", [[], ["megatron-newest"]], ids=["oldest", "newest"])
@pytest.mark.sample("newest")
def test_apex_a_broken_engine_and_its_switches_do_not_stop_cpu_ranks(overlays, source, run, tmp_path):
    """The bare Transformer Engine wheel raises when it is imported. An empty Apex is enough for Megatron to use it."""
    (tmp_path / "site/apex").mkdir(parents=True)
    (tmp_path / "site/apex/__init__.py").touch()
    switches = dict.fromkeys(("NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN", "NVTE_UNFUSED_ATTN"), "0")
    with group_with(tmp_path / "site", *map(overlay, ["transformer-engine", *overlays]), **switches) as ranks:
        for number, model in enumerate((source, tiny_vision.save(tmp_path / "vision", "internvl"))):
            result = run(model, convert(model, tmp_path / str(number)), on=ranks)
            assert (located(result), result["whole_model"]["all"]["max_error"] < 1e-4) == (None, True)


def test_gpus_are_counted_in_another_process_than_the_one_that_forks_the_ranks():
    script = (
        "import os, torch\n"
        "from reshard.forward.rank.device import count_gpus\n"
        "parent = os.getpid()\n"
        "torch.cuda.device_count = lambda: 3 * (os.getpid() != parent)\n"
        "print(count_gpus())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "3\n"


def test_transformers_is_told_to_take_no_kernels_from_the_hub(source, monkeypatch):
    from reshard.forward.rank.hf import model
    from reshard.forward.rank.hf.weights import Weights

    side, told = open_side(source), []
    empty = model.build_empty(side, torch.float32)
    monkeypatch.setattr(type(empty), "set_use_kernels", lambda self, wanted, *args: told.append(wanted))
    model.load_pretrained(empty, Weights(side), set(), torch.float32, "cpu")
    assert told == [False]


def test_a_prompt_in_another_encoding_is_refused(source):
    latin = os.fsdecode("Où?".encode("latin-1"))  # as Python reads such a command line
    with pytest.raises(InputError, match="--prompt is not UTF-8"):
        preflight.require_checkable(open_side(source), "megatron", latin)


def test_a_prompt_that_no_tokenizer_can_take_is_refused_with_nothing_written(dry_run, source, tmp_path):
    with pytest.raises(InputError, match="--prompt cannot be used"):
        reshard.convert(source, tmp_path / "out", "megatron", verify="forward", prompt="Why?", executor="local")
    assert not (tmp_path / "out").exists()
