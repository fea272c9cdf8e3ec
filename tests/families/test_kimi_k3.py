"""Kimi K3. transformers lacks it, so NeMo Automodel made the twin, and Megatron Bridge's save of that is the judge."""

import json
import re
import shutil

import peft
import pytest
import torch
import transformers

import reshard
from reshard import InputError
from reshard.families.registry import family_of
from tests.edits import helpers
from tests.engines import kimi_k3_twin
from tests.support import peers, weights
from tests.support.trainers import save_verl

A_LOG = "language_model.model.layers.1.self_attn.A_log"
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
HEADS = 6  # of the twin's delta attention


@pytest.fixture
def folder(tmp_path):
    return peers.unpack("remote/bridge_kimi_k3", tmp_path)


@pytest.fixture
def twin(folder):
    return folder / "hf"


def language(tensors):
    """Without the tower, which we keep and Megatron Bridge passes over."""
    return {key: value for key, value in tensors.items() if not key.startswith("visual.")}


def changed(twin, **changes):
    """The twin's config with these keys of its language model, or of its delta attention. None removes one."""
    config = weights.config(twin)
    text = config["text_config"]
    for key, value in changes.items():
        part = text["linear_attn_config"] if key in text["linear_attn_config"] else text
        part[key] = value
        if value is None:
            del part[key]
    return config


def with_keys(twin, **changes):
    return weights.edit_config(twin, **changed(twin, **changes))


@pytest.mark.parametrize("kind", ["torch_dist", "legacy"])
def test_bridges_save_exports_to_its_twin(folder, twin, tmp_path, kind):
    result = reshard.convert(folder / kind, tmp_path / "out", "hf", like=twin, fill_from=twin)
    peers.assert_same_values(tmp_path / "out", twin)
    assert result.warnings == []
    assert weights.config(tmp_path / "out") == weights.config(twin)


def test_bridges_save_says_what_it_lacks(folder, twin, tmp_path):
    with pytest.raises(InputError, match="--like HF_DIR"):
        reshard.convert(folder / "torch_dist", tmp_path / "out", "megatron")
    with pytest.raises(InputError, match="vision tower out, give --fill-from"):
        reshard.convert(folder / "torch_dist", tmp_path / "out", "hf", like=twin)


def test_torch_dist_has_what_bridge_wrote(folder, twin, tmp_path):
    reshard.convert(twin, tmp_path / "out", "megatron", vocab_multiple=1, **peers.layout(folder))
    peers.assert_same_values(language(peers.tensors(tmp_path / "out")), peers.tensors(folder / "torch_dist"))
    states = {key for key in peers.index(folder / "torch_dist") if "._extra_state" in key}
    assert states - peers.index(tmp_path / "out").keys() == set()


def test_rank_files_equal_bridges(folder, twin, tmp_path):
    reshard.convert(twin, tmp_path / "out", "megatron-legacy", vocab_multiple=1, **peers.layout(folder))
    ours = weights.rank_files(tmp_path / "out")
    theirs = weights.rank_files(folder / "legacy")
    assert ours.keys() == theirs.keys()
    for rank in ours:
        found, wanted = (language(weights.load_rank(side[rank])["model"]) for side in (ours, theirs))
        assert found.keys() == wanted.keys()
        peers.assert_same_values(*({k: v for k, v in side.items() if "_extra" not in k} for side in (found, wanted)))


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_our_own_save_keeps_the_tower_and_every_type(twin, tmp_path, to):
    reshard.convert(twin, tmp_path / "saved", to, tp=2, pp=4, ep=2, etp=2)
    reshard.convert(tmp_path / "saved", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", twin)


@pytest.mark.parametrize(
    "change",
    [{"attn_res_block_size": 2}, {"gate_lower_bound": -5.0}, {"kda_layers": [1, 2, 3], "full_attn_layers": [4]}],
)
def test_a_config_of_another_model_is_refused(folder, twin, change):
    with pytest.raises(InputError, match="disagrees with the settings"):
        reshard.inspect(folder / "torch_dist", like=with_keys(twin, **change))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("hidden_act", "silu"),
        ("activation_situ_beta", 2.0),
        ("activation_situ_linear_beta", None),
        ("mla_use_nope", False),
        ("mla_use_output_gate", None),
        ("latent_moe_use_norm", False),
        ("moe_renormalize", False),
        ("moe_router_activation_func", "softmax"),
        ("num_expert_group", 2),
        ("moe_layer_freq", 2),
        ("first_k_dense_replace", None),
        ("rms_norm_eps", None),
        ("attn_res_block_size", 0),
        ("dsa_config", {"dsa_layers": [3]}),
        ("use_full_rank_gate", None),
        ("gate_lower_bound", None),
        ("kda_layers", [0, 1, 3]),
    ],
)
def test_a_setting_that_bridge_would_not_compute_is_refused(twin, key, value):
    config = changed(twin, **{key: value})
    with pytest.raises(InputError, match=key):
        family_of(config).read(config)


def test_an_epsilon_that_would_reach_the_latent_norms_is_a_difference(twin):
    plan = reshard.plan(with_keys(twin, rms_norm_eps=1e-3), to="megatron")
    assert [row["name"] for row in plan.differences] == ["rms_norm_eps"]


def test_a_stage_holds_whole_layers(twin, tmp_path):
    with pytest.raises(InputError, match="whole layers in each stage") as refusal:
        reshard.plan(twin, to="megatron", pp=3, first_stage_layers=3, last_stage_layers=3)
    (advised,) = re.findall(r"--pipeline-layout '(.*?)'", str(refusal.value))
    assert len(reshard.plan(twin, to="megatron", pp=3, pipeline_layout=advised).ranks) == 3
    with pytest.raises(InputError, match="Leave out --vpp"):
        reshard.plan(twin, to="megatron", pp=2, vpp=2)
    with pytest.raises(InputError, match="whole layers in each stage"):
        reshard.plan(twin, to="megatron", pp=2, pipeline_layout="Et*8|L")


def test_padding_that_is_not_zero_is_refused(twin, tmp_path):
    whole = weights.load(twin)
    weights.edit(twin, lambda tensors: tensors[A_LOG][-1:].fill_(0.5))
    with pytest.raises(InputError, match=rf"{A_LOG}.* not zero"):
        reshard.convert(twin, tmp_path / "out", "megatron")
    reshard.convert(twin, tmp_path / "out", "hf", drop_dummy_heads=True)
    weights.assert_same(tmp_path / "out", whole)


def test_a_log_is_read_without_its_padding_and_at_no_other_length(twin, tmp_path):
    whole = weights.load(twin)
    weights.save(twin, whole | {A_LOG: whole[A_LOG][:HEADS]})
    reshard.convert(twin, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", whole)
    weights.save(twin, whole | {A_LOG: whole[A_LOG][: HEADS + 1]})
    with pytest.raises(InputError, match=r"has the shape \[7\]"):
        reshard.inspect(twin)


def test_padding_that_a_trainers_ranks_share_is_checked_too(twin, tmp_path):
    config = transformers.PreTrainedConfig()
    tensors = weights.load(twin)
    sound = save_verl(tmp_path / "sound", tensors, config, (2,))
    tensors[A_LOG][-1] = 0.5
    damaged = save_verl(tmp_path / "damaged", tensors, config, (2,))
    for save in (sound, damaged):
        shutil.copy(twin / "config.json", save / "huggingface")
    reshard.convert(sound, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", twin)
    with pytest.raises(InputError, match=rf"{A_LOG}.*rank_1.* not zero"):
        reshard.convert(damaged, tmp_path / "other", "hf")


def test_it_is_opened_with_its_padding(folder, twin):
    with reshard.open(folder / "torch_dist", like=twin, fill_from=twin) as model:
        peers.assert_same_values(dict(model.items()), twin)
        for part in (slice(4, 9), slice(HEADS, None)):
            assert torch.equal(model.get_slice(A_LOG)[part], weights.load(twin)[A_LOG][part])


def test_a_cast_leaves_what_the_release_has_in_fp32(twin, tmp_path):
    reshard.convert(twin, tmp_path / "out", "hf", dtype="fp16")
    wanted = {key: value if value.dtype == torch.float32 else value.half() for key, value in weights.load(twin).items()}
    weights.assert_same(tmp_path / "out", wanted)


@pytest.fixture
def packed(tmp_path):
    """A wide twin in the release's form, and the values of its experts."""
    model = kimi_k3_twin.save(tmp_path / "packed")
    tensors = weights.load(model)
    values = {}
    for key in [key for key in tensors if ".experts." in key]:
        rows, columns = tensors.pop(key).shape
        codes = torch.randint(1, 8, (rows, columns), dtype=torch.uint8)
        codes[:, ::32] = 7  # each group's largest value then gives its scale again
        exponents = torch.randint(120, 125, (rows, columns // 32), dtype=torch.uint8)
        tensors[f"{key}_packed"] = codes[:, ::2] | codes[:, 1::2] << 4
        tensors[f"{key}_scale"] = exponents
        values[key] = E2M1[codes.long()] * 2.0 ** (exponents.repeat_interleave(32, 1) - 127.0)
    weights.save(model, tensors)
    scheme = {"num_bits": 4, "type": "float", "symmetric": True, "strategy": "group", "group_size": 32}
    declared = {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": scheme}},
        "ignore": ["re:.*(self_attn|shared_experts|layers.0.mlp|lm_head|vision_tower|mm_projector).*"],
    }
    return with_keys(model, quantization_config=declared), values


def test_the_releases_mxfp4_is_decoded_and_written_again(packed, tmp_path):
    release, values = packed
    reshard.convert(release, tmp_path / "saved", "megatron", ep=2)
    stacked = peers.tensors(tmp_path / "saved")["decoder.layers.3.mlp.experts.experts.linear_fc2.weight"]
    assert torch.equal(stacked[2].float(), values["language_model.model.layers.1.block_sparse_moe.experts.2.w2.weight"])
    reshard.convert(tmp_path / "saved", tmp_path / "like", "hf", like=release, dtype="like")
    weights.assert_same(tmp_path / "like", release)
    reshard.convert(tmp_path / "saved", tmp_path / "mxfp4", "hf", dtype="mxfp4")
    weights.assert_same(tmp_path / "mxfp4", release)


def test_only_the_first_layers_can_be_kept(twin, tmp_path):
    reshard.convert(twin, tmp_path / "out", "hf", layers=[0, 1, 2])
    weights.assert_same(tmp_path / "out", helpers.cut(weights.load(twin), [0, 1, 2]))
    assert weights.config(tmp_path / "out") == changed(twin, num_hidden_layers=3, kda_layers=[1, 2])
    with pytest.raises(InputError, match="which earlier sums"):
        reshard.convert(twin, tmp_path / "other", "hf", layers=[0, 2])


def as_modules(tensors):
    """A linear layer for each of the language model's projections, under its key."""
    model = torch.nn.Module()
    for key, value in tensors.items():
        if not re.search(r"layers.*(_proj\w*|\.w\d)\.weight", key):
            continue
        *parents, last = key.split(".")[:-1]
        owner = model
        for name in parents:
            owner = owner._modules.setdefault(name, torch.nn.Module())
        owner.add_module(last, torch.nn.Linear(*reversed(value.shape), bias=False))
        owner.get_submodule(last).weight.data = value.float()
    return model


def test_an_adapter_is_merged_as_peft_merges_it(twin, tmp_path):
    base = weights.load(twin)
    model = as_modules(base)
    targets = [key.removesuffix(".weight") for key in model.state_dict()]
    settings = peft.LoraConfig(r=2, lora_alpha=3, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(model, settings)
    model.save_pretrained(tmp_path / "lora")
    reshard.convert(twin, tmp_path / "saved", "megatron", adapter=tmp_path / "lora", dtype="fp32", tp=2)
    reshard.convert(tmp_path / "saved", tmp_path / "out", "hf")
    wanted = {key: value.float() for key, value in base.items()} | model.merge_and_unload().state_dict()
    torch.testing.assert_close(weights.load(tmp_path / "out"), wanted)
    with pytest.raises(InputError, match="Merge the adapter"):
        reshard.convert(twin, tmp_path / "alone", "peft", adapter=tmp_path / "lora")


def test_the_forward_check_is_refused(twin, tmp_path):
    with pytest.raises(InputError, match="modules that only Megatron Bridge has"):
        reshard.convert(twin, tmp_path / "out", "megatron", verify="forward")


@pytest.mark.slow
def test_it_plans_at_full_size(twin, tmp_path):
    """The count is that of NeMo Automodel's model of the released config, on the meta device."""
    full = [*range(4, 93, 4), 93]
    sizes = {"num_hidden_layers": 93, "hidden_size": 7168, "intermediate_size": 33792, "vocab_size": 163840}
    sizes |= {"num_attention_heads": 96, "num_key_value_heads": 96, "q_lora_rank": 1536, "kv_lora_rank": 512}
    sizes |= {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "num_heads": 96, "head_dim": 128}
    sizes |= {"num_experts": 896, "moe_intermediate_size": 3072, "routed_expert_hidden_size": 3584}
    config = changed(twin, **sizes, full_attn_layers=full, kda_layers=[n for n in range(1, 94) if n not in full])
    path = tmp_path / "config.json"
    path.write_text(json.dumps(config | {"vision_config": {}}))
    plan = reshard.plan(path, to="megatron", tp=8, pp=3, ep=32, etp=1)
    assert plan.parameters == 2_779_931_752_544
    assert plan.write_bytes >= 2 * plan.parameters
