"""Shared disks fail for a moment, and a job outlasts that."""

import errno
import os

import pytest

import reshard
from reshard.errors import StorageError
from reshard.storage import open_store
from tests.support import plain_model
from tests.support.trials import digests

CALLS = ["preadv", "pwritev", "fsync", "fdatasync", "replace", "link", "ftruncate", "scandir", "open"]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr("reshard.storage.retry.RetryPolicy._pause", lambda *arguments: None)


def failing(monkeypatch, name, number, fails, after=False):
    """Make os.`name` raise whenever `fails` says so, before or after it has its effect. Gives the faults so far."""
    real, faults = getattr(os, name), []

    def call(*arguments, **keywords):
        if not fails(arguments):
            return real(*arguments, **keywords)
        if after:
            real(*arguments, **keywords)
        faults.append(arguments)
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, name, call)
    return faults


def every(count):
    calls = []
    return lambda arguments: calls.append(None) or len(calls) % count == 1


@pytest.mark.parametrize(
    ("name", "after"), [*((name, False) for name in CALLS), ("replace", True), ("link", True), ("pwritev", True)]
)
def test_a_job_outlasts_faults_that_pass(name, after, tmp_path, monkeypatch):
    source = plain_model.save(tmp_path / "hf", hidden=64, layers=2)
    options = {"to": "megatron-legacy", "memory_per_worker": "16MiB", "overwrite": True, "workers": 1}
    reshard.convert(source, tmp_path / "calm", **options)
    reshard.convert(source, tmp_path / "out", **options, tp=2)  # so that the next job stages its files, and renames
    with monkeypatch.context() as patch:
        faults = failing(patch, name, errno.ESTALE, every(50 if name == "scandir" else 7), after)
        assert reshard.convert(source, tmp_path / "out", **options).verify["ok"]
    assert faults
    assert digests(tmp_path / "out") == digests(tmp_path / "calm")


@pytest.mark.parametrize("number", [errno.ESTALE, errno.EIO, errno.ETIMEDOUT, errno.ESHUTDOWN])
def test_a_fault_that_lasts_names_the_disk_and_the_file(number, tmp_path, monkeypatch):
    faults = failing(monkeypatch, "pwritev", number, bool)
    with pytest.raises(StorageError, match=r"on trying to write file \(tried 10 times\)\. Check the disk"):
        open_store(tmp_path).put("file", b"data")
    assert len(faults) == 10 and not list(tmp_path.iterdir())


def test_a_denial_is_final(tmp_path, monkeypatch):
    faults = failing(monkeypatch, "pwritev", errno.EACCES, bool)
    with pytest.raises(StorageError, match="permissions"):
        open_store(tmp_path).put("file", b"data")
    assert len(faults) == 1


def test_a_link_does_not_take_the_place_of_a_folder_in_a_listing(tmp_path):
    """Each folder links into the other, so that the order in which the disk lists them cannot matter."""
    for name, other in (("a", "b"), ("b", "a")):
        (tmp_path / "run" / name).mkdir(parents=True)
        (tmp_path / "run" / name / "weights").touch()
        (tmp_path / "run" / name / "other").symlink_to(f"../{other}")
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/linked").touch()
    (tmp_path / "outside/back").symlink_to("../run")
    (tmp_path / "run/a/out").symlink_to("../../outside")
    assert set(open_store(tmp_path / "run").files()) == {"a/weights", "b/weights", "a/out/linked"}
