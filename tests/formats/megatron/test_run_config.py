"""Megatron Bridge itself reads these files in tests/long/peers.py."""

import pytest
import yaml

import reshard
from reshard.containers.documents import yaml_document
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.layout import layout_args, read_layout
from reshard.formats.megatron.args.read import read_arch
from reshard.formats.megatron.args.run_config import run_config_args, run_config_file
from reshard.formats.megatron.args.write import megatron_args
from reshard.layout import Layout
from tests.formats.megatron.archs import DENSE, EXPRESSIBLE
from tests.support import golden, weights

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


def test_a_bridge_run_with_interleaved_experts_exports_by_way_of_any_layout(tmp_path):
    folder = golden.unpack("peer_bridge_glm4_moe", tmp_path)
    [path] = folder.rglob("run_config.yaml")
    reshard.convert(path.parent, tmp_path / "plain", "hf", like=folder / "hf")
    document = yaml.safe_load(path.read_text())
    model = document["model"]["transformer"]
    del model["moe_shared_expert_glu_interleave_size"], model["mamba_kernel_backend"]  # as in older releases
    model |= {"moe_mlp_glu_interleave_size": 4, "moe_grouped_gemm": True}
    path.write_text(yaml.safe_dump(document))
    with pytest.raises(reshard.InputError, match="moe_mlp_glu_interleave_size"):
        reshard.plan(path.parent, "hf", like=folder / "hf")
    model |= {"moe_shared_expert_glu_interleave_size": 4, "use_grouped_gemm_for_shared_expert": True}
    path.write_text(yaml.safe_dump(document))
    reshard.convert(path.parent, tmp_path / "cut", "megatron", tp=2, like=folder / "hf")
    reshard.convert(tmp_path / "cut", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", tmp_path / "plain")
