"""Damage shows only in the read-back. It stops the job, costs no second move, and stays on record once accepted."""

import pytest

import reshard
from reshard.errors import MismatchError
from reshard.gaps import GapError
from reshard.run.job.context import Context
from tests.run.changes import FAILED, SMALL, record
from tests.support import plain_model, weights
from tests.support.trials import digests, is_entry_point

ACCEPTED = ["not_finite"]


@pytest.fixture
def source(tmp_path):
    folder = plain_model.save(tmp_path / "in", **SMALL)
    return weights.edit(folder, lambda tensors: tensors["lm_head.weight"][3, 3].fill_(float("nan")))


@pytest.mark.parametrize("verify", ["bytes", "none"])
@pytest.mark.parametrize("between", ["nothing", "--overwrite", "chmod", "upgrade"])
def test_no_rerun_publishes_damage_without_the_accept(between, verify, source, out, monkeypatch):
    with pytest.raises(GapError, match="--accept not_finite"):
        reshard.convert(source, out, "megatron")
    if between == "chmod":
        (source / "model.safetensors").chmod(0o600)
    if between == "upgrade":
        monkeypatch.setattr("reshard.version.__version__", "9.0")
    options = {"to": "megatron", "verify": verify, "overwrite": between == "--overwrite"}
    with pytest.raises(GapError, match="--accept not_finite"):
        reshard.convert(source, out, **options)
    assert not any(map(is_entry_point, digests(out)))
    result = reshard.convert(source, out, **options, accept=ACCEPTED)
    assert result.read_bytes == 0
    assert result.accepted == record(out)["accepted"] == ACCEPTED
    assert record(out)["verify"]["ok"]


@pytest.mark.parametrize("verify", ["bytes", "none"])
@pytest.mark.parametrize("version", [reshard.__version__, "9.0"])
def test_a_rerun_needs_the_accept_again_and_keeps_it_on_record(version, verify, source, out, monkeypatch):
    reshard.convert(source, out, "hf", accept=ACCEPTED)
    monkeypatch.setattr("reshard.version.__version__", version)
    with pytest.raises(GapError, match="--accept not_finite"):
        reshard.convert(source, out, "hf", verify=verify)
    result = reshard.convert(source, out, "hf", verify=verify, accept=ACCEPTED)
    assert result.write_bytes == 0
    assert result.accepted == record(out)["accepted"] == ACCEPTED


def test_damage_that_a_later_check_finds_joins_the_record(source, out):
    assert reshard.convert(source, out, "hf", verify="none", accept=ACCEPTED).accepted == []
    reshard.convert(source, out, "hf", accept=ACCEPTED)
    assert record(out)["accepted"] == ACCEPTED


def test_damage_is_remembered_beside_a_failed_forward_check(source, out, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(MismatchError):
        patch.setattr(Context, "check_forward", lambda run, _: run.outcome.checks.update(forward=FAILED))
        reshard.convert(source, out, "hf", accept=ACCEPTED)
    with pytest.raises(GapError, match="--accept not_finite"):
        reshard.convert(source, out, "hf", verify="none", accept=["failed_forward_check"])
