"""The journal's rules, on a local disk, with jobs stopped or overtaken at chosen points."""

import errno
import itertools
import json
import os
import shutil
import zlib

import pytest

import reshard
from reshard.errors import InputError, MismatchError, StorageError
from reshard.run.checks import readback
from reshard.run.commit import publish
from reshard.run.commit.journal import Claim
from reshard.run.commit.state import TargetState
from reshard.storage.local import LocalStore
from tests.run.changes import once_before
from tests.support import plain_model
from tests.support.trials import digests, is_entry_point

OPTIONS = {"to": "megatron-legacy", "tp": 2, "memory_per_worker": "16MiB", "executor": "local", "workers": 1}
SIZES = {"hidden": 128, "ffn": 2048, "layers": 4}


class Job:
    def __init__(self, folder):
        self.source, self.target = plain_model.save(folder / "source", **SIZES), folder / "out"
        reshard.convert(self.source, folder / "reference", **OPTIONS)
        self.reference = digests(folder / "reference")

    def run(self, **changes):
        return reshard.convert(self.source, self.target, **OPTIONS | changes)

    def interrupt(self, parts=6, **changes):
        """Run until the disk fills up."""
        real, calls = LocalStore.write_part, itertools.count()

        def write_part(store, *arguments):
            if next(calls) >= parts:
                raise StorageError("Full.")
            return real(store, *arguments)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(StorageError, match="Full"):
            patch.setattr(LocalStore, "write_part", write_part)
            self.run(**changes)

    def finishes(self, **changes):
        result = self.run(**changes)
        assert digests(self.target) == self.reference
        return result

    def looks_finished(self):
        return any(map(is_entry_point, digests(self.target)))

    def journal(self, pattern):
        return sorted((self.target / ".reshard").glob(pattern))


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def fail():
    raise StorageError("Died.")


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_rerun_does_only_what_is_left_and_then_nothing(job, overwrite):
    job.interrupt()
    assert not job.looks_finished()
    second, third = job.finishes(workers=3, overwrite=overwrite), job.finishes()
    assert second.resumed_bytes > 1 << 20
    assert second.read_bytes < (job.source / "model.safetensors").stat().st_size - (1 << 20)
    assert (third.read_bytes, third.write_bytes, third.resumed_bytes) == (
        0,
        0,
        second.resumed_bytes + second.write_bytes,
    )


def test_units_that_two_logs_both_count_are_counted_once(job):
    job.interrupt()
    logs = job.journal("log-*")
    entries = [entry for log in logs for entry in json.loads(log.read_text()) if "units" in entry]
    both = entries[0] | {"units": [entries[0]["units"][0], entries[1]["units"][0]], "digests": [{"embed": 1}, {}]}
    data = json.dumps([both]).encode()
    logs[-1].with_name(f"{logs[-1].name.rsplit('-', 2)[0]}-99999999-{zlib.crc32(data):08x}.json").write_bytes(data)
    assert job.finishes().resumed_bytes


def test_work_done_without_digests_is_kept_and_still_checked(job):
    job.interrupt(verify="none")
    result = job.finishes()
    assert result.resumed_bytes > 0
    assert result.verify["ok"]


def test_what_changed_is_named_and_nothing_is_touched(job, tmp_path):
    job.interrupt()
    before = digests(job.target)
    with pytest.raises(InputError, match="--tp has changed from 2 to 4"):
        job.run(tp=4)
    with pytest.raises(InputError, match=r"the source has changed from .* to .*copy"):
        reshard.convert(shutil.copytree(job.source, tmp_path / "copy"), job.target, **OPTIONS)
    (job.source / "tokenizer.json").write_text("[]")
    with pytest.raises(InputError, match=r"tokenizer\.json' would be different"):
        job.run()
    plain_model.save(job.source, **SIZES, seed=1)
    with pytest.raises(InputError, match=r"the source's 'model\.safetensors' has changed"):
        job.run()
    assert digests(job.target) == before


def test_another_version_keeps_the_parts_that_it_can_prove_and_redoes_the_rest(job, monkeypatch):
    job.interrupt()
    with next(job.target.rglob("*.reshard-draft")).open("r+b") as draft:
        draft.seek(1000)
        draft.write(b"wrong")
    monkeypatch.setattr("reshard.version.__version__", "9.0")
    result = job.run(verify="none")
    assert digests(job.target) | {"reshard.json": ""} == job.reference | {"reshard.json": ""}
    assert 1 << 20 < result.resumed_bytes < result.write_bytes + result.resumed_bytes - (1 << 20)


def test_overwrite_removes_an_unfinished_conversion_and_no_more(job):
    job.interrupt(tp=4)
    (job.target / "notes.txt").write_text("mine")
    job.run(overwrite=True)
    assert (job.target / "notes.txt").read_text() == "mine"
    assert {name: value for name, value in digests(job.target).items() if name != "notes.txt"} == job.reference


@pytest.mark.parametrize(("owner", "name"), [(LocalStore, "begin"), (readback, "read_back")])
def test_a_source_overwritten_in_mid_job_stops_it(job, owner, name):
    def overwrite():
        plain_model.save(job.source, **SIZES, seed=1)

    with once_before(owner, name, overwrite), pytest.raises(InputError, match="changed while it was being read"):
        job.run()
    assert not job.looks_finished()


def test_a_lost_upload_costs_only_its_own_file(job):
    with once_before(readback, "read_back", fail), pytest.raises(StorageError):
        job.run()
    first, second = sorted(job.target.rglob("*.pt"))
    first.unlink()
    assert job.finishes().resumed_bytes == second.stat().st_size


def test_an_upload_lost_in_mid_job_is_redone_by_the_next(job):
    def lose():
        next(job.target.rglob("*.reshard-draft")).unlink()

    with once_before(LocalStore, "write_part", lose), pytest.raises(StorageError, match="Run the same command"):
        job.run()
    job.finishes()


def test_bytes_damaged_between_runs_are_caught_and_then_written_again(job):
    with once_before(readback, "read_back", fail), pytest.raises(StorageError):
        job.run()
    with next(job.target.rglob("*.pt")).open("r+b") as file:
        file.seek(1 << 20)
        file.write(bytes(4096))
    with pytest.raises(MismatchError):
        job.run()
    assert not job.looks_finished()
    assert job.finishes().resumed_bytes == 0


def test_a_finished_target_that_was_cut_short_is_not_a_success(job):
    job.run()
    os.truncate(next(job.target.rglob("*.pt")), 100)
    with pytest.raises(InputError, match=r"model_optim_rng\.pt' has been removed or changed"):
        job.run()
    job.finishes(overwrite=True)


def test_a_damaged_log_is_not_believed(job):
    job.interrupt()
    damaged = 0
    for log in job.journal("log-*"):
        entries = json.loads(log.read_text())
        for entry in entries:
            if "units" in entry:
                entry["digests"][0] = dict.fromkeys(entry["digests"][0], 1)
                log.write_text(json.dumps(entries))
                damaged += 1
    assert damaged
    assert job.finishes().resumed_bytes == 0


@pytest.mark.parametrize(
    ("change", "says"),
    [
        ({"format_version": 99}, "Upgrade reshard"),
        ({"files": None}, "is damaged"),
        ({"files": ["../precious"]}, "outside the checkpoint"),
        ({"multipart": ["/precious"]}, "outside the checkpoint"),
        ({"files": ["link/precious"], "identity": {}}, "behind a link"),
    ],
)
def test_a_claim_is_only_text(job, tmp_path, change, says):
    job.interrupt()
    (outside := tmp_path / "outside").mkdir()
    (job.target / "link").symlink_to(outside)
    for folder in (tmp_path, outside):
        (folder / "precious").write_text("mine")
    [claim] = job.journal("claim-*")
    claim.write_text(json.dumps(json.loads(claim.read_text()) | change))
    for command in (lambda: job.run(overwrite=True), lambda: reshard.clean(job.target)):
        with pytest.raises(InputError, match=says):
            command()
    assert (tmp_path / "precious").exists()
    assert (outside / "precious").exists()


def test_of_two_jobs_that_start_together_one_stops(job):
    with once_before(TargetState, "claim", job.interrupt), pytest.raises(StorageError, match="Another job"):
        job.run(tp=4)
    assert job.finishes().resumed_bytes > 0


def test_a_job_that_was_slow_to_claim_leaves_a_finished_target_alone(job):
    with once_before(TargetState, "claim", job.run), pytest.raises(StorageError, match="Another job"):
        job.run(tp=4)
    assert digests(job.target) == job.reference


@pytest.mark.parametrize("point", [(LocalStore, "begin"), (readback, "read_back"), (Claim, "amend_unchecked")])
def test_a_superseded_job_cannot_publish(job, point):
    with once_before(*point, lambda: job.interrupt(overwrite=True)), pytest.raises(StorageError, match="Another job"):
        job.run(tp=4)
    assert not job.looks_finished()
    job.finishes()


@pytest.mark.parametrize("point", [(LocalStore, "begin"), (LocalStore, "finish"), (Claim, "amend_unchecked")])
def test_a_job_that_wakes_after_its_successor_finished_changes_nothing(job, point):
    with once_before(*point, lambda: job.run(overwrite=True)), pytest.raises(StorageError, match="Another job"):
        job.run(tp=4)
    assert digests(job.target) == job.reference


@pytest.mark.parametrize("successor", ["convert", "clean"])
def test_a_file_that_a_superseded_job_finishes_during_the_takeover_goes_too(job, successor):
    job.interrupt(tp=4)
    store = LocalStore(str(job.target))
    path, upload = max(store.interrupted_writes())
    with once_before(publish, "abort_uploads", lambda: store.finish(path, upload, [])):
        job.run(overwrite=True, verify="none") if successor == "convert" else reshard.clean(job.target)
    assert "mp_rank_03" in path
    assert digests(job.target).keys() == (job.reference.keys() if successor == "convert" else set())


def test_a_takeover_between_the_last_check_and_the_seal_wins(job):
    def race():
        with once_before(LocalStore, "create", lambda: job.interrupt(overwrite=True)):
            yield

    racing = race()
    sealing = once_before(Claim, "amend_unchecked", lambda: next(racing))
    with sealing, pytest.raises(StorageError, match="Another job"):
        job.run(tp=4)
    racing.close()
    assert not job.looks_finished()


def test_clean_removes_what_was_recorded_and_stops_the_job(job):
    def clean():
        (job.target / "iter_0000001/notes.txt").write_text("mine")
        assert reshard.clean(job.target).removed_files == 4

    with once_before(readback, "read_back", clean), pytest.raises(StorageError, match="cleaned"):
        job.run()
    assert list(digests(job.target)) == ["iter_0000001/notes.txt"]
    with pytest.raises(InputError, match="no unfinished conversion"):
        reshard.clean(job.target)


def test_clean_never_removes_a_published_checkpoint(job):
    with once_before(Claim, "release", fail), pytest.raises(StorageError):
        job.run()
    assert reshard.clean(job.target).removed_files == 0
    with pytest.raises(InputError, match="finished checkpoint"):
        reshard.clean(job.target)
    assert digests(job.target) == job.reference


def test_a_full_disk_names_the_side_and_the_path(job, monkeypatch):
    def pwrite(file, data, offset):
        if len(data[0]) > 100_000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(file, data, offset)

    real = os.pwritev
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", pwrite)
        with pytest.raises(StorageError, match=r"the target .*model_optim_rng\.pt: No space left on device\. Free"):
            job.run()
    job.finishes()


def test_every_file_and_its_folder_is_synced_before_the_tracker_appears(job, monkeypatch):
    dirty, checked = set(), []

    def spy(name, note):
        real = getattr(os, name)
        monkeypatch.setattr(os, name, lambda *arguments: (note(*arguments), real(*arguments))[1])

    def renaming(old, new):
        if is_entry_point(os.path.relpath(new, job.target)):
            checked.append(set(dirty))
        dirty.add(os.stat(os.path.dirname(new)).st_ino)

    spy("pwritev", lambda file, *_: dirty.add(os.fstat(file).st_ino))
    spy("replace", renaming)
    for name in ("fsync", "fdatasync"):
        spy(name, lambda file: dirty.discard(os.fstat(file).st_ino))
    job.run()
    assert checked == [set()]
