"""A local source's size and time can stay while its bytes change, and the reverse. The bytes decide."""

import os
import shutil

import pytest

import reshard
from reshard.errors import InputError
from reshard.run import small_files
from reshard.run.checks import readback
from reshard.run.commit.state import TargetState
from tests.run.changes import SMALL, die_at, flip_unseen, once_before, stages
from tests.support import golden, plain_model, weights
from tests.support.trials import digests, is_entry_point


def copy_again(path, copy):
    copy(path, path.with_suffix(".new"))
    path.with_suffix(".new").replace(path)


UNSEEN = {
    "chmod": lambda path: path.chmod(0o600),
    "hard link": lambda path: os.link(path, path.parent.with_name("link")),
    "cp -p": lambda path: copy_again(path, shutil.copy2),
}
HARMLESS = UNSEEN | {"cp": lambda path: copy_again(path, shutil.copy)}


@pytest.mark.parametrize("verify", ["bytes", "none"])
@pytest.mark.parametrize("to", ["hf", "megatron"])
def test_a_rerun_refuses_a_rewritten_source(to, verify, source, out):
    reshard.convert(source, out, to, verify=verify)
    before = digests(out)
    flip_unseen(source / "model.safetensors")
    with pytest.raises(InputError, match=r"other weights; the source has been touched.*--overwrite"):
        reshard.convert(source, out, to, verify=verify)
    assert digests(out) == before
    reshard.convert(source, out, to, overwrite=True)
    assert reshard.verify(source, out).ok


def test_a_rerun_refuses_a_rewritten_adapter(out, tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    reshard.convert(folder / "hf", tmp_path / "adapter", "peft", adapter=folder / "adapter")
    reshard.convert(folder / "hf", out, "hf", adapter=tmp_path / "adapter")
    flip_unseen(tmp_path / "adapter/adapter_model.safetensors", -1)
    with pytest.raises(InputError, match="--adapter has been touched"):
        reshard.convert(folder / "hf", out, "hf", adapter=tmp_path / "adapter")


def test_a_resumed_job_writes_the_rewritten_source(source, out):
    die_at((readback, "read_back"), source, out, "hf", max_shard_size="100kB")
    flip_unseen(source / "model.safetensors")
    assert reshard.convert(source, out, "hf", max_shard_size="100kB").resumed_bytes
    weights.assert_same(out, source)


def test_a_resumed_job_refuses_a_source_that_was_saved_anew(source, out):
    die_at((readback, "read_back"), source, out, "hf")
    plain_model.save(source, **SMALL, seed=1)
    with pytest.raises(InputError, match=r"unfinished.*the source's 'model\.safetensors' has changed"):
        reshard.convert(source, out, "hf")


@pytest.mark.parametrize("replacing", [False, True])
def test_a_source_that_is_rewritten_after_its_last_read_is_not_published(replacing, source, out):
    if replacing:
        reshard.convert(source, out, "nanotron")
    with (
        once_before(readback, "read_back", lambda: flip_unseen(source / "model.safetensors")),
        pytest.raises(InputError, match="changed while it was being read"),
    ):
        reshard.convert(source, out, "hf", overwrite=True)
    assert not any(map(is_entry_point, digests(out)))
    reshard.convert(source, out, "hf", overwrite=True)
    weights.assert_same(out, source)


def test_a_side_file_that_is_rewritten_during_the_job_is_not_published(source, out):
    (source / "merges.txt").write_text("a b")
    with (
        once_before(small_files, "write", lambda: flip_unseen(source / "merges.txt")),
        pytest.raises(InputError, match=r"merges\.txt changed while it was being read"),
    ):
        reshard.convert(source, out, "hf")


@pytest.mark.parametrize("touch", HARMLESS)
def test_the_same_bytes_are_proved_once_and_kept(touch, source, out):
    reshard.convert(source, out, "hf")
    HARMLESS[touch](source / "model.safetensors")
    result = reshard.convert(source, out, "hf")
    assert (result.write_bytes, result.warnings) == (0, [])
    assert result.read_bytes
    assert stages(reshard.convert(source, out, "hf")) == ["Reading back"]


@pytest.mark.parametrize("touch", HARMLESS)
def test_the_same_bytes_cost_a_resumed_job_nothing(touch, source, out):
    die_at((readback, "read_back"), source, out, "hf")
    HARMLESS[touch](source / "model.safetensors")
    assert reshard.convert(source, out, "hf").resumed_bytes == (out / "model.safetensors").stat().st_size


@pytest.mark.parametrize("replacing", [False, True])
@pytest.mark.parametrize("touch", UNSEEN)
def test_the_same_bytes_do_not_stop_a_running_job(touch, replacing, source, out):
    if replacing:
        reshard.convert(source, out, "nanotron")
    with once_before(TargetState, "claim", lambda: UNSEEN[touch](source / "model.safetensors")):
        reshard.convert(source, out, "megatron-legacy", tp=2, overwrite=True)
    assert reshard.verify(source, out).ok
