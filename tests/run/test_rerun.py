"""A second run keeps only bytes that its own command gives, and reports only checks that it ran."""

import functools
import json
import os
import tracemalloc

import pytest

import reshard
from reshard.errors import InputError, MismatchError, StorageError
from reshard.run.checks import readback
from tests.run.changes import SMALL, record
from tests.support import golden, plain_model, weights
from tests.support.trials import digests, is_entry_point, settings


def die(*arguments):
    raise StorageError("Died.")


def test_following_the_advice_about_rope_order_gives_the_right_rows(tmp_path):
    folder, out = golden.unpack("nanotron_llama_tp2", tmp_path), tmp_path / "out"
    weights.edit_config(folder / "nanotron", "model_config.json", rope_interleaved=...)
    reshard.convert(folder / "nanotron", out, "hf", rope_interleaved=True)
    with pytest.raises(InputError, match=r"--rope-interleaved has changed from True to False.*--overwrite"):
        reshard.convert(folder / "nanotron", out, "hf", rope_interleaved=False)
    reshard.convert(folder / "nanotron", out, "hf", rope_interleaved=False, overwrite=True)
    weights.assert_same(out, folder / "hf")


def test_a_setting_that_changes_only_the_mapping_is_noticed(tmp_path):
    folder, out = golden.unpack("nanotron_llama_tp2", tmp_path), tmp_path / "out"
    for interleaved in (True, False):
        weights.edit_config(folder / "nanotron", "model_config.json", rope_interleaved=interleaved)
        reshard.convert(folder / "nanotron", out, "hf", verify="none")
    weights.assert_same(out, folder / "hf")


@pytest.mark.parametrize("finished", [True, False])
def test_weights_merged_with_another_alpha_are_never_kept(finished, tmp_path, monkeypatch):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    saved, options = folder / "adapter/args.json", {"to": "hf", "adapter": folder / "adapter"}
    if finished:
        reshard.convert(folder / "hf", tmp_path / "out", **options)
    else:
        with monkeypatch.context() as patch, pytest.raises(StorageError):
            patch.setattr(readback, "read_back", die)
            reshard.convert(folder / "hf", tmp_path / "out", **options)
    weights.edit_config(saved.parent, saved.name, lora_alpha=json.loads(saved.read_text())["lora_alpha"] / 2)
    with pytest.raises(InputError, match="--adapter, or one of its files, has changed"):
        reshard.convert(folder / "hf", tmp_path / "out", **options)
    for name in ("out", "fresh"):
        reshard.convert(folder / "hf", tmp_path / name, **options, overwrite=True)
    weights.assert_same(tmp_path / "out", tmp_path / "fresh")


def test_an_adapter_that_changes_after_its_last_read_stops_the_job(tmp_path, monkeypatch):
    folder, real = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path), readback.read_back

    def save_again(*arguments):
        for path in folder.glob("adapter/**/*.distcp"):
            os.utime(path, (1, 1))
        return real(*arguments)

    monkeypatch.setattr(readback, "read_back", save_again)
    with pytest.raises(InputError, match=r"adapter/.*changed while it was being read"):
        reshard.convert(folder / "hf", tmp_path / "out", "hf", adapter=folder / "adapter")
    assert not any(map(is_entry_point, digests(tmp_path / "out")))


def test_a_rerun_reads_the_target_again_and_a_failure_is_recorded(tmp_path):
    source, out = plain_model.save(tmp_path / "in", **SMALL), tmp_path / "out"
    reshard.convert(source, out, "hf")
    assert reshard.convert(source, out, "hf", verify="none").verify == {"level": "none"}
    assert [stage["stage"] for stage in reshard.convert(source, out, "hf").stages] == ["Reading back"]
    with (out / "model.safetensors").open("r+b") as file:
        file.seek(-4096, os.SEEK_END)
        file.write(bytes(4096))
    for verify in ("bytes", "none"):
        with pytest.raises(MismatchError, match=r"head differs.*--overwrite.*lost.*--accept changed_weights"):
            reshard.convert(source, out, "hf", verify=verify)
    assert (record(out)["verify"]["ok"], reshard.inspect(out).complete) == (False, True)
    reshard.convert(source, out, "hf", overwrite=True, accept=["changed_weights"])
    weights.assert_same(out, source)
    assert record(out)["verify"]["ok"]


def test_a_side_file_that_was_edited_in_the_target_is_neither_passed_nor_replaced(tmp_path):
    source, out = plain_model.save(tmp_path / "in", **SMALL), tmp_path / "out"
    reshard.convert(source, out, "hf")
    (out / "tokenizer.json").write_text("[]")
    with pytest.raises(InputError, match=r"'tokenizer\.json' has been removed or changed"):
        reshard.convert(source, out, "hf")
    assert (out / "tokenizer.json").read_text() == "[]"


def test_side_files_are_streamed(tmp_path):
    source = plain_model.save(tmp_path / "in", **SMALL)
    for number in range(2):
        with (source / f"table{number}.dat").open("wb") as file:
            file.seek(100 << 20)
            file.write(b"end")
    tracemalloc.start()
    try:
        reshard.convert(source, tmp_path / "out", "hf")
        assert tracemalloc.get_traced_memory()[1] < 64 << 20
    finally:
        tracemalloc.stop()
    assert digests(tmp_path / "out")["table1.dat"] == digests(source)["table1.dat"]


@pytest.mark.slow
def test_another_version_keeps_the_parts_of_an_open_upload(model, references, bucket, proxy, monkeypatch):
    options, target = settings("megatron-legacy", dst_options=proxy.options), f"{bucket.url}/out"
    proxy.rule = lambda request: "denied" if request.query.get("partNumber") == ["3"] else None
    with pytest.raises(StorageError):
        reshard.convert(model, target, **options)
    proxy.reset()
    monkeypatch.setattr("reshard.version.__version__", "9.0")
    assert reshard.convert(model, target, **options).resumed_bytes > 20e6
    assert digests((bucket, "out")) | {"reshard.json": ""} == references["megatron-legacy"] | {"reshard.json": ""}
    assert bucket.open_uploads() == []


@pytest.mark.slow
def test_nothing_is_published_after_a_failed_forward_check(tmp_path):
    source, out = golden.unpack("llama_tp2pp2", tmp_path) / "hf", tmp_path / "out"
    weights.edit(source, lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"].fill_(3e38))  # it overflows
    convert = functools.partial(reshard.convert, source, out)
    with pytest.raises(MismatchError, match="not published") as failure:
        convert("megatron", verify="forward")
    assert failure.value.result.verify["bytes"]["ok"]
    assert not any(map(is_entry_point, digests(out)))
    for folder in (out, out / "iter_0000001"):
        with pytest.raises(InputError, match=r"forward check.*--verify bytes --accept failed_forward_check"):
            reshard.inspect(folder)

    with pytest.raises(InputError, match="Give --accept failed_forward_check"):
        convert("megatron")
    result = convert("megatron", accept=["failed_forward_check"])
    assert (result.read_bytes, result.verify["level"], result.verify["ok"]) == (0, "bytes", True)
    assert result.accepted == ["failed_forward_check"]
    assert "records a check that failed" in reshard.inspect(out).warnings[-1]
    assert record(out)["verify"]["forward"]["ok"] is record(out)["verify"]["ok"] is False

    published = digests(out)
    with pytest.raises(MismatchError, match="stays so"):
        convert("megatron", verify="forward")
    with pytest.raises(MismatchError, match="not published"):
        convert("hf", verify="forward", overwrite=True)
    reshard.clean(out)
    assert digests(out) | {"reshard.json": ""} == published | {"reshard.json": ""}
