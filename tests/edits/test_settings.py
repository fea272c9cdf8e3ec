import pytest
import torch
import transformers

import reshard
from reshard import InputError
from tests.edits.helpers import logits
from tests.forward.helpers import add_tokenizer
from tests.support import golden, runs, tiny, tiny_vision, weights

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.mark.parametrize("version", [4, 5])
@pytest.mark.parametrize(
    ("given", "rope"),
    [
        ({"rope_theta": 1e6}, {"rope_type": "default", "rope_theta": 1e6}),
        ({"rope_parameters.rope_theta": 1e6}, {"rope_type": "default", "rope_theta": 1e6}),
        ({"rope_scaling": YARN}, YARN | {"rope_theta": 5e4}),
        ({f"rope_scaling.{key}": value for key, value in YARN.items()}, YARN | {"rope_theta": 5e4}),
    ],
)
def test_rope_is_set_in_either_spelling(version, given, rope, tmp_path):
    source = tiny.save(tmp_path / "hf", "qwen3")
    if version == 4:
        weights.edit_config(source, rope_parameters=..., rope_theta=5e4, rope_scaling=None)
    reshard.convert(source, tmp_path / "out", "hf", set=given)
    assert torch.equal(logits(tmp_path / "out"), logits(tiny.save(tmp_path / "wanted", "qwen3", rope_parameters=rope)))
    assert weights.config(tmp_path / "out", "reshard.json")["edits"] == {"set": given}


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_it_reaches_megatrons_arguments_and_its_optimizer_state_stays(to, tmp_path):
    run = golden.unpack("v021_llama_tp2dp2_optim_fully_reshardable", tmp_path) / "torch_dist"
    reshard.convert(
        run,
        tmp_path / "out",
        to,
        optimizer=None if to == "megatron" else "drop",
        set=["rope_theta=1e6", "max_position_embeddings=131072"],
    )
    (path,) = runs.iteration(tmp_path / "out").glob("common.pt" if to == "megatron" else "*/model_optim_rng.pt")
    args = torch.load(path, weights_only=False)["args"]
    assert (args.rotary_base, args.max_position_embeddings) == (1000000, 131072)
    assert bool(reshard.inspect(tmp_path / "out").optimizer) == (to == "megatron")


def test_a_scaling_that_is_removed_leaves_the_saved_arguments(tmp_path):
    reshard.convert(
        tiny.save(tmp_path / "hf", "qwen3", rope_parameters=YARN | {"rope_theta": 5e4}), tmp_path / "a", "megatron"
    )
    reshard.convert(tmp_path / "a", tmp_path / "b", "megatron", set={"rope_scaling": None})
    reshard.convert(runs.edit_args(tmp_path / "b"), tmp_path / "out", "hf")
    assert torch.equal(logits(tmp_path / "out"), logits(tiny.save(tmp_path / "wanted", "qwen3")))


@pytest.mark.parametrize("key", ["rope_theta", "text_config.rope_theta"])
def test_a_key_is_found_inside_a_vision_language_config(key, tmp_path):
    reshard.convert(tiny_vision.save(tmp_path / "hf", "qwen3_vl"), tmp_path / "out", "hf", set={key: 123.0})
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").text_config.rope_parameters["rope_theta"] == 123


@pytest.mark.parametrize(
    ("pair", "words"),
    [
        ("rope_thetta=1", "Is it rope_theta"),
        ("rope_scaling.factr=2", "does not read"),
        ("hidden_size=48", "shapes"),
        ("num_key_value_heads=2", "shapes"),
        ("tie_word_embeddings=true", "shapes"),
        ("vocab_size=400", "--vocab-size"),
        ("num_hidden_layers=1", "--layers"),
        ("rms_norm_eps=[]", "not a usable value"),
        ("rms_norm_eps.x=1", "not an object"),
        ("rope_theta=NaN", "JSON value"),
        ("rope_theta", "KEY=VALUE"),
    ],
)
def test_a_shape_or_a_misspelling_is_refused(pair, words, tmp_path):
    with pytest.raises(InputError, match=words):
        reshard.plan(tiny.save(tmp_path, "qwen3"), "hf", set=[pair])


def test_a_key_that_another_outranks_is_refused_unless_that_is_set_too(tmp_path):
    source = tiny.save(tmp_path / "hf", "qwen3")
    with pytest.raises(InputError, match="outranks"):
        reshard.plan(source, "hf", set={"sliding_window": 8, "rope_theta": 1e6})
    window = {"sliding_window": 4, "use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
    reshard.convert(source, tmp_path / "out", "hf", set=window, loader="transformers")
    assert torch.equal(logits(tmp_path / "out"), logits(tiny.save(tmp_path / "wanted", "qwen3", **window)))


TABLES = ("model.embed_tokens.weight", "lm_head.weight")


@pytest.mark.parametrize("through", ["hf", "megatron", "megatron-legacy", "nanotron"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
@pytest.mark.parametrize("rows", [200, 700])
def test_new_rows_are_the_mean_of_the_old(rows, family, through, tmp_path):
    source = tiny.save(tmp_path / "hf", family, vocab_size=302, head_dim=2)
    reshard.convert(source, tmp_path / "in", through, **{} if through == "hf" else {"tp": 2})
    reshard.convert(tmp_path / "in", tmp_path / "mid", through, vocab_size=rows, workers=3)
    reshard.convert(tmp_path / "mid", tmp_path / "out", "hf")
    wanted = weights.load(source)
    for key in wanted.keys() & TABLES:
        mean = wanted[key].double().mean(0).float().bfloat16()
        wanted[key] = torch.cat([wanted[key], mean.expand(rows, -1)])[:rows]
    weights.assert_same(tmp_path / "out", wanted)
    torch.testing.assert_close(logits(tmp_path / "out")[..., :200], logits(source)[..., :200])
    assert reshard.verify(source, tmp_path / "out", vocab_size=rows).ok
    assert reshard.diff(source, tmp_path / "out", vocab_size=rows).tensors == len(wanted)


def test_the_mean_does_not_depend_on_how_the_rows_are_read(tmp_path):
    tiny.build("llama", vocab_size=40000).save_pretrained(tmp_path / "hf")
    weights.edit(tmp_path / "hf", lambda tensors: tensors["lm_head.weight"].normal_().pow_(9).div_(1e3))
    for name, memory in (("a", "16MiB"), ("b", "512MiB")):
        reshard.convert(tmp_path / "hf", tmp_path / name, "hf", vocab_size=40001, memory_per_worker=memory)
    weights.assert_same(tmp_path / "a", tmp_path / "b")


def test_cutting_rows_that_the_tokenizer_names_must_be_accepted(tmp_path):
    add_tokenizer(source := tiny.save(tmp_path / "hf", "llama", pad_token_id=290))
    spare = reshard.plan(source, "hf", vocab_size=291)
    assert not spare.differences and not spare.warnings
    with pytest.raises(InputError, match=r"and 3 more, which the tokenizer still has.*--accept cut_tokens"):
        reshard.convert(source, tmp_path / "out", "hf", vocab_size=250)
    result = reshard.convert(source, tmp_path / "out", "hf", vocab_size=250, accept="cut_tokens")
    assert "pad_token_id" in result.warnings[0]
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (model.config.pad_token_id, model.generation_config.pad_token_id) == (None, None)


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_cutting_the_row_that_ends_a_text_must_be_accepted(name, tmp_path):
    source = weights.edit_config(tiny.save(tmp_path / "hf", "llama"), name, eos_token_id=[2, 300])
    with pytest.raises(InputError, match=r"eos_token_id.*--accept cut_tokens"):
        reshard.convert(source, tmp_path / "out", "hf", vocab_size=300)
