import json

import pytest
import torch

import reshard
from tests.formats.trainers import saves
from tests.support import weights

FORMATS = {"verl": "verl", "dcp_a": "dcp", "dcp_s": "automodel", "titan": "torchtitan", "zero": "deepspeed"}


def assert_twin(out, save):
    if "lora" not in save.root.name:
        weights.assert_same(out, save.twin)
    torch.testing.assert_close(weights.load(out), weights.load(save.twin), rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", saves.NAMES)
def test_each_gives_its_twin(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    found = reshard.inspect(save.source, **save.options)
    assert found.format == next((v for k, v in FORMATS.items() if name.startswith(k)), "megatron-fsdp")
    assert found.complete and found.family == json.loads((save.root / "about.json").read_text())["model_type"]
    reshard.convert(save.source, tmp_path / "out", "hf", **save.options)
    assert_twin(tmp_path / "out", save)
    assert reshard.verify(save.source, tmp_path / "out").ok
    assert "lora" in name or reshard.diff(save.twin, save.source).ok
    tokenizer = {"tokenizer.json", "tokenizer_config.json"} if "megatron" not in name else set()
    left = {path.name for path in (tmp_path / "out").iterdir()} - {"generation_config.json", ".reshard"}
    assert left == {"config.json", "model.safetensors", "reshard.json", *tokenizer}


@pytest.mark.parametrize("name", saves.NAMES)
def test_each_goes_to_megatron_in_bf16(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    reshard.convert(save.source, tmp_path / "out", "megatron", pp=2, dtype="bf16", **save.options)
    assert reshard.verify(save.source if "lora" in name else save.twin, tmp_path / "out").ok


@pytest.mark.parametrize("name", saves.NAMES)
def test_any_folder_from_the_run_down_to_the_weights_will_do(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    wanted = reshard.inspect(save.source, **save.options)
    inner = type(save.root)(wanted.path)
    for folder in [inner, *inner.parents][: len(inner.relative_to(save.root).parts)]:
        assert reshard.inspect(folder, **save.options) == wanted
    assert wanted.iteration == (1 if name.startswith(("zero", "dcp_acc")) else 7)


@pytest.mark.parametrize("name", saves.NAMES)
@pytest.mark.parametrize("damage", ["lost", "short"])
def test_no_file_of_weights_can_be_lost_or_cut_short(name, damage, tmp_path):
    save = saves.unpack(name, tmp_path)
    folder = type(save.root)(reshard.inspect(save.source, **save.options).path)
    paths = [path for pattern in ("model_*.pt", "*_states.pt", "*.distcp", "shard-*") for path in folder.glob(pattern)]
    assert paths
    for path in paths:
        data = path.read_bytes()
        path.unlink() if damage == "lost" else path.write_bytes(data[: len(data) // 2])
        with pytest.raises(reshard.InputError, match=path.name[:11] if "shard" in path.name else path.name):
            reshard.inspect(save.source, **save.options)
        path.write_bytes(data)


@pytest.mark.parametrize("name", ["dcp_accelerate_qwen3_moe", "titan04_llama"])
def test_a_save_with_no_config_is_outlined_and_asks_for_one(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    found = reshard.inspect(save.source)
    assert (found.family, found.bytes) == (None, sum(t.nbytes for t in weights.load(save.twin).values()))
    with pytest.raises(reshard.InputError, match="--like HF_DIR"):
        reshard.convert(save.source, tmp_path / "out", "hf")


@pytest.mark.parametrize("name", ["zero2_qwen3_moe", "zero3_qwen3_moe", "titan02_llama_tp", "verl_fsdp2_qwen3_moe"])
def test_bucket_to_bucket(name, tmp_path, bucket):
    save = saves.unpack(name, tmp_path)
    top = save.root / save.source.relative_to(save.root).parts[0]
    bucket.upload(top, "run")
    options = {"src_options": bucket.options, "dst_options": bucket.options, **save.options}
    reshard.convert(f"{bucket.url}/run", f"{bucket.url}/out", "hf", **options)
    assert reshard.verify(save.twin, f"{bucket.url}/out", dst_options=bucket.options).ok


@pytest.mark.parametrize("name", ["zero2_qwen3_moe", "zero3_qwen3_moe", "verl_hsdp_qwen3_tied"])
def test_no_moments_and_no_replicas_are_read(name, tmp_path):
    save = saves.unpack(name, tmp_path)
    result = reshard.convert(save.source, tmp_path / "out", "hf", verify="none")
    tables = 3 * weights.load(save.twin)["model.embed_tokens.weight"].nbytes * ("tied" in name)  # they are compared
    assert result.read_bytes < 1.05 * sum(t.nbytes for t in weights.load(save.twin).values()) + tables
