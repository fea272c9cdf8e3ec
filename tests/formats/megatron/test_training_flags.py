"""The flags of `reshard args` that decide what a run trains, beside the model's shapes."""

import pytest

import reshard
from tests.support import golden, runs, tiny, weights


def flag(source, name, **options):
    flags = reshard.args(source, **options).flags
    if name not in flags:
        return None
    after = flags[flags.index(name) + 1 :]
    return " ".join(after[: next(n for n, word in enumerate(after) if word.startswith("--"))])


@pytest.mark.parametrize("name", ["quant_fp8_tensor", "quant_fp8_ue8m0", "quant_modelopt_fp8", "quant_modelopt_nvfp4"])
def test_a_quantised_release_trains_in_bf16(name, tmp_path):
    assert "--bf16" in reshard.args(golden.unpack(f"quantised/{name}", tmp_path) / "quantised").flags


def test_the_routers_loss_is_the_configs(tmp_path):
    mixtral = tiny.save(tmp_path / "mixtral", "mixtral", router_aux_loss_coef=0.02)
    reshard.convert(mixtral, tmp_path / "out", "megatron")
    for source in (mixtral, tmp_path / "out"):
        assert flag(source, "--moe-aux-loss-coeff") == "0.02"
        assert flag(source, "--moe-router-load-balancing-type") == "aux_loss"
        assert flag(source, "--moe-router-bias-update-rate") is None

    deepseek = weights.edit_config(tiny.save(tmp_path / "v3", "deepseek_v3"), aux_loss_alpha=0.001, seq_aux=True)
    assert flag(deepseek, "--moe-aux-loss-coeff") == "0.001"
    assert flag(deepseek, "--moe-router-load-balancing-type") == "seq_aux_loss"
    assert flag(deepseek, "--moe-router-bias-update-rate") == "0.0"


def test_a_runs_own_router_settings_stand(tmp_path):
    reshard.convert(tiny.save(tmp_path / "hf", "deepseek_v3"), tmp_path / "run", "megatron")
    own = {
        "moe_router_load_balancing_type": ["seq_aux_loss", "global_aux_loss"],
        "moe_aux_loss_coeff": [0.0001, 0.01],
        "moe_router_bias_update_rate": 0.002,
        "moe_expert_capacity_factor": 1.5,
    }
    runs.edit_args(tmp_path / "run", carried=True, **own)
    reshard.convert(tmp_path / "run", tmp_path / "out", "megatron", ep=2)
    found = [flag(tmp_path / "out", "--" + name.replace("_", "-")) for name in own]
    assert found == ["seq_aux_loss global_aux_loss", "0.0001 0.01", "0.002", "1.5"]


@pytest.mark.parametrize("layout", [{"tp": 2}, {"pp": 2}], ids=str)
def test_a_repeated_mtp_layer_stays_repeated(layout, tmp_path):
    saved = golden.unpack("field/mtp_repeated_layer", tmp_path) / "ckpt"
    reshard.convert(saved, tmp_path / "out", "megatron", **layout)
    for source in (saved, tmp_path / "out"):
        assert flag(source, "--mtp-use-repeated-layer") == "" and flag(source, "--mtp-num-layers") == "2"
        assert flag(source, "--hybrid-layer-pattern").replace("|", "") == "ME*EM-/*E/*E"
        assert reshard.inspect(source).mtp_layers == 1
    assert flag(saved, "--mtp-use-repeated-layer", mtp="drop") is None
    reshard.convert(tmp_path / "out", tmp_path / "hf", "hf")
    assert weights.config(tmp_path / "hf")["num_nextn_predict_layers"] == 1
