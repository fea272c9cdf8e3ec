"""A published checkpoint goes only with --overwrite, and weights that someone has changed only with --accept too."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
import transformers

import reshard
from reshard.containers import safetensors
from reshard.edits.optimizer import read_state
from reshard.errors import InputError, MismatchError
from reshard.gaps import GapError
from reshard.run import old_weights
from reshard.run.checks import readback
from reshard.run.commit import publish
from reshard.sources.detect import open_checkpoint
from reshard.storage import open_store
from reshard.storage.local import LocalStore
from tests.run.changes import SMALL, die_at, flip_unseen, once_before, record, stages, visible
from tests.support import golden, plain_model, weights
from tests.support.trials import digests

ACCEPT = {"overwrite": True, "accept": ["changed_weights"]}
WIDER = {"to": "hf", "dtype": "fp32"}
FORMATS = ["hf", "megatron", "megatron-legacy", "nanotron"]


def change_a_weight(folder):
    files = [path for path in folder.rglob("*") if path.suffix in (".safetensors", ".distcp", ".pt")]
    flip_unseen(max(files, key=lambda path: path.stat().st_size))


@contextlib.contextmanager
def an_older_release():
    """One that wrote other bytes in its files of weights."""
    real = safetensors.header_bytes
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("reshard.version.__version__", "0.0")
        patch.setattr(safetensors, "header_bytes", lambda arrays, notes: real(arrays, notes | {"by": "0.0"}))
        yield


def require_accept(source, out, **options):
    """--overwrite alone changes nothing. With the accept, the target is what a new one would be."""
    before = digests(out)
    with pytest.raises(GapError, match=r"are lost.*--accept changed_weights"):
        reshard.convert(source, out, **options, overwrite=True)
    assert digests(out) == before
    assert reshard.convert(source, out, **options, **ACCEPT).accepted == ["changed_weights"]
    assert record(out)["accepted"] == ["changed_weights"]
    reshard.convert(source, out.with_name("fresh"), **options)
    assert digests(out) | {"reshard.json": ""} == digests(out.with_name("fresh")) | {"reshard.json": ""}


@pytest.mark.parametrize("verify", ["bytes", "none"])
@pytest.mark.parametrize("to", FORMATS)
def test_one_changed_bit_needs_the_accept(to, verify, source, out):
    reshard.convert(source, out, to, verify=verify)
    change_a_weight(out)
    require_accept(source, out, to="hf", dtype="fp32")


@pytest.mark.parametrize(
    ("ours", "theirs", "dtype"),
    [
        ("1GB", "1GB", torch.bfloat16),
        ("1GB", "1GB", torch.float32),
        ("1GB", "100kB", torch.bfloat16),
        ("100kB", "1GB", torch.bfloat16),
        ("100kB", "200kB", torch.bfloat16),
    ],
)
def test_a_model_that_transformers_has_saved_there_since_needs_the_accept(ours, theirs, dtype, source, out):
    options = {"to": "hf", "max_shard_size": ours}
    reshard.convert(source, out, **options)
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
    model.lm_head.weight.data.mul_(2)
    model.save_pretrained(out, max_shard_size=theirs.upper())
    (out / "generation_config.json").unlink()  # it is not ours, so it would stay
    with pytest.raises(InputError, match=r"lost.*training.*--accept changed_weights"):
        reshard.convert(source, out, **options, accept=["changed_weights"])
    require_accept(source, out, **options)


def test_a_file_that_is_no_save_of_the_model_stays(source, out):
    reshard.convert(source, out, "hf")
    shutil.copy(out / "model.safetensors", out / "model-best.safetensors")
    change_a_weight(out)
    reshard.convert(source, out, "hf", **ACCEPT)
    assert (out / "model-best.safetensors").exists()


@pytest.mark.parametrize("verify", ["bytes", "none"])
def test_an_adapter_is_known_without_its_base(verify, source, out, tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    reshard.convert(folder / "hf", out, "peft", adapter=folder / "adapter", verify=verify)
    copy = shutil.copytree(out, tmp_path / "copy")
    assert reshard.convert(source, copy, "hf", overwrite=True).accepted == []
    change_a_weight(out)
    require_accept(source, out, to="hf")


def test_optimizer_state_counts(source, out, tmp_path):
    run = golden.unpack("v021_llama_tp2dp2_optim_dp_reshardable", tmp_path) / "torch_dist"
    reshard.convert(run, out, "megatron")
    copy = shutil.copytree(out, tmp_path / "copy")
    assert reshard.convert(source, copy, "hf", overwrite=True).accepted == []
    written = open_checkpoint(open_store(out))
    moment = next(tensor.main for name, tensor in read_state(written).tensors.items() if "exp_avg" in name)
    blob = moment.parts[0].blob
    flip_unseen(Path(written.store.name(blob.path)), blob.offset + blob.length // 2)
    require_accept(source, out, to="hf")


@pytest.mark.parametrize("verify", ["bytes", "none"])
@pytest.mark.parametrize("to", FORMATS)
def test_a_copy_is_read_and_is_no_change(to, verify, source, out, tmp_path):
    reshard.convert(source, out, to, verify=verify)
    copy = shutil.copytree(out, tmp_path / "copy")
    result = reshard.convert(source, copy, "hf", dtype="fp32", **ACCEPT)
    assert result.accepted == []
    assert old_weights.LABEL in stages(result)


@pytest.mark.parametrize("verify", ["bytes", "none"])
def test_an_untouched_target_is_not_read(verify, source, out, tmp_path):
    reshard.convert(source, out, "hf", verify=verify)
    if open_store(out).annotation("reshard.json") is None:
        pytest.skip("this filesystem has no extended attributes")
    other = plain_model.save(tmp_path / "other", **SMALL, seed=1)
    for again in (other, source):  # the second replaces one that was renamed into place
        assert old_weights.LABEL not in stages(reshard.convert(again, out, "hf", verify=verify, overwrite=True))
    reshard.convert(source, out, "hf")  # which may write reshard.json anew
    assert old_weights.LABEL not in stages(reshard.convert(other, out, "hf", overwrite=True))


def test_a_disk_without_extended_attributes_still_knows_weights_that_have_no_digests(source, out, monkeypatch):
    monkeypatch.setattr(LocalStore, "annotate", lambda *arguments: None)
    for seed in range(3):
        reshard.convert(plain_model.save(source, **SMALL, seed=seed), out, "hf", verify="none", overwrite=True)
    change_a_weight(out)
    require_accept(source, out, to="hf")


def test_weights_that_nothing_vouches_for_need_the_accept(source, out, tmp_path):
    reshard.convert(source, tmp_path / "first", "hf", verify="none")
    shutil.copytree(tmp_path / "first", out)
    other = plain_model.save(tmp_path / "other", **SMALL, seed=1)
    with pytest.raises(GapError, match=r"may have changed.*no digests"):
        reshard.convert(other, out, "hf", overwrite=True)


@pytest.mark.parametrize("changed", [False, True])
def test_with_a_shard_gone_the_others_decide(changed, source, out):
    options = {"to": "hf", "max_shard_size": "100kB"}
    reshard.convert(source, out, **options)
    min(out.glob("*.safetensors")).unlink()
    if changed:
        change_a_weight(out)
        require_accept(source, out, **options)
    else:
        assert reshard.convert(source, out, **options, overwrite=True).accepted == []


@pytest.mark.parametrize("verify", ["bytes", "none"])
def test_an_upgrade_does_not_bring_changed_weights_up_to_date(verify, source, out, monkeypatch):
    reshard.convert(source, out, "hf", verify=verify)
    change_a_weight(out)
    before = digests(out)["model.safetensors"]
    monkeypatch.setattr("reshard.version.__version__", "9.0")
    with pytest.raises(
        MismatchError if verify == "bytes" else InputError, match="--overwrite --accept changed_weights"
    ):
        reshard.convert(source, out, "hf", accept=["changed_weights"])
    assert digests(out)["model.safetensors"] == before


class TestWhileItIsBeingReplaced:
    def test_a_change_during_the_job_stops_it(self, source, out):
        reshard.convert(source, out, "hf")
        with (
            once_before(readback, "read_back", lambda: flip_unseen(out / "model.safetensors")),
            pytest.raises(InputError, match="while this job ran"),
        ):
            reshard.convert(source, out, **WIDER, overwrite=True)
        with pytest.raises(GapError):
            reshard.convert(source, out, **WIDER, overwrite=True)
        assert reshard.convert(source, out, **WIDER, **ACCEPT).read_bytes == 0

    def test_whenever_it_dies_over_a_model_that_was_saved_again_one_of_the_two_stays(self, source, out, tmp_path):
        reshard.convert(source, tmp_path / "new", **WIDER)
        reshard.convert(source, tmp_path / "shards", "hf", max_shard_size="100kB")
        reshard.convert(source, out, "hf")
        for path in (tmp_path / "shards").glob("model*"):
            shutil.copy(path, out)
        old = digests(out)
        die_at((readback, "read_back"), source, out, **WIDER, **ACCEPT)
        with pytest.raises(GapError, match="saved again"):
            reshard.convert(source, out, **WIDER, overwrite=True)
        reshard.clean(out)
        assert digests(out) == old
        die_at((LocalStore, "rename"), source, out, **WIDER, **ACCEPT)
        reshard.clean(out)
        assert digests(out) | {"reshard.json": ""} == digests(tmp_path / "new") | {"reshard.json": ""}

    @pytest.mark.parametrize("point", [(readback, "read_back"), (publish, "_swap")])
    def test_a_change_after_its_death_is_kept_by_a_rerun_and_by_clean(self, point, source, out):
        reshard.convert(source, out, "hf")
        die_at(point, source, out, **WIDER, overwrite=True)
        flip_unseen(out / "model.safetensors")
        before = visible(out)
        for overwrite in (False, True):
            with pytest.raises(InputError, match="--accept changed_weights"):
                reshard.convert(source, out, **WIDER, overwrite=overwrite)
        reshard.clean(out)
        assert digests(out) == before


class TestAfterAnUpgrade:
    @pytest.fixture
    def run(self, source, out, tmp_path, monkeypatch):
        reshard.convert(source, tmp_path / "run", "megatron")
        reshard.convert(tmp_path / "run", out, "hf", like=source)
        monkeypatch.setattr("reshard.version.__version__", "9.0")
        return tmp_path / "run"

    @pytest.mark.parametrize("change", ["config", "side file"])
    def test_another_like_is_refused(self, change, run, source, out, tmp_path):
        like = shutil.copytree(source, tmp_path / "like")
        if change == "config":
            weights.edit_config(like, eos_token_id=7)
        else:
            (like / "chat_template.jinja").write_text("{{ messages }}")
        before = digests(out)
        with pytest.raises(InputError, match=r"a side file has changed.*--overwrite"):
            reshard.convert(run, out, "hf", like=like)
        assert digests(out) == before

    def test_the_same_like_is_accepted(self, run, source, out):
        assert reshard.convert(run, out, "hf", like=source).write_bytes == 0


@pytest.mark.parametrize("like", [False, True])
def test_weights_that_come_out_otherwise_are_replaced_unless_like_may_be_why(like, source, out):
    options = {"to": "hf", "like": source if like else None}
    with an_older_release():
        reshard.convert(source, out, **options)
    before = digests(out)
    if like:
        with pytest.raises(InputError, match=r"--like may have changed.*--overwrite"):
            reshard.convert(source, out, **options)
    else:
        assert "brought up to date" in reshard.convert(source, out, **options).warnings[-1]
    assert (digests(out) == before) == like


@pytest.mark.slow
class TestInABucket:
    @pytest.fixture
    def convert(self, source, bucket):
        return lambda source=source, **options: reshard.convert(
            source, f"{bucket.url}/out", "hf", dst_options=bucket.options, **options
        )

    @pytest.mark.parametrize("verify", ["bytes", "none"])
    def test_changed_weights_need_the_accept(self, verify, convert, bucket, tmp_path):
        other = plain_model.save(tmp_path / "other", **SMALL, seed=1)
        convert(other, verify=verify)
        assert convert(verify=verify, overwrite=True).accepted == []
        trained = (other / "model.safetensors").read_bytes()
        bucket.client.put_object(Bucket=bucket.name, Key="out/model.safetensors", Body=trained)
        before = digests((bucket, "out"))
        with pytest.raises(GapError, match="--accept changed_weights"):
            convert(overwrite=True)
        assert digests((bucket, "out")) == before
        assert convert(**ACCEPT).accepted == ["changed_weights"]

    def test_an_upgrade_never_deletes_the_checkpoint_first(self, convert, bucket):
        with an_older_release():
            convert()
        before = digests((bucket, "out"))
        with pytest.raises(InputError, match=r"deleted first.*--overwrite"):
            convert()
        assert digests((bucket, "out")) == before
        assert convert(overwrite=True).accepted == []
