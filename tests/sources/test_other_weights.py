"""Weights that are no copy of the model go with it. Copies of it, and a trainer's state, need no flag."""

import shutil

import pytest
import safetensors.torch
import torch

import reshard
from reshard.sources.other_weights import COPIES, TRAINER_STATE
from tests.formats.trainers import saves
from tests.support import golden, tiny, weights

FURTHER = {
    "value_head.safetensors": "v_head.summary.weight",
    "mtp.safetensors": "mtp.fc.weight",
    "model_head.safetensors": "classifier.weight",
    "sparse_linear.pt": "weight",
    "2_Dense/model.safetensors": "linear.weight",
    "3_Dense/pytorch_model.bin": "linear.weight",
}
WITH_THEM = [*FURTHER, "2_Dense/config.json", "modules.json"]
NAMED_COPIES = """
    original/consolidated.00.pth original/params.json onnx/model.onnx onnx/model.onnx_data onnx/config.json
    llama.Q4_K_M.gguf pytorch_model.bin consolidated.safetensors model.fp16.safetensors tf_model.h5 metal/model.bin
    openvino/openvino_model.bin openvino/openvino_model.xml pytorch_model-00001-of-00002.bin
""".split()  # noqa: SIM905
STATE = ["optimizer.pt", "scheduler.pt", "rng_state.pth", "rng_state_3.pth", "training_args.bin", "scaler.pt"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def source(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "source")


def put(folder, name, tensors):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    save = safetensors.torch.save_file if name.endswith(".safetensors") else torch.save
    save(tensors, folder / name)


def put_further(folder):
    for name, key in FURTHER.items():
        put(folder, name, {key: torch.randn(4, 24)})
    (folder / "2_Dense/config.json").write_text("{}")
    (folder / "modules.json").write_text('[{"path": "2_Dense"}]')
    return folder


def assert_carried(out, source, names=WITH_THEM):
    for name in names:
        assert (out / name).read_bytes() == (source / name).read_bytes(), name


@pytest.mark.parametrize("through", ["hf", "megatron", "megatron-legacy", "nanotron"])
def test_they_come_back_byte_for_byte(source, tmp_path, through):
    put_further(tiny.save(source, "llama", hidden_size=96))
    options = {"rope_interleaved": False} if through == "nanotron" else {}
    reshard.convert(source, tmp_path / "middle", through, **options)
    result = reshard.convert(tmp_path / "middle", tmp_path / "out", "hf", max_shard_size="30KB")
    assert_carried(tmp_path / "out", source)
    assert not result.warnings and COPIES not in result.dropped
    assert reshard.verify(source, tmp_path / "out").ok
    assert reshard.convert(tmp_path / "middle", tmp_path / "out", "hf", max_shard_size="30KB").write_bytes == 0


def test_copies_and_a_trainers_state_stay_behind(source, tmp_path):
    own = weights.load(source)
    for name in [*NAMED_COPIES, *STATE, "checkpoint-500/model.safetensors", "checkpoint-500/adapter_config.json"]:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    by_keys = ["fp32/model.safetensors", "llama-7b.pt"]
    for name in by_keys:
        put(source, name, {key: value.float() for key, value in own.items()})
    result = reshard.convert(source, tmp_path / "out", "hf")
    assert not result.warnings
    assert weights.config(tmp_path / "out", "reshard.json")["files"] == [
        "config.json",
        "generation_config.json",
        "model.safetensors",
    ]
    assert (result.dropped[COPIES], result.dropped[TRAINER_STATE]) == (len(NAMED_COPIES + by_keys), len(STATE))


def test_another_model_in_a_subfolder_is_no_copy(source, tmp_path):
    put(source, "reward/model.safetensors", weights.load(source) | {"score.weight": torch.randn(1, 24)})
    tiny.save(source / "draft", "llama", num_hidden_layers=1)
    reshard.convert(source, tmp_path / "out", "hf")
    assert_carried(
        tmp_path / "out", source, ["reward/model.safetensors", "draft/model.safetensors", "draft/config.json"]
    )


def test_the_sources_own_outrank_those_of_like(source, saved, tmp_path):
    like = put_further(shutil.copytree(saved, tmp_path / "like"))
    put(source, "value_head.safetensors", {"v_head.summary.weight": torch.randn(1, 24)})
    reshard.convert(source, tmp_path / "mcore", "megatron")
    result = reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf", like=like)
    assert_carried(tmp_path / "out", source, ["value_head.safetensors"])
    assert_carried(tmp_path / "out", like, WITH_THEM[1:])
    assert "gets that of --like" in result.warnings[-1]


@pytest.mark.parametrize("to", ["hf", "peft"])
def test_an_adapters_value_head(tmp_path, to):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    put(folder / "hf", "value_head.safetensors", {"v_head.summary.weight": torch.randn(1, 24)})
    put_further(folder / "peft")
    put(folder / "peft", "optimizer.pt", {})
    reshard.convert(folder / "hf", tmp_path / "out", to, adapter=folder / "peft")
    assert_carried(tmp_path / "out", folder / "peft")
    assert not (tmp_path / "out/optimizer.pt").exists()


def test_tensors_that_were_trained_beside_an_adapter_are_not_passed_over(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    norm = weights.load(folder / "hf")["model.norm.weight"]
    put(folder / "peft", "non_lora_trainables.bin", {"base_model.model.model.norm.weight": norm * 2})
    with pytest.raises(reshard.InputError, match=r"'non_lora_trainables\.bin' would not be read"):
        reshard.convert(folder / "hf", tmp_path / "out", "hf", adapter=folder / "peft")


def test_a_head_beside_a_trainers_shards(tmp_path):
    save = saves.unpack("verl_fsdp2_qwen3_moe", tmp_path)
    folder = next(save.root.rglob("fsdp_config.json")).parent
    put(folder, "value_head.safetensors", {"v_head.summary.weight": torch.randn(1, 24)})
    reshard.convert(save.source, tmp_path / "out", "hf")
    assert_carried(tmp_path / "out", folder, ["value_head.safetensors"])


def test_a_familys_own_mtp_layer_that_the_index_omits_is_converted(tmp_path):
    whole = golden.unpack("peer_swift_deepseek_v3_mtp_ep2", tmp_path) / "hf"
    split = shutil.copytree(whole, tmp_path / "split")
    mtp = f"model.layers.{weights.config(whole)['num_hidden_layers']}."
    tensors = weights.load(whole)
    weights.save(split, {key: value for key, value in tensors.items() if not key.startswith(mtp)})
    put(split, "mtp.safetensors", {key: value.clone() for key, value in tensors.items() if key.startswith(mtp)})
    reshard.convert(split, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", whole)
    assert weights.config(tmp_path / "out") == weights.config(whole)
    reshard.convert(split, tmp_path / "without", "hf", mtp="drop")
    assert not any(key.startswith(mtp) for key in weights.load(tmp_path / "without"))


def test_an_average_takes_only_those_that_all_share(source, tmp_path):
    other = shutil.copytree(put_further(source), tmp_path / "other")
    reshard.average([source, other], tmp_path / "out", "hf")
    assert_carried(tmp_path / "out", source)
    put(other, "value_head.safetensors", {"v_head.summary.weight": torch.randn(4, 24)})
    with pytest.raises(reshard.InputError, match=r"differ in 'value_head\.safetensors'.*--accept unaveraged_weights"):
        reshard.average([source, other], tmp_path / "mixed", "hf")


def test_they_outlast_a_fill_and_an_edit(tmp_path):
    whole = golden.unpack("peer_swift_deepseek_v3_mtp_ep2", tmp_path) / "hf"
    reshard.convert(whole, tmp_path / "trained", "hf", mtp="drop")
    put_further(tmp_path / "trained")
    reshard.convert(tmp_path / "trained", tmp_path / "out", "hf", fill_from=whole, vocab_size=1000)
    assert_carried(tmp_path / "out", tmp_path / "trained")


def test_one_that_is_still_being_downloaded(source):
    (put_further(source) / "2_Dense/model.safetensors.aria2").touch()
    with pytest.raises(reshard.InputError, match="unfinished download"):
        reshard.inspect(source)


@pytest.mark.slow
def test_one_of_several_parts_goes_through_a_bucket(source, tmp_path, bucket):
    put(put_further(source), "value_head.safetensors", {"v_head.summary.weight": torch.randn(5 << 20)})
    reshard.convert(source, f"{bucket.url}/run", "megatron", dst_options=bucket.options)
    reshard.convert(f"{bucket.url}/run", tmp_path / "out", "hf", src_options=bucket.options)
    assert_carried(tmp_path / "out", source)
