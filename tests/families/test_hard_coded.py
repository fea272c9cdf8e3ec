"""A setting that a loader does not take from the config is a difference, for that loader alone."""

import pytest
import transformers

import reshard
from tests.support import peers, tiny, weights

GLM, LING, GEMMA, QWEN = "bridge_glm4v_moe", "bridge_bailing_moe_v2", "bridge_gemma4_31b", "bridge_qwen4_exp"
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 128}
LINEAR = {"rope_type": "linear", "factor": 2.0}
PLAIN = {"rope_type": "default", "rope_theta": 1e4}
WHOLE_HEAD = {"partial_rotary_factor": 1.0}


def twin_with(name, folder, changes):
    """A twin with other values in its language model's config. Those of rope_parameters join the twin's."""
    twin = peers.unpack(name, folder) / "hf"
    config = weights.config(twin)
    text = config.get("text_config", config)
    if "rope_parameters" in changes:
        changes = changes | {"rope_parameters": text["rope_parameters"] | changes["rope_parameters"]}
    if text is config:
        return weights.edit_config(twin, **changes)
    tying = {key: value for key, value in changes.items() if key == "tie_word_embeddings"}
    return weights.edit_config(twin, text_config=text | changes, **tying)


def differences(source, loader):
    return {row["name"] for row in reshard.plan(source, to="megatron", loader=loader).differences}


@pytest.mark.parametrize(
    ("name", "changes", "difference", "able_loader"),
    [
        (GLM, {"n_group": 2}, "n_group", "swift"),
        (GLM, {"rope_parameters": LINEAR}, "rope_scaling", "swift"),
        (LING, {"rope_scaling": LINEAR}, "rope_scaling", "megatron"),
        (QWEN, {"rope_parameters": YARN}, "rope_scaling", "swift"),
        ("bridge_olmoe", {"rope_parameters": LINEAR}, "rope_scaling", "swift"),
        ("bridge_qwen3_next", {"rope_parameters": LINEAR}, "rope_scaling", "megatron"),
        (QWEN, {"norm_topk_prob": False}, "norm_topk_prob", "swift"),
        (GEMMA, {"rope_parameters": {"full_attention": PLAIN}}, "rope_parameters", None),
        (
            GEMMA,
            {"rope_parameters": {"full_attention": PLAIN | {"rope_type": "proportional"}}},
            "rope_parameters",
            None,
        ),
        (GEMMA, {"rope_parameters": {"full_attention": PLAIN | LINEAR | WHOLE_HEAD}}, "rope_scaling", None),
        # These are of megatron-core's modules, which the loaders' own models use too.
        (GEMMA, {"use_bidirectional_attention": "all"}, "is_causal", None),
        ("bridge_inkling2", {"num_experts_per_tok": 1}, "norm_topk_prob", None),
        ("bridge_exaone_moe", {"norm_topk_prob": False}, "norm_topk_prob", None),
        ("swift_bailing_hybrid", {"num_experts_per_tok": 3}, "topk_group", None),
        ("swift_bailing_hybrid", {"hidden_act": "gelu"}, "hidden_act", None),
    ],
)
def test_another_value_is_a_difference(name, changes, difference, able_loader, tmp_path):
    before = differences(twin_with(name, tmp_path / "before", {}), peers.loader(name))
    changed = twin_with(name, tmp_path / "after", changes)
    assert differences(changed, peers.loader(name)) - before == {difference}
    if able_loader:
        assert difference not in differences(changed, able_loader)


@pytest.mark.parametrize(
    ("name", "key", "able_loader"),
    [
        (GLM, "n_shared_experts", "swift"),
        (LING, "num_shared_experts", "megatron"),
        ("swift_bailing_moe", "num_shared_experts", "megatron"),
    ],
)
def test_two_shared_experts_are_a_difference(name, key, able_loader, tmp_path):
    def widen(tensors):
        for shared in [key for key in tensors if ".shared_experts." in key]:
            tensors[shared] = tensors[shared].repeat((1, 2) if "down_proj" in shared else (2, 1))

    twin = twin_with(name, tmp_path, {key: 2})
    weights.edit(twin, widen)
    assert "n_shared_experts" in differences(twin, peers.loader(name))
    assert differences(twin, able_loader) == set()


@pytest.mark.parametrize(("name", "tied"), [(GLM, True), (LING, True), (GEMMA, False)])
def test_other_tying_is_a_difference(name, tied, tmp_path):
    def retie(tensors):
        if tied:
            del tensors["lm_head.weight"]
        else:
            tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].flip(0)

    twin = twin_with(name, tmp_path, {"tie_word_embeddings": tied})
    weights.edit(twin, retie)
    assert "tie_word_embeddings" in differences(twin, "bridge")


@pytest.mark.parametrize("loader", ["bridge", "verl"])
@pytest.mark.parametrize(
    ("family", "changes", "difference"),
    [
        ("qwen2", {"rope_parameters": PLAIN | LINEAR}, "rope_scaling"),
        ("qwen3_moe", {"rope_parameters": PLAIN | LINEAR}, "rope_scaling"),
        ("glm4_moe", {"n_shared_experts": 2}, "n_shared_experts"),
        ("deepseek_v3", {"tie_word_embeddings": True}, "tie_word_embeddings"),
        ("gpt_oss", {"rope_parameters": PLAIN | YARN}, "rope_scaling"),
        ("gpt_oss", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
    ],
)
def test_verl_has_the_differences_of_bridge(family, changes, difference, loader, tmp_path):
    source = tiny.save(tmp_path / "hf", family, **changes)
    assert difference in differences(source, loader) - differences(source, "swift")


def test_the_published_gpt_oss_is_as_bridge_builds_it(tmp_path):
    transformers.GptOssConfig(architectures=["GptOssForCausalLM"]).save_pretrained(tmp_path)
    assert differences(tmp_path / "config.json", "bridge") == set()


def test_qwen4_needs_to_say_how_much_of_a_head_turns(tmp_path):
    twin = twin_with(QWEN, tmp_path, {})
    assert "partial_rotary_factor" not in differences(twin, "bridge")
    text = weights.config(twin)["text_config"]
    text.pop("partial_rotary_factor", None)
    del text["rope_parameters"]["partial_rotary_factor"]
    assert "partial_rotary_factor" in differences(weights.edit_config(twin, text_config=text), "bridge")


def test_other_sections_are_refused_for_bridge_until_they_are_accepted(tmp_path):
    twin = twin_with(GLM, tmp_path, {})
    with pytest.raises(reshard.InputError, match=r"Bridge builds every glm4v_moe .*\[8, 12, 12\].*--accept mrope_sec"):
        reshard.convert(twin, tmp_path / "out", "megatron")
    assert not (tmp_path / "out").exists()
    assert reshard.convert(twin, tmp_path / "out", "megatron", accept=["mrope_section"]).accepted == ["mrope_section"]
    assert differences(twin, "swift") == set()


def test_a_run_whose_script_set_the_sections_goes_on_with_that_script(tmp_path):
    folder = peers.unpack(GLM, tmp_path)
    assert not reshard.plan(folder / "torch_dist", to="megatron", like=folder / "hf").differences


def test_a_step_config_as_transformers_spells_it_is_a_difference_for_bridge(tmp_path):
    twin = twin_with("bridge_step3p7", tmp_path, {})
    before = differences(twin, "bridge")
    text = weights.config(twin)["text_config"]
    del text["rope_theta"]
    text["rope_parameters"] = {"full_attention": PLAIN, "sliding_attention": PLAIN}
    assert differences(weights.edit_config(twin, text_config=text), "bridge") - before == {"config_keys"}
