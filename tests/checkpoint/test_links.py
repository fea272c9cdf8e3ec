"""A link in a source never brings a file from outside it into the target."""

import hashlib
import shutil

import pytest
import safetensors.torch
import torch

import reshard
from tests.support import golden, tiny, weights
from tests.support.tokenizer import save_tokenizer

PRIVATE = b'{"private": "not to be copied"}'


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tiny.save(tmp_path_factory.mktemp("llama"), "llama")
    save_tokenizer(folder, "w99", "template")
    safetensors.torch.save_file({"v_head.weight": torch.ones(1, 24)}, folder / "value_head.safetensors")
    return folder


@pytest.fixture
def source(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "source")


@pytest.fixture
def private(tmp_path):
    (tmp_path / "home").mkdir()
    (tmp_path / "home/notes").write_bytes(PRIVATE)
    return tmp_path / "home/notes"


def link(path, to):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.symlink_to(to)


def assert_refused_or_left(source, out, private, **options):
    with pytest.raises(reshard.InputError, match=r"Links that lead out of .*--accept linked_files"):
        reshard.convert(source, out, "hf", **options)
    reshard.convert(source, out, "hf", accept="linked_files", **options)
    assert not any(private.read_bytes() in data for data in weights.contents(out).values())


def assert_whole(out, saved):
    for path in saved.iterdir():
        assert path.name == "model.safetensors" or (out / path.name).read_bytes() == path.read_bytes()


def test_what_no_loader_reads_stays_behind_with_a_warning(source, private, tmp_path):
    link(source / "notes.txt", private)
    link(source / "assets", private.parent)
    (source / ".env").write_bytes(PRIVATE)
    link(source / "README.md", ".env")
    result = reshard.convert(source, tmp_path / "out", "hf")
    assert "'README.md', 'assets/notes', 'notes.txt'" in result.warnings[-1]
    assert PRIVATE not in weights.contents(tmp_path / "out").values()


@pytest.mark.parametrize("name", ["tokenizer.json", "modeling_x.py", "value_head.safetensors", "2_Dense/model.bin"])
@pytest.mark.parametrize("as_like", [False, True])
def test_what_a_loader_would_miss_is_refused(source, saved, private, tmp_path, name, as_like):
    link(source / name, private)
    if as_like:
        plain = shutil.copytree(saved, tmp_path / "plain", ignore=shutil.ignore_patterns("value_head.*"))
        assert_refused_or_left(plain, tmp_path / "out", private, like=source)
    else:
        assert_refused_or_left(source, tmp_path / "out", private)


@pytest.mark.parametrize("name", ["huggingface/tokenizer_config.json", "tokenizer/tokenizer.json"])
def test_in_a_megatron_checkpoint(source, private, tmp_path, name):
    reshard.convert(source, tmp_path / "run", "megatron")
    link(tmp_path / "run/iter_0000001" / name, private)
    assert_refused_or_left(tmp_path / "run", tmp_path / "out", private)


@pytest.mark.parametrize("adapter", ["peft", "adapter"])
def test_in_an_adapter(private, tmp_path, adapter):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    link(folder / adapter / "generation_config.json", private)
    assert_refused_or_left(folder / "hf", tmp_path / "out", private, adapter=folder / adapter)


def test_in_the_model_that_fills_in(private, tmp_path):
    whole = golden.unpack("peer_swift_deepseek_v3_mtp_ep2", tmp_path) / "hf"
    reshard.convert(whole, tmp_path / "trained", "hf", mtp="drop")
    (tmp_path / "trained/reshard.json").unlink()
    reshard.convert(tmp_path / "trained", tmp_path / "run", "megatron")
    shutil.rmtree(tmp_path / "run/iter_0000001/huggingface")
    link(whole / "generation_config.json", private)
    assert_refused_or_left(tmp_path / "run", tmp_path / "out", private, fill_from=whole)


def test_a_mirror_of_a_models_folder_is_that_folder(source, saved, private, tmp_path):
    for path in source.iterdir():
        link(tmp_path / "links" / path.name, path)
    assert not reshard.convert(tmp_path / "links", tmp_path / "out", "hf").warnings
    assert_whole(tmp_path / "out", saved)
    link(source / "extra.json", private)
    link(tmp_path / "links/extra.json", source / "extra.json")
    assert_refused_or_left(tmp_path / "links", tmp_path / "again", private)


def test_links_to_another_folders_files_have_two_ways_out(source, saved, tmp_path):
    for path in saved.iterdir():
        link(tmp_path / "links" / path.name, path)
    link(tmp_path / "links/model.safetensors", source / "model.safetensors")
    differences = reshard.plan(tmp_path / "links", "hf").differences
    assert {row["name"] for row in differences} == {"linked_config", "linked_files"}
    reshard.convert(tmp_path / "links", tmp_path / "like", "hf", like=saved)
    assert_whole(tmp_path / "like", saved)
    reshard.convert(shutil.copytree(tmp_path / "links", tmp_path / "copied"), tmp_path / "out", "hf")
    assert_whole(tmp_path / "out", saved)


def test_a_config_that_the_user_names_may_be_a_link(source, saved, tmp_path):
    link(tmp_path / "configs/config.json", saved / "config.json")
    assert not reshard.plan(source, "hf", like=tmp_path / "configs/config.json").differences


def test_links_within_a_source_that_is_reached_through_one(saved, tmp_path):
    run = tmp_path / "run"
    reshard.convert(saved, run, "megatron")
    (run / "iter_0000001/huggingface").rename(run / "common")
    link(run / "iter_0000001/huggingface", "../common")
    link(tmp_path / "latest", run)
    assert not reshard.convert(tmp_path / "latest", tmp_path / "out", "hf").warnings
    assert_whole(tmp_path / "out", saved)


@pytest.mark.parametrize("shared_blobs", [False, True])
@pytest.mark.parametrize("subfolder", ["", "final"])
def test_a_hub_cache(saved, private, tmp_path, subfolder, shared_blobs):
    repository = tmp_path / "hub/models--acme--llama"
    snapshot = repository / "snapshots" / ("a" * 40) / subfolder
    for path in saved.iterdir():
        name = hashlib.sha256(path.read_bytes()).hexdigest()
        blob = tmp_path / "hub/blobs" / name[:2] / name if shared_blobs else repository / "blobs" / name
        blob.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, blob)
        if shared_blobs:
            link(repository / "blobs" / name, blob)
        link(snapshot / path.name, repository / "blobs" / name)
    assert not reshard.convert(snapshot, tmp_path / "out", "hf").warnings
    assert_whole(tmp_path / "out", saved)
    link(repository / "blobs/onwards", private)
    link(snapshot / "extra.json", repository / "blobs/onwards")
    assert_refused_or_left(snapshot, tmp_path / "again", private)
