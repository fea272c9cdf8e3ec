"""Replacements that meet links, other people's files, earlier failures and deaths."""

import json
import shutil

import pytest

import reshard
from reshard.api._forward import ForwardCheck
from reshard.errors import InputError, MismatchError, StorageError
from reshard.gaps import GapError
from reshard.run.checks import readback
from reshard.run.commit import publish
from reshard.run.job.context import Context
from tests.run.changes import FAILED, die
from tests.support import golden, weights
from tests.support.trials import digests

SHARDS = {"to": "hf", "max_shard_size": "100kB"}


@pytest.fixture
def dying(monkeypatch):
    def convert(point, *arguments, **options):
        with monkeypatch.context() as patch, pytest.raises(StorageError, match="Died"):
            patch.setattr(*point, die)
            reshard.convert(*arguments, **options)

    return convert


def relink(link, to):
    link.unlink()
    link.symlink_to(to)


def test_a_swap_is_not_finished_under_a_source_that_uses_the_old_checkpoint(source, out, dying):
    reshard.convert(source, out, "hf")
    dying((publish, "_swap"), source, out, "megatron", overwrite=True)
    relink(source / "model.safetensors", out / "model.safetensors")
    before = digests(out)
    with pytest.raises(InputError, match="would remove that"):
        reshard.convert(source, out, "nanotron", overwrite=True)
    with pytest.raises(InputError, match="through a link"):
        reshard.clean(out)
    assert digests(out) == before


def test_clean_spares_what_the_journals_source_uses(source, out, dying):
    dying((readback, "read_back"), source, out, "hf")
    relink(source / "model.safetensors", out / "model.safetensors")
    before = digests(out)
    with pytest.raises(InputError, match="Put copies in place of the links"):
        reshard.clean(out)
    assert digests(out) == before
    (source / "model.safetensors").unlink()
    shutil.copy(out / "model.safetensors", source)
    reshard.clean(out)
    assert digests(out) == {}


def test_a_source_behind_a_link_within_the_target_is_not_replaced(source, out, tmp_path):
    reshard.convert(source, out, "nanotron")
    view = shutil.copytree(out, tmp_path / "view")
    (out / "model").rename(out / "moved")
    (out / "model").symlink_to("moved")
    shutil.rmtree(view / "model")
    (view / "model").symlink_to(out / "moved")
    before = digests(out)
    with pytest.raises(InputError, match="would remove that"):
        reshard.convert(view, out, "nanotron", dtype="fp16", overwrite=True)
    assert digests(out) == before


@pytest.mark.parametrize("other", ["model", "model_config.json/notes"])
def test_a_file_where_a_folder_must_go_and_the_reverse_are_refused_first(other, source, out):
    reshard.convert(source, out, "hf")
    (out / other).parent.mkdir(exist_ok=True)
    (out / other).write_text("mine")
    before = digests(out)
    with pytest.raises(InputError, match="reshard did not write"):
        reshard.convert(source, out, "nanotron", overwrite=True)
    assert digests(out) == before


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("to", "saved"), [("nanotron", "latest.txt"), ("hf", "checkpoint-5/training_args.bin")])
def test_other_frameworks_runs_are_refused_too(to, saved, overwrite, source, out):
    reshard.convert(source, out, to)
    (out / saved).parent.mkdir(exist_ok=True)
    (out / saved).write_text("5")
    before = digests(out)
    with pytest.raises(InputError, match="A training run has saved"):
        reshard.convert(source, out, to, overwrite=overwrite)
    assert digests(out) == before


def test_a_check_of_bytes_after_none_compares_the_sources_copies(source, out, tmp_path):
    reshard.convert(source, tmp_path / "ranks", "megatron-legacy", tp=2)
    rank = tmp_path / "ranks/iter_0000001/mp_rank_01/model_optim_rng.pt"
    data, norm = rank.read_bytes(), (source / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(norm[:8], "little")
    first, last = json.loads(norm[8:start])["model.norm.weight"]["data_offsets"]
    rank.write_bytes(data.replace(norm[start + first : start + last], bytes(last - first)))
    reshard.convert(tmp_path / "ranks", out, "hf", verify="none")
    with pytest.raises(InputError, match="ranks disagree"):
        reshard.convert(tmp_path / "ranks", out, "hf")


class TestAFailedForwardCheck:
    @pytest.fixture
    def failing(self, monkeypatch):
        def convert(*arguments, **options):
            with monkeypatch.context() as patch, pytest.raises(MismatchError, match="Planted"):
                patch.setattr(Context, "check_forward", lambda run, _: run.outcome.checks.update(forward=FAILED))
                reshard.convert(*arguments, **options)

        return convert

    @pytest.mark.parametrize("way", ["--overwrite", "another reshard's index"])
    def test_it_stays_on_record_while_the_weights_are_the_same(self, way, failing, source, out, monkeypatch):
        reshard.convert(source, out, **SHARDS)
        failing(source, out, **SHARDS)
        if way != "--overwrite":
            monkeypatch.setattr("reshard.version.__version__", "9.0")
            monkeypatch.setattr("reshard.formats.hf.write.json_bytes", lambda index: json.dumps(index).encode())
        options = SHARDS | {"overwrite": way == "--overwrite"}
        before = digests(out)
        with pytest.raises(GapError, match=r"Planted\. Give --accept failed_forward_check"):
            reshard.convert(source, out, **options)
        assert digests(out) == before
        result = reshard.convert(source, out, **options, accept=["failed_forward_check"])
        record = json.loads((out / "reshard.json").read_text())
        assert result.write_bytes
        assert result.accepted == record["accepted"] == ["failed_forward_check"]
        assert record["verify"]["forward"] == FAILED

    @pytest.mark.parametrize("verify", ["bytes", "none"])
    def test_a_plain_rerun_neither_publishes_nor_passes_it(self, verify, failing, source, out):
        failing(source, out, "hf")
        (source / "model.safetensors").chmod(0o600)  # that is no other source
        for published in (False, True):
            with pytest.raises(GapError, match="--accept failed_forward_check"):
                reshard.convert(source, out, "hf", verify=verify)
            assert (out / "config.json").exists() == published
            result = reshard.convert(source, out, "hf", verify=verify, accept=["failed_forward_check"])
            assert result.accepted == json.loads((out / "reshard.json").read_text())["accepted"]
            assert result.accepted == ["failed_forward_check"]

    def test_a_check_that_passes_clears_it(self, failing, source, out, monkeypatch):
        failing(source, out, "hf")
        reshard.convert(source, out, "hf", accept=["failed_forward_check"])
        with monkeypatch.context() as patch:
            patch.setattr("reshard.api._forward.require_forward", lambda asked: None)
            patch.setattr(ForwardCheck, "require_checkable", lambda *arguments, **named: None)
            patch.setattr(ForwardCheck, "run", lambda *arguments: {"ok": True, "world_size": 1})
            reshard.convert(source, out, "hf", verify="forward")
        assert json.loads((out / "reshard.json").read_text())["accepted"] == []
        assert reshard.convert(source, out, "hf").accepted == []

    def test_it_is_not_held_against_other_weights(self, failing, out, tmp_path):
        folder = golden.unpack("nanotron_llama_tp2", tmp_path)
        weights.edit_config(folder / "nanotron", "model_config.json", rope_interleaved=True)
        failing(folder / "nanotron", out, "hf")
        weights.edit_config(folder / "nanotron", "model_config.json", rope_interleaved=False)
        reshard.convert(folder / "nanotron", out, "hf")
        weights.assert_same(out, folder / "hf")
        assert json.loads((out / "reshard.json").read_text())["verify"]["ok"]


@pytest.mark.slow
@pytest.mark.parametrize(("old", "new"), [("megatron", "hf"), ("megatron-legacy", "hf"), ("hf", "nanotron")])
def test_in_a_bucket_the_old_format_stays_until_the_new_one_has_passed(old, new, source, bucket, dying, tmp_path):
    url, options = f"{bucket.url}/out", {"dst_options": bucket.options}
    reshard.convert(source, url, old, **options)
    before = digests((bucket, "out"))
    dying((readback, "read_back"), source, url, new, overwrite=True, **options)
    assert before.items() <= digests((bucket, "out")).items()
    check = reshard.verify(source, url, **options)
    assert (check.ok, check.format) == (True, old)
    assert reshard.convert(source, url, new, overwrite=True, **options).read_bytes == 0
    reshard.convert(source, tmp_path / "fresh", new)
    assert digests((bucket, "out")) == digests(tmp_path / "fresh")
