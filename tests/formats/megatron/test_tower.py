"""Vision towers, alone and in vision-language models."""

import pytest
import torch
import transformers

import reshard
from tests.support import golden, tiny_vision, weights


@pytest.fixture
def vit(tmp_path):
    return golden.unpack("internvit_25heads", tmp_path)


@pytest.mark.parametrize(
    ("source", "tp"), [("hf", 8), ("hf_remote_names", 8), ("hf", 1), ("megatron_tp1", 8), ("megatron_tp8", 1)]
)
def test_rank_files_equal_those_of_megatrons_converter(vit, tmp_path, source, tp):
    reshard.convert(vit / source, tmp_path / "out", "megatron-legacy", tp=tp)
    ours, theirs = weights.rank_files(tmp_path / "out"), weights.rank_files(vit / f"megatron_tp{tp}")
    assert ours.keys() == theirs.keys()
    for rank in theirs:
        found, wanted = (torch.load(files[rank], weights_only=False)["model"] for files in (ours, theirs))
        assert found.keys() == wanted.keys()
        assert all(found[k] is None if v is None else weights.same_bits(found[k], v) for k, v in wanted.items())


@pytest.mark.parametrize("source", ["megatron_tp1", "megatron_tp8", "hf_remote_names"])
@pytest.mark.parametrize("twin", ["hf", "hf_remote_names"])
def test_the_way_back_takes_the_names_of_like(vit, tmp_path, source, twin):
    reshard.convert(vit / source, tmp_path / "out", "hf", like=vit / twin)
    weights.assert_same(tmp_path / "out", vit / twin)


def test_with_no_args_and_no_like_the_shapes_give_the_config(vit, tmp_path):
    import transformers

    reshard.convert(vit / "megatron_tp8", tmp_path / "out", "hf")
    expected = weights.load(vit)
    model = transformers.AutoModel.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert (model(expected["pixel_values"]).last_hidden_state - expected["last_hidden_state"]).abs().max() < 1e-4


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize(("first", "second"), [(2, 8), (8, 4), (4, 1)])
def test_dummy_heads_are_stripped_and_added_between_tp_sizes(vit, tmp_path, to, first, second):
    reshard.convert(vit / "hf", tmp_path / "first", to, tp=first)
    reshard.convert(tmp_path / "first", tmp_path / "second", "megatron-legacy", tp=second)
    state = torch.load(weights.rank_files(tmp_path / "second")["mp_rank_00"], weights_only=False)["model"]
    assert len(state["decoder.layers.0.self_attention.q_layernorm.weight"]) == 4 * {8: 4, 4: 7, 1: 25}[second]
    reshard.convert(tmp_path / "second", tmp_path / "back", "hf")
    weights.assert_same(tmp_path / "back", vit / "hf")


@pytest.mark.parametrize("key", ["linear_qkv.weight", "linear_proj.weight", "k_layernorm.weight"])
def test_dummy_heads_that_have_learnt_something_are_reported(vit, tmp_path, key):
    path = weights.rank_files(vit / "megatron_tp8")["mp_rank_06"]
    weights.edit_rank(
        path, lambda state: state["model"][f"decoder.layers.1.self_attention.{key}"].view(-1)[-1].fill_(0.01)
    )
    with pytest.raises(reshard.InputError, match=f"dummy heads in .*{key}.*mp_rank_06.*not zero"):
        reshard.convert(vit / "megatron_tp8", tmp_path / "out", "hf", verify="none")
    result = reshard.convert(vit / "megatron_tp8", tmp_path / "out", "hf", drop_dummy_heads=True)
    assert any("dummy" in rule for rule in result.dropped)
    weights.assert_same(tmp_path / "out", vit / "hf")


@pytest.mark.slow
@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize("family", [*tiny_vision.FAMILIES, "opengvlab"])
def test_weights_and_processor_files_come_back(tmp_path, family, to):
    source = tiny_vision.save(tmp_path / "hf", "internvl" if family == "opengvlab" else family)
    if family == "opengvlab":
        tiny_vision.save_opengvlab(tmp_path / "remote", source)
        source = tmp_path / "remote"
    reshard.convert(source, tmp_path / "out", to, tp=2, pp=1 if family == "internvl_vision" else 2)
    reshard.convert(tmp_path / "out", tmp_path / "back", "hf")
    weights.assert_same(tmp_path / "back", transposed(source) if family == "qwen3_vl_moe" else source)
    for name in ("config.json", "preprocessor_config.json"):
        assert (tmp_path / "back" / name).read_bytes() == (source / name).read_bytes()


def test_a_fused_qkv_bias_is_regrouped_by_head_at_tp4(tmp_path):
    changes = {"attention_bias": True, "use_qk_norm": False, "norm_type": "layer_norm", "num_attention_heads": 4}
    native = tiny_vision.save(tmp_path / "hf", "internvl_vision", hidden_size=32, **changes)
    tiny_vision.save_opengvlab(tmp_path / "remote", native)
    reshard.convert(tmp_path / "remote", tmp_path / "out", "megatron-legacy", tp=4)
    state = torch.load(weights.rank_files(tmp_path / "out")["mp_rank_02"], weights_only=False)["model"]
    wanted = [weights.load(native)[f"encoder.layer.0.attention.{x}_proj.bias"][16:24] for x in "qkv"]
    assert torch.equal(state["decoder.layers.0.self_attention.linear_qkv.bias"], torch.cat(wanted))
    reshard.convert(tmp_path / "out", tmp_path / "back", "hf")
    weights.assert_same(tmp_path / "back", tmp_path / "remote")


def test_a_whole_towers_linear_fc1_is_not_cut(tmp_path):
    source = tiny_vision.save(tmp_path / "hf", "qwen3_vl")
    reshard.convert(source, tmp_path / "out", "megatron-legacy", tp=2, pp=2)
    tower = {
        "visual." + key[6:]: value for key, value in weights.load(source).items() if key.startswith("model.visual.")
    }
    for name, path in weights.rank_files(tmp_path / "out").items():
        state = torch.load(path, weights_only=False)["model"]
        weights.assert_same(
            {k: v for k, v in state.items() if not k.startswith("language_model.")},
            tower if name.endswith("000") else {},
        )


def transposed(folder):
    return {key: value.mT if ".experts." in key else value for key, value in weights.load(folder).items()}


@pytest.mark.parametrize("version", ["4.57.0", "5.2.0"])
@pytest.mark.parametrize("width", [40, 48, 96])
def test_qwen3_vl_experts_lie_as_in_the_release_unless_a_matrix_is_square(tmp_path, width, version):
    """The model is 96 wide, so gate_up is square at 48 and down at 96."""
    sizes = {"text_config": {"moe_intermediate_size": width}}
    new, old = (tiny_vision.save(tmp_path / name, "qwen3_vl_moe", **sizes) for name in ("new", "old"))
    weights.save(old, transposed(new))
    assert reshard.verify(new, old).ok
    reshard.convert(weights.edit_config(old, transformers_version=version), tmp_path / "out", "megatron", ep=2)
    result = reshard.convert(tmp_path / "out", tmp_path / "back", "hf")
    weights.assert_same(tmp_path / "back", old if width == 40 else new)
    assert any("matrix is square" in warning for warning in result.warnings) == (width != 40)
    load = transformers.AutoModelForImageTextToText.from_pretrained
    weights.assert_same(load(tmp_path / "back").state_dict(), load(new).state_dict())


def test_a_flat_qwen2_5_vl_config(tmp_path):
    source = tiny_vision.save(tmp_path / "hf", "qwen2_5_vl")
    text = weights.config(source)["text_config"] | {"model_type": "qwen2_5_vl", "rope_parameters": ...}
    rope = {"rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 2]}, "rope_theta": 12345.0}
    flags = reshard.args(weights.edit_config(source, text_config=..., **text, **rope)).flags
    assert flags[flags.index("--rotary-base") + 1] == "12345"
