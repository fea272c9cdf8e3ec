"""A claim's checks, with a successor's requests placed between its own."""

import time

import pytest

from reshard.run.commit.journal import Claimed, SupersededError, listed
from reshard.run.commit.state import TargetState
from reshard.storage.local import LocalStore

JOB = Claimed({"job": 1}, [], [])


@pytest.fixture
def target(tmp_path):
    return LocalStore(str(tmp_path))


def take_over(target):
    claim, _ = TargetState.at(target).claim(JOB)
    return claim


@pytest.mark.parametrize("first_read", ["claim-000001.json", "claim-000002.json"])
def test_a_successor_that_ends_between_the_two_reads_of_a_check_is_noticed(first_read, target, monkeypatch):
    claim = take_over(target)
    successor = take_over(target)
    seen = {f".reshard/{first_read}": target.get(f".reshard/{first_read}")}
    successor.release()
    monkeypatch.setattr(target, "get", seen.get)
    with pytest.raises(SupersededError):
        claim.check()


def test_a_successor_that_has_only_made_its_claim_stops_a_check_and_a_release(target):
    claim = take_over(target)
    target.create(".reshard/claim-000002.json", b"{}")
    for step in (claim.check, claim.release):
        with pytest.raises(SupersededError):
            step()
    assert len(listed(target)) == 2


def test_a_release_leaves_a_later_job_that_has_the_same_number(target):
    claim = take_over(target)
    take_over(target).release()
    later = take_over(target)
    assert later.number == claim.number
    with pytest.raises(SupersededError):
        claim.release()
    later.check()


def test_a_takeover_frees_no_number_while_the_claim_before_it_stands(target, monkeypatch):
    claim = take_over(target)
    target.create(".reshard/claim-000002.json", claim.data)  # its job died before it could delete the first
    deleted = []
    delete = target.delete

    def slow_on_the_first(path):
        time.sleep(0.2 if path.endswith("1.json") else 0)
        delete(path)
        deleted.append(path)

    monkeypatch.setattr(target, "remote", True)
    monkeypatch.setattr(target, "delete", slow_on_the_first)
    take_over(target)
    assert deleted == [".reshard/claim-000001.json", ".reshard/claim-000002.json"]


def test_a_job_that_is_slow_to_claim_does_not_keep_a_number_that_a_takeover_has_freed(target):
    slow = TargetState.at(target)
    take_over(target)
    owner = take_over(target)
    with pytest.raises(SupersededError):
        slow.claim(JOB)
    assert listed(target) == [".reshard/claim-000002.json"]
    owner.check()
