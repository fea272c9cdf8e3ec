"""`plan` and `args` take a config.json with every option that they take for a checkpoint."""

import json

import peft
import pytest

import reshard
from reshard.options.table import options_of
from tests.support import golden, peers, tiny, weights
from tests.support.presets import PRESETS

SIZES = {"num_hidden_layers": 4, "hidden_size": 128, "moe_intermediate_size": 128}  # wide enough to quantise
FORWARD = {"verify": "forward"}
DYNAMIC_ROPE = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10000.0}
RANK_FILES = {"to": "megatron-legacy"}
# The keywords of a call in which each option applies. A name in capitals is one of the fixture's folders.
CALLS = {
    "to": {"to": "hf"},
    "dtype": {"dtype": "fp32"},
    "keep_plain": {"to": "hf", "dtype": "mxfp8", "keep_plain": "*.o_proj", "loader": "vllm"},
    "mtp": {"mtp": "drop"},
    "optimizer": {"optimizer": "drop"},
    "loader": {"loader": "bridge"},
    "model_class": {"model_class": "hybrid"},
    "layer_spec": {"layer_spec": "local"},
    "experts": {"experts": "sequential"},
    "key_scheme": {"key_scheme": "per-layer"},
    "mtp_module": RANK_FILES | {"mtp_module": "transformer_layer"},
    "vocab_multiple": {"vocab_multiple": 64},
    "max_shard_size": {"to": "hf", "max_shard_size": "20KB"},
    "overwrite": {"overwrite": True},
    "tp": {"tp": 2},
    "pp": {"pp": 2},
    "vpp": {"pp": 2, "vpp": 2},
    "ep": {"ep": 2},
    "etp": {"tp": 2, "etp": 1},
    "first_stage_layers": {"pp": 2, "first_stage_layers": 1},
    "last_stage_layers": {"pp": 2, "last_stage_layers": 1},
    "count_embedding": {"pp": 2, "count_embedding": True, "count_loss": True},
    "count_loss": {"pp": 3, "count_embedding": True, "count_loss": True},
    "pipeline_layout": {"pp": 2, "pipeline_layout": "Et|tttL"},
    "like": {"like": "MODEL"},
    "family": {"family": "auto"},
    "adapter": {"adapter": "ADAPTER"},
    "src_options": {"src_options": {}},
    "layers": {"layers": "0,1"},
    "vocab_size": {"vocab_size": 512},
    "set": {"set": {"max_position_embeddings": 32}},
    "verify": {"verify": "none"},
    "device": FORWARD | {"device": "cpu"},
    "verify_dtype": FORWARD | {"verify_dtype": "bf16"},
    "prompt": FORWARD | {"prompt": "a few words"},
    "dst_options": {"dst_options": {"equal_parts": True}},
    "executor": {"executor": "local"},
    "workers": {"workers": 3},
    "memory_per_worker": {"memory_per_worker": "256MiB"},
    "nodes": {"nodes": 2},
    "node_cpus": {"nodes": 2, "node_cpus": 8},
    "node_gbit": {"nodes": 2, "node_gbit": 10},
    "report": {"report": "PAGE"},
    "progress": {"progress": True},
    "on_progress": {"on_progress": print},
}
# These need another model, or more than one. Each has a test below.
APART = {"accept", "drop_dummy_heads", "fill_from", "from_master", "iteration", "rope_interleaved", "weights"}
# These are for a trainer's own save, which no config describes.
OF_A_SAVE = {"lr", "min_lr", "world_size", "fsdp_size"}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    root = tmp_path_factory.mktemp("config")
    model = tiny.save(root / "model", "qwen3_moe", **SIZES)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(tiny.build("qwen3_moe", **SIZES), lora).save_pretrained(root / "adapter")
    return {"MODEL": model, "ADAPTER": root / "adapter", "PAGE": root / "page.html"}


def keywords(name, places):
    return {key: places.get(value, value) if isinstance(value, str) else value for key, value in CALLS[name].items()}


def assert_planned_alike(config, checkpoint, to="megatron", **options):
    alone, real = (reshard.plan(source, to, **options) for source in (config, checkpoint))
    assert (alone.ranks, alone.source_bytes, alone.accepted) == (real.ranks, real.source_bytes, real.accepted)
    assert alone.write_bytes == pytest.approx(real.write_bytes, abs=2000)  # a config comes with no side file


@pytest.mark.parametrize("name", sorted(options_of("plan").keys() - APART - OF_A_SAVE))
def test_plan(name, places):
    assert_planned_alike(places["MODEL"] / "config.json", places["MODEL"], **keywords(name, places))


@pytest.mark.parametrize("name", sorted(options_of("args").keys() - APART))
def test_args(name, places):
    sources = (places["MODEL"] / "config.json", places["MODEL"])
    alone, real = (reshard.args(source, **keywords(name, places)) for source in sources)
    assert alone.flags == real.flags and "--num-experts" in alone.command


def test_a_folder_with_only_a_config_and_any_one_step(places, tmp_path):
    config = places["MODEL"] / "config.json"
    (tmp_path / "config.json").write_bytes(config.read_bytes())
    wanted = reshard.args(places["MODEL"]).flags
    assert reshard.args(tmp_path).flags == wanted
    for step in (7, "latest"):
        assert reshard.args(config, iteration=step).flags == wanted
        assert reshard.plan(config, "megatron", iteration=step).ranks == reshard.plan(tmp_path, "megatron").ranks


def test_an_average(places, tmp_path):
    models = [places["MODEL"], tiny.save(tmp_path / "other", "qwen3_moe", seed=1, **SIZES)]
    assert_planned_alike([model / "config.json" for model in models], models, weights="1,3")
    assert_planned_alike([models[0], models[1] / "config.json"], models)


def test_the_order_of_rope(tmp_path):
    model = tiny.save(tmp_path / "model", "llama", hidden_size=32, num_attention_heads=4, head_dim=8)
    assert_planned_alike(model / "config.json", model, "nanotron", rope_interleaved=True)


def test_a_difference_is_accepted(tmp_path):
    model = weights.edit_config(tiny.save(tmp_path / "model", "llama"), rope_parameters=DYNAMIC_ROPE)
    with pytest.raises(reshard.InputError, match="--accept rope_scaling"):
        reshard.args(model / "config.json")
    assert reshard.args(model / "config.json", accept="rope_scaling").accepted == ["rope_scaling"]
    assert_planned_alike(model / "config.json", model, accept="rope_scaling")


def preset(folder, name, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(PRESETS[name] | changes))
    return folder / "config.json"


SMALL_V3 = {"num_hidden_layers": 4, "n_routed_experts": 16, "num_nextn_predict_layers": 1}


@pytest.mark.parametrize("own_mtp", [0, 1])
def test_a_config_is_taken_to_lack_what_fill_from_gives(own_mtp, tmp_path):
    base = preset(tmp_path / "base", "deepseek-v3", **SMALL_V3)
    source = preset(tmp_path / "source", "deepseek-v3", **SMALL_V3 | {"num_nextn_predict_layers": own_mtp})
    plan = reshard.plan(source, "hf", fill_from=base)
    assert plan.filled == ["MTP layer 4"] and plan.values == reshard.plan(base, "hf").values


def test_only_a_config_with_a_tower_may_have_dummy_heads(places, tmp_path):
    with_tower = peers.unpack("swift_kimi_k25", tmp_path) / "hf/config.json"
    assert reshard.plan(with_tower, "hf", drop_dummy_heads=True).values == reshard.plan(with_tower, "hf").values
    for source in (places["MODEL"], places["MODEL"] / "config.json"):
        with pytest.raises(reshard.InputError, match="--drop-dummy-heads is for a vision tower"):
            reshard.plan(source, "hf", drop_dummy_heads=True)


@pytest.mark.parametrize(
    "options", [{"optimizer": "keep", "pp": 2}, {"optimizer": "keep", "layers": "0"}, {"from_master": True}]
)
def test_the_state_is_sized_as_that_of_a_real_run(options, tmp_path):
    run = golden.unpack("v021_llama_tp2dp2_optim_fully_reshardable", tmp_path) / "torch_dist"
    reshard.convert(run, tmp_path / "hf", "hf")
    sources = (tmp_path / "hf/config.json", run)
    alone, real = (reshard.plan(source, "megatron", vocab_multiple=128, **options) for source in sources)
    assert alone.ranks == real.ranks and alone.optimizer["kept"] == real.optimizer["kept"]
    assert alone.source_bytes == real.source_bytes
    assert alone.write_bytes == pytest.approx(real.write_bytes, abs=40_000)  # the run's own settings


def test_the_state_of_a_quantised_release_is_that_of_its_plain_weights(tmp_path):
    fp8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    config = preset(tmp_path, "deepseek-v3", **SMALL_V3, quantization_config=fp8)
    alone, kept = (reshard.plan(config, "megatron", ep=8, optimizer=choice) for choice in (None, "keep"))
    assert alone.optimizer is None
    assert kept.optimizer["bytes"] == pytest.approx(6 * alone.write_bytes, rel=0.001)
    assert kept.write_bytes == pytest.approx(7 * alone.write_bytes, rel=0.001)


def test_the_config_of_a_form_that_is_only_copied_asks_for_the_weights(tmp_path):
    config = preset(tmp_path, "deepseek-v3", **SMALL_V3, quantization_config={"quant_method": "gptq"})
    with pytest.raises(reshard.InputError, match=r"'gptq'.*Give the checkpoint with its weights"):
        reshard.plan(config, "hf")
