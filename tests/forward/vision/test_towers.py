"""InternViT alone, on Megatron's CLIPViTModel."""

import dataclasses

import pytest
import torch
from safetensors.torch import load_file

import reshard
from reshard.errors import InputError
from reshard.forward.driver.preflight import require_checkable
from reshard.layout import Layout
from tests.forward.helpers import Limited, convert, edit, edit_rank, located, open_side
from tests.support import golden, tiny_vision

pytestmark = pytest.mark.slow
QKV, NORM = "decoder.layers.1.self_attention.linear_qkv.weight", "decoder.layers.0.self_attention.k_layernorm.weight"


@pytest.fixture
def internvit(tmp_path):
    return golden.unpack("internvit_25heads", tmp_path)


def upstream(folder, name="megatron_tp8"):
    """Megatron's converter records no architecture."""
    return open_side(folder / name, like=folder / "hf")


def assert_alike(result, ranks):
    assert located(result) is None
    assert result["world_size"] == ranks
    assert result["whole_model"]["all"]["max_error"] < 1e-4
    assert not result["flags"]  # dummy heads are rightly zero
    assert {row["layer"] for row in result["modules"] if row["module"] == "vision_attention"} == {0, 1}


def test_files_of_megatrons_converter_pass_at_tp8(run, internvit):
    result = run(internvit / "hf_remote_names", upstream(internvit))
    assert_alike(result, 8)
    assert "2 vision layers;" in " ".join(result["summary"])


def test_our_torch_dist_passes_at_tp8(run, internvit, tmp_path):
    assert_alike(run(internvit / "hf", convert(internvit / "hf", tmp_path / "out", tp=8)), 8)


def _swap_k_and_v(model):
    model[QKV] = model[QKV].view(-1, 3, 4, 100)[:, [0, 2, 1]].reshape(-1, 100)


def _wake_a_dummy_head(model):
    model[QKV] = torch.ones_like(model[QKV])
    model[QKV.replace("qkv", "proj")] += 0.1


@pytest.mark.parametrize(
    ("rank", "fault", "place"),
    [
        ("06", _swap_k_and_v, (1, "vision_attention")),
        ("03", lambda model: model[NORM].copy_(model[NORM].roll(4)), (0, "vision_attention")),
        ("07", _wake_a_dummy_head, (1, "vision_attention")),
        ("05", lambda model: model["decoder.layers.0.ls1"].mul_(1.03), (0, "vision_attention_residual")),
        ("00", lambda model: model["decoder.layers.1.ls2"].mul_(1.03), (1, "vision_residual")),
        ("02", lambda model: model["class_token"].mul_(1.03), (None, "vision_patch_embedding")),
        ("01", lambda model: model.update(spare=torch.ones(2)), (None, "load")),
        ("04", lambda model: model.pop("conv1.bias"), (None, "load")),
    ],
)
def test_a_fault_on_one_of_eight_ranks_is_located(run, internvit, rank, fault, place):
    target = upstream(internvit)  # opened first, so that only the forward check sees the fault
    edit_rank(internvit / "megatron_tp8", rank, fault)
    assert located(run(internvit / "hf", target)) == (*place, None)


@pytest.mark.parametrize(
    ("style", "to", "tp"),
    [
        ("6B", "megatron", 4),
        ("300M", "megatron-legacy", 4),
        ("6B", "megatron-legacy", 2),
        ("300M", "megatron", 2),
        ("6B", "megatron", 1),
        ("300M", "megatron-legacy", 1),
    ],
)
def test_both_styles_pass_under_opengvlabs_names(run, tmp_path, style, to, tp):
    native = tiny_vision.save(tmp_path / "native", "internvl_vision", **getattr(tiny_vision, f"INTERN_{style}"))
    source = tiny_vision.save_opengvlab(tmp_path / "source", native)
    assert_alike(run(source, convert(source, tmp_path / "out", to, tp=tp)), tp)


def test_with_two_ranks_a_tp8_tower_keeps_its_dummy_heads_and_its_copies_are_compared(run, group, internvit):
    small = Limited(group, cpus=0.25)
    assert_alike(run(internvit / "hf", upstream(internvit), on=small), 2)
    target = upstream(internvit)
    edit_rank(internvit / "megatron_tp8", "05", lambda model: model["decoder.layers.0.ls1"].mul_(1.03))
    assert "copies of one weight" in run(internvit / "hf", target, on=small)["first_mismatch"]["message"]


def test_torch_dist_does_not_load_at_a_tp_with_other_dummy_heads(run, internvit, tmp_path):
    target = dataclasses.replace(open_side(convert(internvit / "hf", tmp_path / "out", tp=8)), layout=Layout(tp=2))
    assert "[2, 384, 100], not [2, 312, 100]" in str(run(internvit / "hf", target)["mismatches"])


def test_bf16_passes_and_still_sees_swapped_patch_axes(run, internvit, tmp_path):
    target = convert(internvit / "hf", tmp_path / "out", tp=2)
    assert located(run(internvit / "hf", target, "bf16")) is None
    name = "embeddings.patch_embeddings.projection.weight"
    edit(internvit / "hf", lambda tensors: tensors.update({name: tensors[name].mT}))
    assert located(run(internvit / "hf", target, "bf16")) == (None, "vision_patch_embedding", None)


def test_megatron_can_be_the_reference(run, internvit):
    assert_alike(run(upstream(internvit, "megatron_tp1"), internvit / "hf_remote_names"), 1)


def test_the_opengvlab_twin_of_these_tests_is_what_opengvlab_writes(internvit, tmp_path):
    ours = load_file(tiny_vision.save_opengvlab(tmp_path / "twin", internvit / "hf") / "model.safetensors")
    torch.testing.assert_close(ours, load_file(internvit / "hf_remote_names/model.safetensors"), rtol=0, atol=0)


def test_a_tower_takes_no_text(internvit, tmp_path):
    with pytest.raises(InputError, match="Leave --prompt out"):
        require_checkable(open_side(internvit / "hf"), "megatron", "Hello")
    (tmp_path / "data.jsonl").write_text('{"input_ids": [1, 2, 3]}\n')
    with pytest.raises(InputError, match="is a vision tower"):
        reshard.eval(internvit / "hf", tmp_path / "data.jsonl", executor="local")
