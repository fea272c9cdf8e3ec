"""What real runs save beside their model's settings stops no export, and what may change the model does."""

import pytest

import reshard
from tests.support import runs, tiny

# The names and defaults are those of each trainer's source.
TRAINING = {"iteration": 10, "do_train": True, "do_valid": False, "num_floating_point_operations_so_far": 1e18}
MODELOPT = {"export_model_type": "GPTModel", "export_real_quant_cfg": "None", "export_qk_l2_norm": False}
SLIME = {"rollout_batch_size": 32, "gamma": 1.0, "sglang_tp_size": 2, "router_port": 1, "post_mlp_layernorm": False}
SWIFT = {"padding_free": True, "layer_types": ["full_attention"], "megatron_extra_kwargs": {"lr": 1e-5}}


@pytest.fixture
def differences(tmp_path):
    reshard.convert(tiny.save(tmp_path / "hf", "llama"), tmp_path / "run", "megatron", executor="local")

    def of(saved):
        run = runs.edit_args(tmp_path / "run", carried=True, **saved)
        return [row["name"] for row in reshard.plan(run, "hf").differences]

    return of


@pytest.mark.parametrize("saved", [TRAINING, MODELOPT, SLIME, SWIFT])
def test_a_trainers_own_settings_are_no_difference(saved, differences):
    assert differences(saved) == []


@pytest.mark.parametrize(
    ("saved", "name"),
    [
        (MODELOPT | {"export_qk_l2_norm": True}, "export_qk_l2_norm"),
        (SLIME | {"custom_model_provider_path": "my.provider"}, "custom_model_provider_path"),
        (SWIFT | {"megatron_extra_kwargs": {"qk_l2_norm": True}}, "megatron_extra_kwargs"),
        (TRAINING | {"router_temperature": 2.0}, "router_temperature"),  # slime's prefix, in another's save
        (TRAINING | {"moe_input_jitter_eps": 0.01}, "moe_input_jitter_eps"),  # Megatron jitters in evaluation too
    ],
)
def test_what_may_change_the_model_is_one(saved, name, differences):
    assert differences(saved) == [name]
