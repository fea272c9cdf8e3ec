"""The newest Megatron-LM starts from our output, given only the flags of `reshard args`.

The logits come from the model that those flags describe, so they judge the flags as well as the weights.
"""

import pytest

import reshard
from tests.oracle.judge import TOLERANCE
from tests.support import tiny

pytestmark = pytest.mark.slow

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 8}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SETTINGS = {
    "llama3": ("llama", LLAMA3 | {"rope_theta": 5e5, "original_max_position_embeddings": 8192}),
    "linear": ("llama", {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}),
    "yarn": ("qwen3", YARN | {"beta_fast": 2.0, "beta_slow": 0.1}),
    "yarn with an attention factor": ("qwen3", YARN | {"attention_factor": 1.5}),
    "yarn with a lone mscale": ("qwen3", YARN | {"mscale": 0.5}),
    "yarn that only changes the temperature": ("qwen3", YARN | {"factor": 1.0, "attention_factor": 1.5}),
    "latent yarn with betas that blend the same pairs": ("deepseek_v3", YARN | {"beta_fast": 16.0}),
    "latent yarn": ("deepseek_v3", YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}),
    "latent yarn without mscale": ("deepseek_v3", YARN),
}
SOME_WINDOWS = {"use_sliding_window": True, "sliding_window": 5, "max_window_layers": 1}
FIVE = {"num_hidden_layers": 5}
# Name: family, changes to its config, layout, other options.
CASES = {
    "vpp": ("llama", {"num_hidden_layers": 12}, {"tp": 2, "pp": 2, "vpp": 2}, {}),
    "uneven": ("llama", FIVE, {"pp": 2, "first_stage_layers": 2}, {}),
    "counted": ("qwen2", {"num_hidden_layers": 4}, {"pp": 2, "count_embedding": True, "count_loss": True}, {}),
    "layout string": ("llama", FIVE, {"pp": 2, "pipeline_layout": "Et|t*3|t|L"}, {}),
    "experts": ("deepseek_v3", {}, {"tp": 2, "ep": 2, "etp": 1}, {}),
    "sequential experts": ("mixtral", {}, {"ep": 2}, {"experts": "sequential"}),
    "mtp": ("glm4_moe", {"mtp": 1}, {"pp": 2}, {"mtp_module": "mtp_model_layer"}),
    "some windows": ("qwen2", SOME_WINDOWS, {}, {}),
}


def start(trainer, model, folder, to, layout, **options):
    reshard.convert(str(model.path), str(folder), to=to, executor="local", **layout, **options)
    return trainer.start(reshard.args(str(folder)).flags, model, layout)


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.sample(
    "llama-megatron",
    "mistral-megatron-legacy",
    "qwen2-megatron",
    "qwen3-megatron-legacy",
    "mixtral-megatron",
    "qwen2_moe-megatron-legacy",
    "qwen3_moe-megatron",
    "granitemoe-megatron-legacy",
    "deepseek_v2-megatron",
    "deepseek_v3-megatron-legacy",
    "glm4_moe-megatron",
    "gpt_oss-megatron-legacy",
)
def test_every_family(family, to, models, trainer, tmp_path):
    assert start(trainer, models(family), tmp_path / "out", to, {}) < TOLERANCE


@pytest.mark.parametrize("case", CASES)
@pytest.mark.sample("vpp", "experts", "mtp")
def test_rank_files(case, models, trainer, tmp_path):
    family, changes, layout, options = CASES[case]
    model = models(family, **changes)
    assert start(trainer, model, tmp_path / "out", "megatron-legacy", layout, **options) < TOLERANCE


@pytest.mark.parametrize("case", ["layout string", "experts", "mtp"])
def test_torch_dist(case, models, trainer, tmp_path):
    family, changes, layout, _ = CASES[case]
    assert start(trainer, models(family, **changes), tmp_path / "out", "megatron", layout) < TOLERANCE


@pytest.mark.parametrize("options", [{"key_scheme": "per-layer"}, {"layer_spec": "local"}], ids=str)
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_torch_dist_options(family, options, models, trainer, tmp_path):
    assert start(trainer, models(family), tmp_path / "out", "megatron", {}, **options) < TOLERANCE


@pytest.mark.parametrize(
    ("name", "family", "changes"),
    [
        ("rms_norm_eps", "deepseek_v3", {"rms_norm_eps": 0.01}),
        ("topk_group", "deepseek_v3", {"num_experts_per_tok": 6}),
        ("beta_fast", "deepseek_v3", {"rope_parameters": YARN | {"beta_fast": 0.2}}),
        ("hidden_act", "llama", {"hidden_act": "gelu"}),
        ("rotary_base", "llama", {"rope_parameters": {"rope_type": "default", "rope_theta": 10.5}}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_we_refuse_does_change_the_logits(name, family, changes, models, trainer, tmp_path):
    model = models(family, **changes)
    with pytest.raises(reshard.InputError, match=f"--accept {name} "):
        reshard.convert(model.path, tmp_path / "out", "megatron")
    assert start(trainer, model, tmp_path / "out", "megatron", {}, accept=name) > TOLERANCE


def test_a_gelu_gate_that_megatron_has_a_flag_for(models, trainer, tmp_path):
    assert start(trainer, models("llama", hidden_act="quick_gelu"), tmp_path / "out", "megatron", {}) < TOLERANCE


@pytest.mark.parametrize("left_out", ["--mup-embedding-mult", "--mup-output-mult", "--mup-base-head-dim"])
@pytest.mark.sample("--mup-output-mult")
def test_granite_needs_each_of_its_flags(left_out, models, trainer, tmp_path):
    model = models("granitemoe")
    reshard.convert(model.path, tmp_path / "out", "megatron")
    flags = reshard.args(tmp_path / "out").flags
    at = flags.index(left_out)
    assert trainer.start(flags[:at] + flags[at + 2 :], model, {}) > 100 * TOLERANCE


def test_granites_epsilon_follows_its_residual_stream(models, trainer, tmp_path):
    model = models("granitemoe", rms_norm_eps=0.05, residual_multiplier=0.22)
    assert start(trainer, model, tmp_path / "out", "megatron", {"tp": 2, "pp": 2}) < TOLERANCE


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.sample("llama3", "yarn", "latent yarn")
def test_rope_scaling(setting, models, trainer, tmp_path):
    family, rope = SETTINGS[setting]
    positions = int(rope["factor"] * rope.get("original_max_position_embeddings", 16))
    positions = max(positions, 16)
    model = models(family, rope_parameters=rope, max_position_embeddings=positions)
    assert start(trainer, model, tmp_path / "out", "megatron", {}) < TOLERANCE
