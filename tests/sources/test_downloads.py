"""A download that is visibly unfinished is refused, and what a finished one leaves behind is not."""

import os
import re
import shutil

import pytest
from huggingface_hub._local_folder import get_local_download_paths, write_download_metadata

import reshard
from tests.support import golden, tiny_vision, weights

WEIGHTS = "model.safetensors"
POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 11422654\n"
BESIDE = {
    "aria2": "{}.aria2",
    "axel": "{}.st",
    "lftp": "{}.lftp-pget-status",
    "firefox": "{}.part",
    "chrome": "{}.crdownload",
    "safari": "{0}.download/{0}",
    "rclone": "{}.5f3a9c1e.partial",
    "gsutil": "{}_.gstmp",
    "mc": "{}.part.minio",
    "azcopy": ".azDownload-1b4e28ba-2fa1-11d2-883f-0016d3cca427-{}",
    "modelscope": "._____temp/{}",
    "rsync --partial-dir": ".rsync-partial/{}",
}
INSTEAD = {"aws": "{}.9aF03bC1", "s5cmd": "{}2864173950", "rsync": ".{}.Xq3LzP"}


@pytest.fixture
def llama(tmp_path):
    return golden.unpack("llama_tp2pp2", tmp_path)


def put(path, data=b"\0\1"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)
    return path


def test_a_paused_aria2_download_has_the_right_size(llama, tmp_path):
    file = llama / "hf" / WEIGHTS
    size = file.stat().st_size
    os.truncate(file, size // 2)
    os.truncate(file, size)
    put(llama / f"hf/{WEIGHTS}.aria2")
    with pytest.raises(reshard.InputError, match=r"unfinished download: 'model\.safetensors\.aria2'"):
        reshard.convert(llama / "hf", tmp_path / "out", "megatron", tp=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("tool", BESIDE)
def test_a_sign_beside_the_file(llama, tool):
    name = BESIDE[tool].format(WEIGHTS)
    sign = put(llama / "hf" / name)
    with pytest.raises(reshard.InputError, match=re.escape(f"{WEIGHTS!r} is not whole") + f".* remove '{name}'"):
        reshard.inspect(llama / "hf")
    sign.unlink()
    assert reshard.inspect(llama / "hf").complete


@pytest.mark.parametrize("tool", INSTEAD)
def test_a_temporary_name_counts_until_the_file_is_there(llama, tool):
    put(llama / "hf" / INSTEAD[tool].format("tokenizer.model"))
    with pytest.raises(reshard.InputError, match=r"'tokenizer\.model' is not whole"):
        reshard.inspect(llama / "hf")
    put(llama / "hf/tokenizer.model")
    assert reshard.inspect(llama / "hf").complete


@pytest.mark.parametrize(
    "path", ["torch_dist/iter_0000010/__0_0.distcp", "legacy/iter_0000010/mp_rank_01_000/model_optim_rng.pt", "hf"]
)
def test_other_formats_and_a_whole_folder(llama, path):
    put(llama / f"{path}.aria2")
    with pytest.raises(reshard.InputError, match="unfinished download"):
        reshard.inspect(llama / path.split("/")[0])


def test_an_adapter(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    for path in ("peft/adapter_model.safetensors", "adapter/iter_0000001/__0_0.distcp"):
        put(folder / f"{path}.aria2")
        with pytest.raises(reshard.InputError, match="unfinished download"):
            reshard.inspect(folder / "hf", adapter=folder / path.split("/")[0])


def test_like_needs_its_side_files_but_not_its_weights(llama):
    put(llama / f"hf/{WEIGHTS}.aria2")
    assert reshard.inspect(llama / "torch_dist", like=llama / "hf").complete
    put(llama / "hf/tokenizer.json.aria2")
    with pytest.raises(reshard.InputError, match=r"'tokenizer\.json' is not whole"):
        reshard.inspect(llama / "torch_dist", like=llama / "hf")


def test_a_plan_needs_only_the_config(llama):
    (llama / "hf" / WEIGHTS).rename(llama / f"hf/{WEIGHTS}.part")
    assert reshard.plan(llama / "hf", "megatron").family == "llama"


def test_what_the_conversion_does_not_need_may_be_unfinished(llama):
    others = ["original/consolidated.00.pth.aria2", "consolidated.safetensors.aria2", "pytorch_model.bin.part"]
    for name in [*others, "config.json.20260101", "notes.txt.tmp", "notes.part"]:
        put(llama / "hf" / name)
    assert reshard.inspect(llama / "hf").complete


def interrupted(folder, name, etag):
    """Under the names that huggingface_hub itself gives."""
    paths = get_local_download_paths(folder, name)
    paths.lock_path.touch()
    return put(paths.incomplete_path(etag).with_suffix(".0a1b2c3d.incomplete"))


def stopped(result):
    return [warning for warning in result.warnings if "a download that stopped" in warning]


def test_the_hubs_local_folder(llama, tmp_path):
    folder = llama / "hf"
    write_download_metadata(folder, WEIGHTS, "c" * 40, "aa11")
    assert not stopped(reshard.inspect(folder))
    sign = interrupted(folder, "tokenizer.model", "bb22")
    [warning] = stopped(reshard.convert(folder, tmp_path / "out", "megatron"))
    assert str(sign) in warning
    (folder / WEIGHTS).unlink()
    with pytest.raises(reshard.InputError, match="unfinished download"):
        reshard.inspect(folder)


def test_an_update_that_stopped_between_two_revisions_is_refused(llama, tmp_path):
    folder = llama / "hf"
    write_download_metadata(folder, WEIGHTS, "c" * 40, "aa11")
    write_download_metadata(folder, "config.json", "d" * 40, "bb22")
    assert reshard.inspect(folder).complete  # people fetch single files on purpose
    interrupted(folder, WEIGHTS, "ee55")
    with pytest.raises(reshard.InputError, match="are of different revisions"):
        reshard.convert(folder, tmp_path / "out", "megatron")
    with pytest.raises(reshard.InputError, match="are of different revisions"):
        reshard.plan(llama / "torch_dist", "hf", like=folder)
    write_download_metadata(folder, WEIGHTS, "d" * 40, "ee55")
    assert reshard.convert(folder, tmp_path / "out", "megatron").verify["ok"]


def test_the_hubs_sign_in_like_is_a_warning_too(llama):
    interrupted(llama / "hf", "tokenizer.model", "bb22")
    assert stopped(reshard.plan(llama / "torch_dist", "hf", like=llama / "hf"))


def test_the_hubs_sign_in_fill_from_is_a_warning_too(tmp_path):
    base = tiny_vision.save(tmp_path / "base", "qwen3_vl")
    source = shutil.copytree(base, tmp_path / "source")
    weights.save(source, {key: value for key, value in weights.load(base).items() if "visual" not in key})
    interrupted(base, "tokenizer.model", "bb22")
    assert stopped(reshard.plan(source, "hf", fill_from=base))


def test_the_hubs_sign_in_an_adapter_is_a_warning_too(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    interrupted(folder / "peft", "tokenizer.model", "bb22")
    assert stopped(reshard.plan(folder / "hf", "hf", adapter=folder / "peft"))


def test_the_hubs_sign_in_any_source_of_an_average_is_a_warning_too(llama, tmp_path):
    other = shutil.copytree(llama / "hf", tmp_path / "other")
    interrupted(other, "tokenizer.model", "bb22")
    assert stopped(reshard.average([llama / "hf", other], tmp_path / "out", "hf"))


def test_a_snapshot_in_the_hubs_cache(llama, tmp_path):
    repository = tmp_path / "models--a--b"
    snapshot = shutil.copytree(llama / "hf", repository / "snapshots" / ("c" * 40))
    put(repository / "blobs/aa11")
    assert not stopped(reshard.inspect(snapshot))
    put(repository / "blobs/bb22.0a1b2c3d.incomplete")
    [warning] = stopped(reshard.inspect(snapshot))
    assert "blobs/bb22" in warning


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        ("hf/tokenizer.json", POINTER, "Git LFS pointer"),
        ("hf/tokenizer.model", POINTER, "Git LFS pointer"),
        ("hf/config.json", POINTER, "Git LFS pointer"),
        ("torch_dist/iter_0000010/.metadata", POINTER, "Git LFS pointer"),
        ("torch_dist/iter_0000010/__0_0.distcp", POINTER, "Git LFS pointer"),
        ("hf/tokenizer.json", '{"model": {"vocab": {"a": 0, "b', "cut short"),
        ("hf/vocab.json", "", "cut short"),
    ],
)
def test_git_and_curl_leave_no_sign_but_the_file(llama, path, text, cause):
    (llama / path).write_text(text)
    with pytest.raises(reshard.InputError, match=cause):
        reshard.inspect(llama / path.split("/")[0])
