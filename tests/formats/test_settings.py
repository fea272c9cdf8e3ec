"""A setting that the target cannot hold is refused by its name, in both directions."""

import shutil

import pytest
import torch
import transformers
import yaml

import reshard
from tests.support import golden, runs, tiny, tiny_vision, weights

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
ORIGINAL = "original_max_position_embeddings"


@pytest.fixture
def llama(tmp_path):
    return tiny.save(tmp_path / "hf", "llama", head_dim=2)


@pytest.fixture
def convert(tmp_path):
    def run(source, to, **options):
        """Gives the target's folder, and the warnings as one text."""
        target = tmp_path / f"out{len(list(tmp_path.glob('out*')))}"
        return target, "\n".join(reshard.convert(source, target, to, executor="local", **options).warnings)

    return run


def differences(source, to, **options):
    """What a conversion would be refused for: each name, and its messages."""
    found = {}
    for row in reshard.plan(source, to, **options).differences:
        found[row["name"]] = found.get(row["name"], "") + row["message"]
    return found


def case(name, tmp_path):
    return golden.unpack(f"settings/{name}", tmp_path)


def error(export, folder):
    """Of transformers' logits for the export, against those that Megatron recorded."""
    expected = weights.load(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    logits = model(expected["input_ids"]).logits
    return (logits - expected["logits"][..., : logits.shape[-1]]).abs().max()


def test_unknown_keys_are_named_together_wherever_they_are_left_out(llama, convert):
    unknown = {f"novel_{number}": number for number in range(6)}
    weights.edit_config(llama, **unknown, rope_parameters={"rope_theta": 500.0, "twist": 1})
    for to in ("megatron", "megatron-legacy", "nanotron"):
        out, warning = convert(llama, to)
        assert "\n" not in warning and all(f"'{name}'" in warning for name in [*unknown, "rope_parameters.twist"])
        back, warning = convert(out, "hf")
        assert (weights.config(back), warning) == (weights.config(llama), "")
    assert convert(llama, "hf")[1] == ""
    assert "novel_5" in reshard.plan(llama / "config.json", "megatron").warnings[0]
    assert "novel_5" in reshard.args(llama).warnings[0]


def test_a_model_whose_own_code_is_another_class_is_named(llama):
    for name, custom in (("LlamaForCausalLM", False), ("LlamaBidirectionalForCausalLM", True)):
        weights.edit_config(llama, architectures=[name], auto_map={"AutoModelForCausalLM": f"modeling.{name}"})
        assert ("auto_map" in differences(llama, "megatron")) == custom


def test_proportional_rope_heeds_the_partial_factor_in_any_family(convert, tmp_path):
    source = tiny.save(tmp_path / "wide", "llama", head_dim=8)
    like, logits = shutil.copytree(source, tmp_path / "like"), []
    for folder, part in ((source, 0.5), (like, 1.0)):
        rope = {"rope_type": "proportional", "rope_theta": 500.0, "partial_rotary_factor": part}
        out, _ = convert(weights.edit_config(folder, rope_parameters=rope), "hf")
        logits.append(transformers.AutoModelForCausalLM.from_pretrained(out)(torch.arange(40)[None]).logits)
    assert not torch.equal(*logits)
    assert "unscaled positions" in differences(source, "megatron")["rope_scaling"]
    with pytest.raises(reshard.InputError, match="partial_rotary_factor"):
        convert(source, "hf", like=like)


def test_like_does_not_silently_replace_an_unknown_key(llama, convert, tmp_path):
    like = shutil.copytree(llama, tmp_path / "like")
    assert "'softcap'" in convert(weights.edit_config(llama, softcap=30.0), "hf", like=like)[1]


def test_a_longer_like_is_told_of_where_the_scaling_follows_the_length(llama, convert, tmp_path):
    like = weights.edit_config(shutil.copytree(llama, tmp_path / "like"), max_position_embeddings=4096)
    assert convert(llama, "hf", like=like)[1] == ""
    for folder in (llama, like):
        weights.edit_config(folder, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0})
    assert "dynamic RoPE scaling is computed from it" in differences(llama, "hf", like=like)["max_position_embeddings"]


def test_like_is_held_to_the_towers_settings(convert, tmp_path):
    source = tiny_vision.save(tmp_path / "hf", "qwen2_5_vl")
    like = shutil.copytree(source, tmp_path / "like")
    weights.edit_config(like, vision_config=weights.config(like)["vision_config"] | {"num_heads": 2})
    with pytest.raises(reshard.InputError, match=r"vision_config\.num_heads is 2, not 4"):
        convert(source, "hf", like=like)


def test_unknown_saved_arguments_are_named_unless_they_are_carried(llama, convert):
    saved = {"novel_gate": False, "novel_key": "secret", "moe_expert_capacity_factor": 1.0, "spec": ["my.spec", "f"]}
    run = runs.edit_args(convert(llama, "megatron")[0], **saved, unset=None, wandb_project="p", novel_table={"a": 1})
    for to in ("hf", "nanotron"):
        found = differences(run, to, like=llama)
        assert found.keys() == {*saved, "novel_table"} and "secret" not in str(found)
    with pytest.raises(reshard.InputError, match="novel_gate --accept novel_key --accept novel_table --accept spec"):
        reshard.args(run, like=llama)
    assert [*differences(run, "megatron", like=llama)] == ["novel_table"]
    again, _ = convert(run, "megatron", like=llama, accept="novel_table")
    assert "novel_gate" in differences(again, "hf")


def edit_run_config(run, change):
    path = runs.iteration(run) / "run_config.yaml"
    document = yaml.safe_load(path.read_text())
    change(document["model"])
    path.write_text(yaml.safe_dump(document))


def test_an_unknown_field_of_bridges_is_named(convert, tmp_path):
    folder = golden.unpack("peer_bridge_qwen3_moe", tmp_path)
    edit_run_config(folder / "torch_dist", lambda model: model.update(final_logit_warmth=30.0))
    for to in ("hf", "megatron"):
        assert [*differences(folder / "torch_dist", to, like=folder / "hf")] == ["final_logit_warmth"]


@pytest.mark.parametrize(("module", "names"), [("megatron.core.ssm.Mixer", []), ("mine.Mixer", ["hybrid_stack_spec"])])
def test_a_spec_that_is_saved_whole_passes_if_every_module_is_megatrons(module, names, tmp_path):
    run = case("export_lacks_eos", tmp_path) / "ckpt"
    spec = {"_target_": "megatron.core.transformer.spec_utils.ModuleSpec", "layers": [{"module": {"_target_": module}}]}
    edit_run_config(run, lambda model: model.update(hybrid_stack_spec=spec))
    assert [*differences(run, "hf")] == names


def test_what_a_script_set_in_code_is_found_in_the_run_config(convert, tmp_path):
    run = case("export_lacks_eos", tmp_path) / "ckpt"
    edit_run_config(run, lambda model: model["transformer"].update(softmax_scale=0.01, novel=1))
    found = differences(run, "hf")
    assert "softmax_scale" in found["run_config"] and "novel" in found


@pytest.mark.parametrize("name", [name for name in golden.NAMES if name.startswith(("v021", "peer"))])
def test_real_runs_get_no_false_warning(name, tmp_path):
    folder = golden.unpack(name, tmp_path)
    for to in ("hf", "megatron"):
        result = reshard.plan(folder / "torch_dist", to, like=folder / "hf", optimizer="drop")
        assert result.warnings == result.differences == []


@pytest.mark.parametrize(
    ("family", "changes", "name"),
    [
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_parameters": LLAMA3}, "rope_scaling"),
        ("deepseek_v3", {"norm_topk_prob": None}, "norm_topk_prob"),
    ],
)
def test_what_megatron_computes_differently_is_refused_both_ways(family, changes, name, convert, tmp_path):
    source = weights.edit_config(tiny.save(tmp_path / "hf", family), **changes)
    assert [*differences(source, "megatron")] == [name]
    trained = runs.edit_args(convert(source, "megatron", accept=name)[0], carried=True, seq_length=16)
    assert [*differences(trained, "hf")] == [name]


def test_a_granite_that_was_trained_without_its_multipliers_reshards_as_it_is_and_does_not_export(convert, tmp_path):
    source = tiny.save(tmp_path / "hf", "granitemoe")
    run = runs.edit_args(convert(source, "megatron")[0], use_mup=False, norm_epsilon=1e-6, seq_length=16)
    weights.edit_rank(runs.iteration(run) / "common.pt", lambda state: vars(state["args"]).pop("softmax_scale"))
    again, _ = convert(run, "megatron", like=source, tp=2)
    assert "--use-mup" not in reshard.args(again).flags and "--norm-epsilon 1e-06" in reshard.args(again).command
    for one in (run, again):
        names = ["embedding_multiplier", "residual_multiplier", "logits_scaling", "attention_multiplier"]
        assert [*differences(one, "hf", like=source)] == names


def test_a_granite_run_that_was_resharded_with_no_config_exports_like_the_original(convert, tmp_path):
    source = tiny.save(tmp_path / "hf", "granitemoe")
    run = runs.edit_args(convert(source, "megatron")[0], seq_length=16)
    out, _ = convert(convert(run, "megatron", tp=2)[0], "hf", like=source)
    assert weights.config(out) == weights.config(source)
    weights.assert_same(out, source)


def test_a_loader_that_builds_from_the_config_would_leave_a_runs_factors_out(llama, convert):
    run = runs.edit_args(convert(llama, "megatron")[0], carried=True, use_mup=True, seq_length=16)
    assert [*differences(run, "megatron", loader="swift")] == ["use_mup"]
    assert differences(run, "megatron", loader="slime") == differences(run, "megatron", tp=2) == {}


def test_a_scale_that_a_script_set_is_in_the_flags_of_a_model_with_no_family(convert, tmp_path):
    run = runs.edit_args(convert(tiny.save(tmp_path / "hf", "qwen3"), "megatron")[0], softmax_scale=0.25)
    assert reshard.inspect(run).family is None
    assert "--mup-attn-scale-power 1.0 --mup-base-head-dim 4.0" in reshard.args(run).command  # 2 / 8


def test_weights_stay_untrained_however_often_they_are_resharded(llama, convert):
    weights.edit_config(llama, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0})
    twice, _ = convert(convert(llama, "megatron", loader="swift")[0], "megatron", loader="swift", tp=2)
    (twice / "reshard.json").unlink()
    assert [*differences(twice, "megatron", loader="megatron")] == ["rope_scaling"]
    assert differences(twice, "hf") == {}


def test_a_reshard_does_not_hide_that_a_run_with_no_args_trained_otherwise(convert, tmp_path):
    source = tiny.save(tmp_path / "hf", "deepseek_v3", num_experts_per_tok=6)
    run = runs.edit_args(convert(source, "megatron", accept="topk_group")[0])
    weights.edit_rank(runs.iteration(run) / "common.pt", lambda state: vars(state["args"]).clear())
    assert [*differences(convert(run, "megatron", like=source, tp=2)[0], "hf")] == ["topk_group"]


@pytest.mark.parametrize(
    ("twin", "name"), [("deepseek_v4", "attention_latent_norm_epsilon"), ("glm_moe_dsa", "dsa_indexer_k_norm_epsilon")]
)
def test_an_inner_norms_epsilon_is_kept_for_megatron_and_refused_for_an_export(twin, name, convert, tmp_path):
    source = golden.unpack(f"frontier/bridge_{twin}", tmp_path) / "hf"
    run = runs.edit_args(convert(source, "megatron")[0], carried=True, seq_length=16, **{name: 0.1})
    assert [*differences(run, "hf")] == [name]
    assert f"--{name.replace('_', '-')} 0.1" in reshard.args(run).command


def test_a_mup_factor_that_no_weight_can_hold_is_refused(convert, tmp_path):
    source = golden.unpack("frontier/bridge_qwen3_next", tmp_path) / "hf"
    run = runs.edit_args(convert(source, "megatron", loader="megatron")[0], carried=True, use_mup=True)
    assert "multiply the queries by" in differences(run, "hf")["use_mup"]
    assert differences(run, "megatron", loader="megatron") == {}


def test_a_value_head_needs_a_loader_that_builds_one(convert, tmp_path):
    folder = golden.unpack("field/critic_value_head", tmp_path)
    critic, _ = convert(folder / "ckpt", "hf", like=folder / "like")
    assert [*differences(critic, "megatron")] == ["num_labels"]
    assert differences(critic, "megatron", loader="slime") == {}
    assert differences(folder / "ckpt", "megatron", like=folder / "like", tp=2) == {}
    assert [*differences(folder / "ckpt", "megatron", like=folder / "like", loader="megatron")] == ["num_labels"]


def test_nanotron_refuses_a_model_that_is_not_causal(llama, convert):
    with pytest.raises(reshard.InputError, match="is_causal"):
        convert(weights.edit_config(llama, is_causal=False), "nanotron")


def test_mistrals_layer_types_reach_megatron_and_come_back(convert, tmp_path):
    source = tiny.save(tmp_path / "hf", "mistral")
    out, warnings = convert(
        weights.edit_config(source, layer_types=["full_attention", "sliding_attention"]), "megatron"
    )
    assert warnings == "" and "--window-attn-skip-freq '[0]*1+[1]*1'" in reshard.args(out).command
    back, ids = convert(runs.edit_args(out), "hf")[0], torch.arange(16)[None]
    first, second = (transformers.AutoModelForCausalLM.from_pretrained(path)(ids).logits for path in (source, back))
    assert torch.equal(first, second)


def test_a_key_that_transformers_ignores_does_not_change_the_model(llama, convert):
    out, warnings = convert(weights.edit_config(llama, partial_rotary_factor=0.5), "megatron")
    assert warnings == "" and "--rotary-percent" not in reshard.args(out).flags


def test_nor_does_it_excuse_a_mismatch(convert, tmp_path):
    folder = case("partial_rotary_like", tmp_path)
    with pytest.raises(reshard.InputError, match=r"rotary_percent.*--like"):
        convert(folder / "ckpt", "hf")
    with pytest.raises(reshard.InputError, match=r"rotates the whole head.*--to megatron"):
        convert(folder / "ckpt", "hf", like=folder / "like")
    out, warnings = convert(folder / "ckpt", "megatron", like=folder / "like", tp=2)
    assert "rotary_percent" in warnings and "--rotary-percent 0.5" in reshard.args(out).command
    with pytest.raises(reshard.InputError, match="rotates the whole head"):
        convert(out, "hf")


def test_no_config_is_asked_for_that_the_family_cannot_have(llama, convert):
    run = runs.edit_args(convert(llama, "megatron")[0], window_size=(5, 0))
    with pytest.raises(reshard.InputError, match=r"No llama config can change sliding_window.*leave it out"):
        convert(run, "hf", like=llama)
    assert weights.config(convert(run, "hf")[0])["sliding_window"] == 6


@pytest.mark.parametrize("to", ["megatron", "nanotron"])
def test_like_corrects_a_carried_config_as_advised(to, llama, convert):
    out = convert(llama, to)[0]
    weights.edit_config(next(out.rglob("huggingface")), rms_norm_eps=0.1)
    with pytest.raises(reshard.InputError, match="Give --like a config with the checkpoint's values"):
        convert(out, "hf")
    assert weights.config(convert(out, "hf", like=llama)[0]) == weights.config(llama)


@pytest.mark.parametrize("with_like", [False, True])
def test_ms_swift_3s_rope_scaling(with_like, convert, tmp_path):
    folder = case("swift3_rope_scaling", tmp_path)
    out, warnings = convert(folder / "ckpt", "hf", like=folder / "like" if with_like else None)
    assert weights.config(out)["rope_scaling"] == weights.config(folder / "like")["rope_scaling"]
    assert error(out, folder) < 1e-4 and "rope" not in warnings
    assert "--use-rope-scaling" in reshard.args(convert(folder / "ckpt", "megatron")[0]).flags


def test_ms_swift_3_can_scale_as_megatron_cannot(llama, convert):
    scaling = LLAMA3 | {"high_freq_factor": 2.0, ORIGINAL: 16}
    run = runs.edit_args(convert(llama, "megatron")[0], rope_scaling=scaling)
    out, warnings = convert(run, "hf")
    assert weights.config(out)["rope_scaling"] == scaling and "rope" not in warnings
    assert "high_freq_factor" in differences(run, "megatron")["rope_scaling"]
    with pytest.raises(reshard.InputError, match=r"high_freq_factor is 4\.0 in the config but 2\.0"):
        convert(run, "hf", like=weights.edit_config(out, rope_scaling=scaling | {"high_freq_factor": 4.0}))


def test_every_key_of_ms_swift_3s_scaling_is_held_to_like_or_named(llama, convert):
    yarn = {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 16}
    run = runs.edit_args(convert(llama, "megatron")[0], rope_scaling=yarn | {"twist": 1})
    assert [*differences(run, "hf")] == ["rope_scaling.twist"]
    out, _ = convert(run, "hf", accept="rope_scaling.twist")
    with pytest.raises(reshard.InputError, match="beta_fast is 8 in the config but 32"):
        convert(run, "hf", like=weights.edit_config(out, rope_scaling=yarn | {"beta_fast": 8}))


def test_an_export_of_megatrons_group_routing_is_refused(convert, tmp_path):
    folder = case("group_routing_export", tmp_path)
    with pytest.raises(reshard.InputError, match="by its best 2, but Megatron by its best 3"):
        convert(folder / "ckpt", "hf")
    assert error(convert(folder / "ckpt", "hf", accept="topk_group")[0], folder) > 0.1
    assert differences(folder / "ckpt", "megatron", ep=2) == {} and reshard.args(folder / "ckpt").differences == []


def test_mrope_is_read_for_a_model_that_has_it(llama, convert, tmp_path):
    source = tiny_vision.save(tmp_path / "vl", "qwen2_5_vl")
    run = runs.edit_args(convert(source, "megatron")[0], position_embedding_type="mrope", mrope_section=[2, 2, 2])
    weights.assert_same(convert(run, "hf", like=source)[0], source)
    again = convert(run, "megatron", like=source, tp=2)[0]
    assert (
        torch.load(runs.iteration(again) / "common.pt", weights_only=False)["args"].position_embedding_type == "mrope"
    )
    with pytest.raises(reshard.InputError, match=r"mrope_section is \[2, 2, 2\] in the config but \[4, 1, 1\]"):
        convert(runs.edit_args(run, mrope_section=[4, 1, 1]), "hf", like=source)
    with pytest.raises(reshard.InputError, match="mrope"):
        convert(runs.edit_args(convert(llama, "megatron")[0], position_embedding_type="mrope"), "hf", like=llama)


def test_a_tied_config_with_its_own_head_converts_as_advised(llama, convert, tmp_path):
    source = weights.edit_config(shutil.copytree(llama, tmp_path / "tied"), tie_word_embeddings=True)
    with pytest.raises(reshard.InputError, match="a config with tie_word_embeddings false"):
        convert(source, "megatron")
    weights.assert_same(convert(convert(source, "megatron", like=llama)[0], "hf")[0], llama)
    weights.edit(source, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(reshard.InputError, match="tie_word_embeddings is False, not True"):
        convert(source, "megatron", like=llama)


def test_llama_3_2_goes_to_nanotron_as_advised(llama, convert):
    weights.edit_config(llama, rope_parameters=..., rope_theta=5e5, rope_scaling=LLAMA3 | {ORIGINAL: 8192})
    with pytest.raises(reshard.InputError, match="remove the scaling"):
        convert(llama, "nanotron")
    out = convert(weights.edit_config(llama, rope_scaling=...), "nanotron")[0]
    assert weights.config(out, "model_config.json")["rope_theta"] == 5e5


@pytest.mark.parametrize("to", ["hf", "megatron", "nanotron"])
def test_a_longer_context_is_kept(to, llama, convert, tmp_path):
    longer = weights.edit_config(shutil.copytree(llama, tmp_path / "longer"), max_position_embeddings=256)
    run = convert(longer, to)[0]
    for carried in run.rglob("huggingface"):
        shutil.rmtree(carried)
    assert weights.config(convert(run, "hf", like=llama)[0])["max_position_embeddings"] == 256
    out, warnings = convert(run, "hf", like=longer)
    assert (weights.config(out)["max_position_embeddings"], warnings) == (256, "")


def test_nanotrons_unknown_settings_are_named_at_every_depth(tmp_path):
    saved = golden.unpack("nanotron_qwen2moe_tp1", tmp_path) / "nanotron"
    [path] = saved.rglob("model_config.json")
    experts = weights.config(path.parent, path.name)["moe_config"] | {"jitter": 0.1}
    weights.edit_config(path.parent, path.name, moe_config=experts, a=1, b=1, c=1)
    (path.parent / "config.yaml").write_text("model: {dtype: bfloat16, logit_scale: 2}")
    assert [*differences(saved, "hf")] == ["a", "b", "c", "moe_config.jitter", "model.logit_scale"]


def test_settings_for_other_runtimes_pass_without_a_word(tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    weights.edit_config(source, **{"transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}}})
    assert reshard.plan(source, "megatron").warnings == []
