"""Runs with a choice in them, and saves that must not be taken for a whole model."""

import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reshard
from reshard import InputError
from tests.formats.trainers import saves
from tests.support import weights

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_the_tracker_chooses_the_step_and_a_choice_is_listed(tmp_path):
    run = saves.unpack("verl_hsdp_qwen3_tied", tmp_path).root / "verl"
    shutil.copytree(run / "global_step_7", run / "global_step_12")
    assert [reshard.inspect(run, iteration=n).iteration for n in (None, 12)] == [7, 12]
    with pytest.raises(InputError, match=r"--iteration names step 9,.* 'global_step_12', 'global_step_7'"):
        reshard.inspect(run, iteration=9)
    (run / "latest_checkpointed_iteration.txt").write_text("13\r\n")
    with pytest.raises(InputError, match=r"latest_checkpointed_iteration\.txt names step 13,"):
        reshard.inspect(run)
    (run / "latest_checkpointed_iteration.txt").unlink()
    with pytest.raises(InputError, match=r"several checkpoints: 'global_step_12', 'global_step_7'.* --iteration"):
        reshard.inspect(run)
    (run / "LATEST").symlink_to("global_step_12")
    assert reshard.inspect(run).iteration == 12
    shutil.copytree(run / "global_step_12/actor", run / "global_step_12/critic")
    with pytest.raises(InputError, match="several checkpoints: 'actor', 'critic'"):
        reshard.inspect(run)


def test_a_steps_only_folder_is_entered_whatever_its_name(tmp_path):
    save = saves.unpack("verl_hsdp_qwen3_tied", tmp_path)
    save.source.rename(save.source.with_name("my policy"))
    assert reshard.inspect(save.root / "verl").path.endswith("global_step_7/my policy")


def test_a_model_that_lacks_its_weights_is_not_replaced_by_one_below_it(tmp_path):
    save = saves.unpack("verl_hsdp_qwen3_tied", tmp_path)
    shutil.copytree(save.twin, tmp_path / "model/checkpoint-5")
    shutil.copy(save.twin / "config.json", tmp_path / "model")
    with pytest.raises(InputError, match="has a config but no"):
        reshard.inspect(tmp_path / "model")


def test_automodels_own_consolidation_is_preferred(tmp_path):
    save = saves.unpack("dcp_safetensors_automodel_qwen3_moe", tmp_path)
    shutil.copytree(save.twin, save.source / "model/consolidated")
    assert reshard.inspect(save.source).path.endswith("model/consolidated")


def test_zero_2_without_its_optimizer_files_gives_the_bf16_model_and_says_so(tmp_path):
    for name in ("zero3_qwen3_moe", "zero2_qwen3_moe"):
        save = saves.unpack(name, tmp_path)
        for path in save.source.glob("*/*optim_states.pt"):
            path.unlink()
    result = reshard.convert(save.source, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", {key: value.bfloat16() for key, value in weights.load(save.twin).items()})
    assert "not the fp32 master weights" in result.warnings[0]
    assert weights.config(tmp_path / "out")["dtype"] == "bfloat16"
    with pytest.raises(InputError, match="hold the weights in ZeRO 3"):
        reshard.inspect(tmp_path / "trainers/zero3_qwen3_moe/deepspeed")


@pytest.mark.parametrize("name", ["mp_rank_01_model_states.pt", "layer_01-model_00-model_states.pt"])
def test_deepspeeds_model_parallelism_is_refused(name, tmp_path):
    save = saves.unpack("zero2_qwen3_moe", tmp_path)
    (save.source / "global_step1" / name).touch()
    with pytest.raises(InputError, match=name):
        reshard.inspect(save.source)


def test_zero_3_on_nvme_is_refused_by_name(tmp_path):
    save = saves.unpack("zero3_qwen3_moe", tmp_path)
    (save.source / "global_step1/offloaded_tensors/rank00").mkdir(parents=True)
    (save.source / "global_step1/offloaded_tensors/rank00/0.tensor.swp").touch()
    with pytest.raises(InputError, match=r"NVMe offload.*save_16bit_model"):
        reshard.inspect(save.source)


@pytest.mark.parametrize("key", ["ds_autoep_layers", "autoep_layers"])
def test_zero_3_with_auto_ep_is_refused_by_name(key, tmp_path, monkeypatch):
    save = saves.unpack("zero3_qwen3_moe", tmp_path)
    monkeypatch.setattr(weights._WithoutMegatron, "find_class", _without_deepspeed(weights._WithoutMegatron.find_class))
    path = next(save.source.glob("*/zero_pp_rank_0_*_model_states.pt"))
    weights.edit_rank(path, lambda state: state.update({key: None}))  # as in any save of a release that has it
    assert reshard.inspect(save.source).complete
    weights.edit_rank(path, lambda state: state.update({key: [{"checkpoint_format": "zero3_partitioned"}]}))
    with pytest.raises(InputError, match=r"AutoEP.*ds_to_universal"):
        reshard.inspect(save.source)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("rank", [0, 1])
def test_a_partition_that_is_one_value_short_is_refused(stage, rank, tmp_path, monkeypatch):
    save = saves.unpack(f"zero{stage}_qwen3_moe", tmp_path)
    monkeypatch.setattr(weights._WithoutMegatron, "find_class", _without_deepspeed(weights._WithoutMegatron.find_class))

    def shorten(state):
        held = state["optimizer_state_dict"]
        groups = held.get("fp32_flat_groups") or held["single_partition_of_fp32_groups"]
        groups[0] = groups[0][:-1].clone()

    weights.edit_rank(next(save.source.glob(f"*/bf16_zero_pp_rank_{rank}_*")), shorten)
    with pytest.raises(InputError, match="do not make one ZeRO checkpoint"):
        reshard.inspect(save.source)


class Anything:
    def __init__(self, *arguments):
        pass


def _without_deepspeed(find):
    return lambda self, module, name: Anything if module.startswith("deepspeed") else find(self, module, name)


def resaved(folder, change):
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {key: torch.empty(e.size) for key, e in entries.items() if hasattr(e, "size") and "optimizer" not in key}
    dcp.load(state, checkpoint_id=folder)
    shutil.rmtree(folder)
    dcp.save(change(state), checkpoint_id=folder)


def test_a_wrapped_model_does_not_take_the_place_of_another_beside_it(tmp_path):
    twin = saves.unpack("titan04_llama", tmp_path).twin
    model = weights.load(twin)
    average = {f"module.{key}": value / 2 for key, value in model.items()}
    dcp.save(model | average, checkpoint_id=tmp_path / "both")
    with pytest.raises(InputError, match=r"holds both '.*' and 'module\..*', which name one tensor"):
        reshard.convert(tmp_path / "both", tmp_path / "out", "hf", like=twin)


def test_torchtitan_0_3s_names(tmp_path):
    save = saves.unpack("titan02_qwen3_moe_ep", tmp_path)
    names = {f"attention.w{x}": f"attention.qkv_linear.w{x}" for x in "qkv"} | {"output.": "lm_head."}
    names |= {f"experts.{n[:2]}": f"routed_experts.inner_experts.{n}" for n in ("w1_EFD", "w2_EDF", "w3_EFD")}

    def renamed(key):
        return next((key.replace(old, new) for old, new in names.items() if old in key), key)

    resaved(save.source, lambda state: {renamed(key): value for key, value in state.items()})
    reshard.convert(save.source, tmp_path / "out", "hf", like=save.twin)
    weights.assert_same(tmp_path / "out", save.twin)


def test_torchtitans_expert_bias_is_dropped_only_if_it_is_zero(tmp_path):
    save = saves.unpack("titan02_qwen3_moe_ep", tmp_path)
    resaved(save.source, lambda state: state | {"layers.1.moe.expert_bias": torch.eye(6)[5]})
    with pytest.raises(InputError, match=r"layers\.1\.moe\.expert_bias.* is not zero"):
        reshard.inspect(save.source, like=save.twin)


def test_torchtitans_rope_order_is_never_guessed(tmp_path):
    save = saves.unpack("titan04_llama", tmp_path)
    weights.edit_config(save.twin, model_type="mistral")
    with pytest.raises(InputError, match="knows how torchtitan holds llama"):
        reshard.inspect(save.source, like=save.twin)


@pytest.mark.parametrize("name", ["titan04_llama", "megatron_fsdp_dtensor_qwen3_moe", "verl_fsdp2_qwen3_lora"])
def test_the_forward_check_says_why_it_cannot_run_a_source(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    with pytest.raises(InputError, match=r"forward check cannot run .* `reshard verify HF_DIR DST --level forward`"):
        reshard.convert(save.source, tmp_path / "out", "megatron", verify="forward", **save.options)
    assert not (tmp_path / "out").exists()
