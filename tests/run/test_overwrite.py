"""--overwrite and `clean` never cost a checkpoint."""

import itertools
import shutil

import pytest

import reshard
from reshard.errors import InputError, StorageError
from reshard.run.checks import readback
from reshard.run.commit import publish
from reshard.run.commit.journal import Claim
from reshard.storage.local import LocalStore
from tests.run.changes import die, visible
from tests.support import plain_model, weights
from tests.support.trials import digests

TRACKER = "latest_checkpointed_iteration.txt"


def too_large_for_fp16(source):
    return weights.edit(source, lambda tensors: tensors["model.norm.weight"].fill_(1e6))


@pytest.mark.parametrize("way", ["file link", "link to a link", "--like"])
def test_a_file_that_the_source_uses_is_never_removed(way, source, tmp_path):
    out, view = tmp_path / "out", shutil.copytree(source, tmp_path / "view")
    reshard.convert(source, out, "hf")
    if way != "--like":
        (view / "model.safetensors").unlink()
        (view / "model.safetensors").symlink_to("../out/model.safetensors")
    if way == "link to a link":
        (out / "model.safetensors").rename(tmp_path / "blob")
        (out / "model.safetensors").symlink_to(tmp_path / "blob")
    before = digests(out)
    with pytest.raises(InputError, match="Replacing the target would remove that"):
        reshard.convert(view, out, "hf", dtype="fp16", overwrite=True, like=out if way == "--like" else None)
    assert digests(out) == before


def test_a_refusal_in_mid_job_leaves_the_old_checkpoint_and_so_does_clean(source, tmp_path):
    out = tmp_path / "out"
    reshard.convert(too_large_for_fp16(source), out, "hf")
    before = digests(out)
    with pytest.raises(InputError, match="too large for fp16"):
        reshard.convert(source, out, "hf", dtype="fp16", overwrite=True)
    assert visible(out) == before
    assert reshard.verify(source, out).ok
    reshard.clean(out)
    assert digests(out) == before


def test_an_interrupted_replacement_continues(tmp_path, monkeypatch):
    source, out = plain_model.save(tmp_path / "in", hidden=128, ffn=2048), tmp_path / "out"
    options = {"to": "megatron-legacy", "tp": 2, "memory_per_worker": "16MiB"}
    reshard.convert(source, out, "megatron-legacy")
    before = digests(out)
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(readback, "read_back", die)
        reshard.convert(source, out, **options, overwrite=True)
    assert visible(out) == before
    assert reshard.convert(source, out, **options, overwrite=True).read_bytes == 0
    reshard.convert(source, tmp_path / "fresh", **options)
    assert digests(out) == digests(tmp_path / "fresh")
    assert not (out / ".reshard").exists()


def test_whenever_a_replacement_dies_clean_leaves_one_whole_checkpoint(source, tmp_path, monkeypatch):
    out, new = tmp_path / "out", {"to": "hf", "dtype": "fp32", "max_shard_size": "200kB", "overwrite": True}
    reshard.convert(source, tmp_path / "new", **new)
    reshard.convert(source, tmp_path / "old", "hf")
    whole, seen = {name: digests(tmp_path / name) for name in ("old", "new")}, set()

    def failing(real):
        return lambda *arguments: die() if next(calls) >= step else real(*arguments)

    for step in itertools.count(1):  # noqa: B007
        shutil.rmtree(out, ignore_errors=True)
        shutil.copytree(tmp_path / "old", out)
        calls = itertools.count()
        with monkeypatch.context() as patch:
            for name in ("put", "create", "rename", "delete"):
                patch.setattr(LocalStore, name, failing(getattr(LocalStore, name)))
            try:
                reshard.convert(source, out, **new)
                break
            except StorageError:
                pass
        if digests(out).keys() - visible(out).keys():
            reshard.clean(out)
        [name] = [name for name, files in whole.items() if digests(out) == files]
        seen.add(name)
    assert seen == {"old", "new"}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("saved", [True, False])
def test_a_run_that_has_trained_on_is_refused_and_its_tracker_stays(overwrite, saved, source, tmp_path):
    run = tmp_path / "run"
    reshard.convert(source, run, "megatron-legacy")
    if saved:  # or its saves were moved away
        shutil.copytree(run / "iter_0000001/mp_rank_00", run / "iter_0000005/mp_rank_00")
    (run / TRACKER).write_text("5")
    before = digests(run)
    with pytest.raises(InputError, match="A training run has saved"):
        reshard.convert(source, run, "megatron-legacy", overwrite=overwrite)
    assert digests(run) == before


def test_a_run_that_has_saved_only_under_non_persistent_is_refused(source, tmp_path):
    run = tmp_path / "run"
    reshard.convert(source, run, "megatron-legacy")
    shutil.copytree(run / "iter_0000001", run / "non_persistent/iter_0000005")
    with pytest.raises(InputError, match="A training run has saved"):
        reshard.convert(source, run, "megatron-legacy", overwrite=True)


def test_a_run_that_saves_while_its_folder_is_being_replaced_is_left_alone(source, tmp_path, monkeypatch):
    def train(*arguments):
        (run / TRACKER).write_text("5")
        return real(*arguments)

    run, real = tmp_path / "run", readback.read_back
    reshard.convert(source, run, "megatron")
    monkeypatch.setattr(readback, "read_back", train)
    with pytest.raises(InputError, match="A training run has saved"):
        reshard.convert(source, run, "megatron", tp=2, overwrite=True)
    reshard.clean(run)
    assert (run / TRACKER).read_text() == "5"
    assert reshard.inspect(run, iteration=1).layout["tp"] == 1


def test_a_folder_that_is_linked_elsewhere_is_refused_with_nothing_changed(source, tmp_path):
    out = tmp_path / "out"
    reshard.convert(source, out, "megatron")
    (out / "iter_0000001").rename(tmp_path / "moved")
    (out / "iter_0000001").symlink_to(tmp_path / "moved")
    with pytest.raises(InputError, match="behind a link"):
        reshard.convert(source, out, "megatron", tp=2, overwrite=True)
    with pytest.raises(InputError, match="finished checkpoint"):
        reshard.clean(out)
    assert reshard.verify(source, out).ok


@pytest.mark.slow
class TestInABucket:
    @pytest.fixture
    def convert(self, source, bucket):
        return lambda to, **options: reshard.convert(
            source, f"{bucket.url}/out", to, dst_options=bucket.options, overwrite=True, **options
        )

    def test_the_old_checkpoint_stays_where_the_new_weights_have_other_names(
        self, convert, source, bucket, tmp_path, monkeypatch
    ):
        convert("hf")
        before = digests((bucket, "out"))
        with monkeypatch.context() as patch, pytest.raises(StorageError):
            patch.setattr(readback, "read_back", die)
            convert("megatron")
        assert before.items() <= digests((bucket, "out")).items()
        assert reshard.verify(source, f"{bucket.url}/out", dst_options=bucket.options).format == "hf"
        result = convert("megatron")
        assert (result.read_bytes, result.warnings) == (0, [])
        reshard.convert(source, tmp_path / "fresh", "megatron")
        assert digests((bucket, "out")) == digests(tmp_path / "fresh")

    def test_a_nanotron_checkpoint_opens_while_shards_wait_beside_it(self, convert, bucket, monkeypatch):
        convert("nanotron")
        monkeypatch.setattr(readback, "read_back", die)
        with pytest.raises(StorageError):
            convert("hf", max_shard_size="100kB")
        assert reshard.inspect(f"{bucket.url}/out", src_options=bucket.options).format == "nanotron"

    def test_otherwise_every_refusal_comes_first_and_the_loss_is_said(self, convert, source, bucket):
        too_large_for_fp16(source)
        convert("hf")
        before = digests((bucket, "out"))
        with pytest.raises(InputError, match="too large for fp16"):
            convert("hf", dtype="fp16")
        assert digests((bucket, "out")) == before
        assert "goes first" in convert("hf", dtype="fp32").warnings[-1]

    @pytest.mark.parametrize("point", [(publish, "give_up_old"), (Claim, "check")])
    def test_clean_spares_an_old_checkpoint_that_has_not_gone_yet(self, point, convert, bucket, monkeypatch):
        convert("hf")
        before = digests((bucket, "out"))
        with monkeypatch.context() as patch, pytest.raises(StorageError):
            patch.setattr(*point, die)
            convert("hf", dtype="fp32")
        reshard.clean(f"{bucket.url}/out", dst_options=bucket.options)
        assert digests((bucket, "out")) == before

    def test_a_source_reached_by_another_endpoint_name_is_still_the_target(self, convert, bucket):
        convert("hf")
        other = bucket.options | {"endpoint_url": bucket.options["endpoint_url"].replace("127.0.0.1", "localhost")}
        url = f"{bucket.url}/out"
        with pytest.raises(InputError, match="would remove that"):
            reshard.convert(url, url, "hf", dtype="fp32", overwrite=True, src_options=other, dst_options=bucket.options)
