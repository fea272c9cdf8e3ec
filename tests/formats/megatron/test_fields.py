"""Every field of megatron-core's config is classified, and its own logits bear the verdict out."""

import json
import os
import re
import subprocess
import sys

import pytest
import yaml

from reshard.errors import InputError
from reshard.families.registry import family_of
from reshard.formats.megatron.args import mup
from reshard.formats.megatron.args import unmapped as origin
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.run_config import RUN_CONFIG, run_config_args, run_config_file
from reshard.formats.megatron.args.write import megatron_args
from tests.oracle import megatron_config
from tests.support import tiny
from tests.support.offline import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def configs():
    return {name: tiny.build(name).config for name in ("qwen3_moe", "deepseek_v3")}


@pytest.fixture(scope="module", params=["installed", "megatron-newest"])
def walked(request, configs, tmp_path_factory):
    overlays = [] if request.param == "installed" else [overlay(request.param)]
    jobs = {n: (megatron_config.transformer_config(c), megatron_config.model_options(c, 1)) for n, c in configs.items()}
    return run_module("field_walk", overlays, tmp_path_factory.mktemp("walk") / "found.json", json.dumps(jobs))


def overlay(name):
    folder = ROOT / ".tools" / name
    if not (folder / ".installed").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No {name}: run scripts/install-oracles.")
    return folder


def run_module(name, overlays, out, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [*overlays, ROOT])), "CUDA_VISIBLE_DEVICES": ""}
    environment["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    command = [sys.executable, "-m", f"tests.formats.megatron.{name}", *arguments, out]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads(out.read_text())


def is_reported(config, field, value):
    """When Megatron Bridge saves the model with this one field changed."""
    arch = family_of(config.to_dict()).read(config.to_dict())
    document = yaml.safe_load(run_config_file(megatron_args(arch))[RUN_CONFIG])
    document["model"][field] = value
    try:
        args = run_config_args(yaml.safe_load(yaml.safe_dump(document)), RUN_CONFIG)
        folded = mup.beyond_config(arch, args) != mup.beyond_config(arch, {})
        return bool(conflicts(arch, args) or list(origin.unmapped(args)) or folded)
    except InputError:
        return True


def missed(walked, configs):
    changing = [(name, field, value) for name, field, value, seen in walked["effects"] if seen == "logits"]
    return [field for name, field, value in changing if not is_reported(configs[name], field, value)]


@pytest.mark.sample("megatron-newest")
def test_every_field_is_classified(walked):
    assert len(walked["fields"]) > 200
    usual = {"moe_router_load_balancing_type": "aux_loss"}
    assert list(origin.unmapped(dict.fromkeys(walked["fields"], False) | usual)) == []


def test_so_is_all_that_megatron_lm_parses_or_sets_as_it_runs(tmp_path):
    newest = overlay("megatron-newest")
    names = set(run_module("parser_names", [newest], tmp_path / "names.json"))
    for path in (newest / "megatron/training").rglob("*.py"):
        names.update(re.findall(r"(?<![\w.])args\.(\w+) [-+|]?= ", path.read_text()))
    assert {"lr", "params_dtype"} < names
    usual = {"moe_router_load_balancing_type": "aux_loss"}
    assert list(origin.unmapped(dict.fromkeys(names, False) | usual)) == []


def test_whatever_changes_the_logits_is_reported(walked, configs):
    seen = [seen for *_, seen in walked["effects"]]
    assert seen.count("logits") > 15 and seen.count("none") > 120
    assert not any(is_reported(config, "hidden_dropout", 0.5) for config in configs.values())
    assert missed(walked, configs) == []


def test_a_field_wrongly_taken_for_harmless_is_caught(walked, configs, monkeypatch):
    monkeypatch.setattr(origin, "_BESIDE", {"num_layers": {"moe_expert_capacity_factor"}})
    assert "moe_expert_capacity_factor" in missed(walked, configs)
