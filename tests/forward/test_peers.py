"""The families whose modules are in megatron-core, from the checkpoints that the peers wrote."""

import contextlib

import pytest

import reshard
from reshard.api import _forward
from reshard.errors import InputError
from tests.forward.helpers import convert, edit, located, open_side
from tests.forward.installs import overlay, pretend_gpus
from tests.support import golden, peers

pytestmark = pytest.mark.slow
QWEN, GLM, V4, NEMOTRON, FLASH = (
    f"bridge_{kind}" for kind in ("qwen3_5_moe", "glm_moe_dsa", "deepseek_v4", "nemotron_h", "glm5_next")
)
RUN = [
    *(QWEN, GLM, V4, NEMOTRON, FLASH, "bridge_qwen3_5", "bridge_qwen3_5_moe_text", "bridge_glm4_moe_lite"),
    *("bridge_hy_v3", "swift_glm_moe_dsa", "swift_deepseek_v32", "swift_kimi_k25", "swift_llama4"),
    *("bridge_glm4v_moe", "swift_glm4v_moe"),
]
PEER_ONLY = ["minimax_m2", "qwen4_exp", "minimax_m3_vl", "mimo_v2_flash", "muse_spark", "beam", "gemma4", "olmoe"]


@pytest.fixture(scope="module")
def gpus():
    with pretend_gpus(2, overlay("megatron-newest")) as ranks:
        yield ranks


@pytest.fixture(scope="module")
def engine():
    with pretend_gpus(2, overlay("transformer-engine-newest"), overlay("megatron-newest"), PRETEND_ENGINE="1") as ranks:
        yield ranks


def saved(root, form="torch_dist"):
    return open_side(root / form, like=root / "hf")


def for_bridge(source):
    """Options that convert any of these models for Megatron Bridge."""
    differences = reshard.plan(source, to="megatron", loader="bridge").differences
    return {"loader": "bridge", "accept": [gap["name"] for gap in differences]}


def assert_alike(result, error=1e-4):
    assert not result["mismatches"], [mismatch["message"] for mismatch in result["mismatches"]]
    assert result["whole_model"]["all"]["max_error"] < error


@pytest.mark.parametrize(
    ("name", "form"), [(name, "torch_dist") for name in RUN] + [(name, "legacy") for name in RUN if "bridge" in name]
)
@pytest.mark.sample(
    "bridge_qwen3_5_moe-torch_dist",
    "bridge_glm5_next-torch_dist",
    "bridge_hy_v3-torch_dist",
    "swift_llama4-torch_dist",
    "bridge_nemotron_h-legacy",
    "bridge_glm4_moe_lite-legacy",
)
def test_a_peers_checkpoint_matches_its_twin(name, form, run, newest, tmp_path):
    root = peers.unpack(name, tmp_path)
    assert_alike(run(root / "hf", saved(root, form), on=newest))


@pytest.mark.parametrize("name", [QWEN, GLM, V4, NEMOTRON, FLASH])
@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.sample("megatron-bridge_deepseek_v4", "megatron-legacy-bridge_deepseek_v4")
def test_our_pipeline_matches_the_twin(name, to, run, newest, tmp_path):
    root = peers.unpack(name, tmp_path)
    first = 1 if name == GLM else 3  # mid-layer
    target = convert(root / "hf", tmp_path / "out", to, pp=2, first_stage_layers=first, **for_bridge(root / "hf"))
    result = run(root / "hf", target, on=newest)
    assert_alike(result)
    assert result["world_size"] == 2


@pytest.mark.parametrize(("name", "model_class"), [(QWEN, "gpt"), (GLM, "gpt"), ("bridge_glm4_moe_lite", "hybrid")])
def test_the_other_model_class_matches_the_twin(name, model_class, run, newest, tmp_path):
    root = peers.unpack(name, tmp_path)
    target = convert(root / "hf", tmp_path / "out", tp=2, ep=2, etp=1, loader="megatron", model_class=model_class)
    assert_alike(run(root / "hf", target, on=newest))


@pytest.mark.parametrize("name", ["swift_qwen3_5_moe", "swift_nemotron_h"])
def test_a_checkpoint_converted_for_another_loader_matches_the_twin(name, run, newest, tmp_path):
    root = peers.unpack(name, tmp_path)
    target = convert(root / "torch_dist", tmp_path / "out", like=root / "hf", loader="megatron", tp=2, dtype="fp32")
    assert_alike(run(root / "hf", target, on=newest))


@pytest.mark.parametrize("name", [QWEN, GLM, V4, NEMOTRON, FLASH, "swift_llama4"])
@pytest.mark.parametrize(("ranks", "dtype"), [("gpus", "bf16"), ("engine", "fp32")])
@pytest.mark.sample("engine-fp32-bridge_deepseek_v4", "engine-fp32-bridge_nemotron_h")
def test_the_gpu_path(name, ranks, dtype, run, request, tmp_path):
    root = peers.unpack(name, tmp_path)
    result = run(root / "hf", saved(root), dtype, on=request.getfixturevalue(ranks))
    assert_alike(result, 1e-4 if dtype == "fp32" else 10)
    assert (result["device"], result["target"]["spec"][:5]) == ("gpu", "local" if ranks == "gpus" else "Trans")


@pytest.mark.parametrize(
    ("name", "tensor", "place"),
    [
        (GLM, "layers.1.self_attn.indexer.wq_b.weight", (1, "indexer_query", None)),
        (GLM, "layers.0.self_attn.indexer.wk.weight", (0, "indexer_key", None)),
        (GLM, "layers.1.self_attn.indexer.weights_proj.weight", (1, "indexer_weights", None)),
        (GLM, "layers.2.self_attn.kv_b_proj.weight", (2, "attention", None)),
        (GLM, "layers.3.eh_proj.weight", (3, "mtp_projection", None)),
        (GLM, "layers.3.shared_head.norm.weight", (3, "mtp_norm", None)),
        (QWEN, "mtp.layers.0.self_attn.q_proj.weight", (3, "attention", None)),
        (QWEN, "mtp.layers.0.mlp.experts.2.up_proj.weight", (3, "expert", 2)),
        (V4, "layers.1.attn.compressor.wgate.weight", (1, "compressor_gates", None)),
        (V4, "layers.1.attn.compressor.ape", (1, "attention", None)),
        (V4, "layers.1.attn.indexer.compressor.ape", (1, "indexer_key", None)),
        (V4, "layers.2.attn.attn_sink", (2, "attention", None)),
        (V4, "layers.1.hc_attn_scale", (1, "attention_streams", None)),
        (V4, "layers.2.hc_ffn_base", (2, "mlp_streams", None)),
        (V4, "layers.0.ffn.gate.tid2eid", (0, "token_routing", None)),
        (V4, "hc_head_base", (None, "final_norm", None)),
        (V4, "mtp.0.h_proj.weight", (3, "mtp_projection", None)),
        (NEMOTRON, "layers.4.mixer.A_log", (4, "mamba", None)),
        (NEMOTRON, "layers.0.mixer.conv1d.bias", (0, "mamba", None)),
        (NEMOTRON, "layers.3.mixer.fc2_latent_proj.weight", (3, "mlp", None)),
        (NEMOTRON, "layers.3.mixer.experts.1.up_proj.weight", (3, "expert", 1)),
        (NEMOTRON, "mtp.layers.1.mixer.experts.1.up_proj.weight", (6, "expert", 1)),
        (FLASH, "layers.0.self_attn.dt_bias", (0, "linear_attention", None)),
        (FLASH, "layers.0.self_attn.k_conv1d.weight", (0, "linear_attention", None)),
        (FLASH, "layers.1.self_attn.indexer.index_kpool_compress_gate", (1, "attention", None)),
        ("bridge_glm4v_moe", "layers.1.self_attn.k_proj.bias", (1, "attention", None)),
        ("swift_llama4", "layers.3.feed_forward.router.weight", (3, "router", None)),
    ],
    ids=lambda value: value[1] if isinstance(value, tuple) else value,
)
@pytest.mark.sample(
    "bridge_glm_moe_dsa-layers.1.self_attn.indexer.wq_b.weight-indexer_query",
    "bridge_glm_moe_dsa-layers.2.self_attn.kv_b_proj.weight-attention",
    "bridge_qwen3_5_moe-mtp.layers.0.self_attn.q_proj.weight-attention",
    "bridge_deepseek_v4-layers.1.attn.compressor.ape-attention",
    "bridge_deepseek_v4-layers.1.hc_attn_scale-attention_streams",
    "bridge_deepseek_v4-hc_head_base-final_norm",
    "bridge_nemotron_h-layers.0.mixer.conv1d.bias-mamba",
    "bridge_nemotron_h-mtp.layers.1.mixer.experts.1.up_proj.weight-expert",
    "bridge_glm5_next-layers.1.self_attn.indexer.index_kpool_compress_gate-attention",
)
def test_a_planted_fault_is_located(name, tensor, place, run, newest, tmp_path):
    def rolled(tensors):
        key = min((key for key in tensors if key.endswith(tensor)), key=len)
        tensors[key] = tensors[key].roll(1, 0)

    root = peers.unpack(name, tmp_path)
    target = saved(root)
    assert located(run(edit(root / "hf", rolled), target, on=newest)) == place


@pytest.mark.parametrize("name", ["quant_int4_kimi", "quant_deepseek_v4_fp4"])
def test_a_quantised_release_is_read_apart_from_the_converter(name, run, newest, tmp_path):
    root = golden.unpack(f"quantised/{name}", tmp_path)
    target = convert(root / "quantised", tmp_path / "out", ep=2, dtype="fp32")
    assert_alike(run(root / "quantised", target, on=newest))


@pytest.mark.parametrize("kind", PEER_ONLY)
def test_a_family_whose_modules_only_a_peer_has_is_refused_with_nothing_written(kind, tmp_path):
    source = peers.unpack(f"bridge_{kind}", tmp_path) / "hf"
    with pytest.raises(InputError, match=f"{kind} needs modules that only Megatron Bridge has"):
        reshard.convert(source, tmp_path / "out", "megatron", verify="forward", executor="local", **for_bridge(source))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", [QWEN, GLM, V4, NEMOTRON, FLASH])
def test_a_release_that_is_too_old_is_refused_with_nothing_written(name, group, monkeypatch, tmp_path):
    monkeypatch.setattr(_forward, "LocalGroup", lambda device: contextlib.nullcontext(group))
    source = peers.unpack(name, tmp_path) / "hf"
    with pytest.raises(InputError, match=r"0\.16\.1 is too old to run .* Install 0\.21"):
        reshard.convert(source, tmp_path / "out", "megatron", verify="forward", executor="local", **for_bridge(source))
    assert not (tmp_path / "out").exists()
