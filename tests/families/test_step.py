"""Step-3.5, which transformers has only inside Step-3.7. The tests of every family take that one."""

import json

import pytest
import torch
import transformers
import yaml

import reshard
from reshard.errors import InputError
from reshard.families.registry import family_of
from tests.support import full_size, golden, peers, weights

HEADS = [f"model.layers.{layer}.transformer.shared_head.output.weight" for layer in (4, 5)]
LIMITS = ["swiglu_limits"]
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 2.0,
    "original_max_position_embeddings": 8,
    "low_freq_factor": 1.0,
    "high_freq_factor": 32.0,
}


@pytest.fixture
def folder(tmp_path):
    return golden.unpack("frontier/remote/bridge_step3p5", tmp_path)


def differences(source, to, **options):
    return sorted({row["name"] for row in reshard.plan(source, to=to, **options).differences})


def logits(model, ids):
    """Those of transformers' Step-3.7 around this language model."""
    tower = {"width": 8, "layers": 1, "heads": 2, "image_size": 8, "patch_size": 2}
    config = transformers.Step3p7Config(text_config=weights.config(model), vision_config=tower)
    kind = transformers.Step3p7ForConditionalGeneration
    loaded, report = kind.from_pretrained(model, config=config, dtype=torch.float32, output_loading_info=True)
    assert [key for key in report["missing_keys"] if "language_model" in key or "lm_head" in key] == []
    with torch.no_grad():
        return loaded(input_ids=ids).logits


def edit_run(folder, change):
    (path,) = folder.glob("torch_dist/iter_*/run_config.yaml")
    document = yaml.safe_load(path.read_text())
    change(document["model"]["transformer"])
    path.write_text(yaml.safe_dump(document))


@pytest.mark.parametrize("kind", ["torch_dist", "legacy"])
def test_bridges_save_exports_to_its_twin(folder, kind, tmp_path):
    result = reshard.convert(folder / kind, tmp_path / "out", "hf", like=folder / "hf", accept=LIMITS)
    peers.assert_same_values(tmp_path / "out", folder / "hf")
    assert peers.unexpected(result) == []


def test_a_config_made_from_the_run_config_gives_the_recorded_logits(folder, tmp_path):
    reshard.convert(folder / "torch_dist", tmp_path / "out", "hf", accept=LIMITS)
    peers.assert_same_values(tmp_path / "out", folder / "hf")
    expected = weights.load(folder)
    assert (logits(tmp_path / "out", expected["input_ids"]) - expected["logits"]).abs().max() < 1e-4


def test_we_write_what_bridge_wrote(folder, tmp_path):
    options = {"vocab_multiple": 1, "accept": [*LIMITS, "lost_tensors", "mtp_layer"], **peers.layout(folder)}
    reshard.convert(folder / "hf", tmp_path / "dist", "megatron", **options)
    ours, theirs = peers.tensors(tmp_path / "dist"), peers.tensors(folder / "torch_dist")
    peers.assert_same_values({key: ours[key] for key in theirs}, theirs)
    reshard.convert(folder / "hf", tmp_path / "ranks", "megatron-legacy", **options)
    ours, theirs = weights.rank_files(tmp_path / "ranks"), weights.rank_files(folder / "legacy")
    for rank in theirs:
        found, wanted = (weights.load_rank(side[rank])["model"] for side in (ours, theirs))
        assert found.keys() == wanted.keys()
        peers.assert_same_values(*({k: v for k, v in side.items() if "_extra" not in k} for side in (found, wanted)))


def test_the_heads_of_mtp_layers_are_kept_or_named_as_lost(folder, tmp_path):
    """The release trained each apart, and Megatron shares the model's."""
    weights.edit(folder / "hf", lambda tensors: tensors.update({key: tensors[key].flip(0) for key in HEADS}))
    reshard.convert(folder / "hf", tmp_path / "copy", "hf", max_shard_size="20KB")
    weights.assert_same(tmp_path / "copy", folder / "hf")
    assert differences(folder / "hf", "megatron") == ["lost_tensors", "mtp_layer", *LIMITS]
    assert differences(folder / "hf", "megatron", mtp="drop") == LIMITS
    assert "lost_tensors" not in differences(folder / "torch_dist", "megatron")


def test_a_new_vocabulary_reaches_those_heads(folder, tmp_path):
    reshard.convert(folder / "hf", tmp_path / "out", "hf", vocab_size=300)
    grown = weights.load(tmp_path / "out")
    assert all(torch.equal(grown[key], grown["lm_head.weight"]) and len(grown[key]) == 300 for key in HEADS)


@pytest.mark.parametrize("kept", [[0], [1, 2], [0, 2, 3, 4]])
def test_a_cut_keeps_each_layers_settings(folder, kept, tmp_path):
    weights.edit_config(folder / "hf", rope_scaling=LLAMA3)
    reshard.convert(folder / "hf", tmp_path / "out", "hf", layers=kept)
    whole, cut = (transformers.AutoConfig.from_pretrained(side) for side in (folder / "hf", tmp_path / "out"))
    for name in ("layer_types", "mlp_layer_types", "swiglu_limits", "swiglu_limits_shared"):
        assert getattr(cut, name) == [getattr(whole, name)[layer] for layer in kept if layer < 4]
    assert cut.rope_parameters == {kind: whole.rope_parameters[kind] for kind in cut.layer_types}


def test_transformers_own_spelling_is_the_same_model(folder):
    weights.edit_config(folder / "hf", rope_scaling=LLAMA3)
    release = weights.config(folder / "hf")
    saved = json.loads(transformers.AutoConfig.from_pretrained(folder / "hf").to_json_string())
    assert family_of(saved).read(saved) == family_of(release).read(release)
    assert family_of(saved).read(saved).unmapped == family_of(release).read(release).unmapped == {}


def test_bridge_leaves_out_the_scaling_of_rope(folder):
    weights.edit_config(folder / "hf", rope_scaling=LLAMA3)
    assert "rope_scaling" in differences(folder / "hf", "megatron")
    assert "rope_scaling" in differences(folder / "torch_dist", "hf", like=folder / "hf")


def test_an_older_bridges_wider_window_is_named(folder):
    edit_run(folder, lambda model: model["sliding_attention_setting"].update(window_size=[5, 0]))
    assert differences(folder / "torch_dist", "hf", like=folder / "hf") == [*LIMITS, "window"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"attention_output_gate": True}, "a gate for each channel"),
        ({"rotary_percents": [0.5, 1.0, 0.5, 0.5]}, "layers of one kind with different RoPE"),
        ({"rotary_base_per_layer": [5e4, 7.0, 7.0, 5e4]}, "sliding_rotary_base"),
        ({"swiglu_limits": [0, 0, 3, 7]}, "swiglu_limits"),
    ],
)
def test_a_run_with_other_settings_is_refused(folder, change, words):
    edit_run(folder, lambda model: model.update(change))
    with pytest.raises(InputError, match=words):
        reshard.plan(folder / "torch_dist", to="hf", like=folder / "hf")


@pytest.mark.parametrize(
    "change",
    [
        {"rope_theta": [5e4, 300.0, 400.0, 5e4, 300.0, 300.0]},
        {"rope_scaling": LLAMA3, "yarn_only_types": ["sliding_attention"]},
        {"use_rope_layers": [True, False, True, True]},
        {"swiglu_limits": [0, 0, 7, 7, 7, 0]},
        {"layer_types": ["full_attention", "sliding_attention", "sliding_attention", *["full_attention"] * 3]},
        {"norm_expert_weight": False},
    ],
)
def test_a_config_that_no_block_computes_is_refused(folder, change):
    weights.edit_config(folder / "hf", **change)
    with pytest.raises(InputError, match=r"config\.json"):
        reshard.plan(folder / "hf", to="megatron")


def test_layouts_that_bridge_cannot_build_are_refused(folder, tmp_path):
    with pytest.raises(InputError, match="Use --pp 1, or --mtp drop"):
        reshard.plan(folder / "hf", to="megatron", pp=2)
    whole = peers.unpack("bridge_step3p7", tmp_path) / "hf"
    mtp = {key: value for key, value in weights.load(folder / "hf").items() if ".4." in key or ".5." in key}
    weights.edit(whole, lambda tensors: tensors.update(mtp))
    weights.edit_config(whole, text_config=weights.config(folder / "hf"))
    with pytest.raises(InputError, match="without its MTP layers"):
        reshard.plan(whole, to="megatron")
    reshard.convert(whole, tmp_path / "mcore", "megatron", mtp="drop", accept=LIMITS)
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf", fill_from=whole)
    weights.assert_same(tmp_path / "out", whole)


def test_the_forward_check_says_that_it_cannot_run(folder, tmp_path):
    with pytest.raises(InputError, match="transformers has no Step3p5ForCausalLM"):
        reshard.convert(folder / "hf", tmp_path / "out", "hf", verify="forward", executor="local")


def test_experts_that_are_stacked_in_fp8(folder, tmp_path):
    """As the FP8 release has them: one array of codes for all of a layer's experts, and one of scales."""
    wanted = {}

    def quantise(tensors):
        for key in [key for key in tensors if ".moe." in key and key.endswith("_proj.weight")]:
            scales = torch.rand(4, 1, 1) + 0.5
            tensors |= {key: tensors[key].to(torch.float8_e4m3fn), f"{key}_scale_inv": scales}
            wanted[key] = (tensors[key].float() * scales).bfloat16()

    weights.edit(folder / "hf", quantise)
    weights.edit_config(folder / "hf", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    reshard.convert(folder / "hf", tmp_path / "plain", "hf", dtype="bf16")
    weights.assert_same({key: weights.load(tmp_path / "plain")[key] for key in wanted}, wanted)
    reshard.convert(tmp_path / "plain", tmp_path / "again", "hf", dtype="like", like=folder / "hf")
    assert weights.load(tmp_path / "again").keys() == weights.load(folder / "hf").keys()


def full_size_text(mtp_layers):
    """The release's sizes, where they are not the defaults of transformers' class."""
    kinds = ["sliding_attention" if layer % 4 else "full_attention" for layer in range(45 + mtp_layers)]
    sizes = {"num_hidden_layers": 45, "hidden_size": 4096, "intermediate_size": 11264, "num_attention_heads": 64}
    sliding = {"layer_types": kinds, "sliding_window": 512, "attention_other_setting": {"num_attention_heads": 96}}
    return sizes | sliding | {"vocab_size": 128896, "num_nextn_predict_layers": mtp_layers, "model_type": "step3p5"}


def test_step3p5_has_the_bytes_of_its_release(tmp_path):
    """Megatron Bridge's verification gives the release's bytes. All are in bf16 but the routers' biases."""
    (tmp_path / "config.json").write_text(json.dumps(full_size_text(3)))
    assert reshard.plan(tmp_path / "config.json", to="hf").read_bytes == 398_768_626_944
    assert reshard.plan(tmp_path / "config.json", to="megatron", tp=8, ep=8).parameters == 196_956_118_272


def test_step3p7_plans_at_full_size(tmp_path):
    config = {"model_type": "step3p7", "text_config": full_size_text(0), "vision_config": {"width": 1536}}
    full_size.assert_plans(config, tmp_path, tp=8, pp=3, ep=8)


def test_a_scaling_that_transformers_would_ignore_is_refused(tmp_path):
    twin = peers.unpack("bridge_step3p7", tmp_path) / "hf"
    with pytest.raises(reshard.InputError, match="must name its kind as rope_type"):
        reshard.plan(twin, "hf", set={"rope_scaling": {"type": "linear", "factor": 2}})
