"""Megatron Bridge itself reads these files in tests/long/peers.py."""

import pytest
import yaml

from reshard.containers.documents import yaml_document
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.layout import layout_args, read_layout
from reshard.formats.megatron.args.read import read_arch
from reshard.formats.megatron.args.run_config import run_config_args, run_config_file
from reshard.formats.megatron.args.write import megatron_args
from reshard.layout import Layout
from tests.formats.megatron.archs import DENSE, EXPRESSIBLE
from tests.support import golden

PATH = "run_config.yaml"


@pytest.mark.parametrize("arch", EXPRESSIBLE)
def test_the_run_config_describes_the_same_model(arch):
    layout = Layout(tp=2, pp=2, first_stage_layers=1)
    files = run_config_file(megatron_args(arch) | layout_args(layout))
    args = run_config_args(yaml_document(files[PATH], PATH), PATH)
    assert conflicts(arch, args) == []
    assert conflicts(read_arch(args), megatron_args(arch)) == []
    assert read_layout(args) == layout


@pytest.mark.parametrize("name", ["peer_bridge_gpt_oss", "peer_bridge_glm4_moe"])
def test_every_field_is_one_that_bridge_wrote_too(name, tmp_path):
    text = next(golden.unpack(name, tmp_path).rglob("run_config.yaml")).read_bytes()
    theirs = yaml.safe_load(text)["model"]
    args = megatron_args(read_arch(run_config_args(yaml_document(text, PATH), PATH))) | {"moe_setting_of_a_fork": 1}
    ours = yaml.safe_load(run_config_file(args)[PATH])["model"]
    assert ours.keys() <= theirs.keys() | theirs["transformer"].keys()


def test_rank_files_get_none():
    assert run_config_file(megatron_args(DENSE) | {"ckpt_format": "torch"}) == {}
