"""Run a command again where it has published. The checkpoint stays, unless this run would write other bytes."""

from typing import Any

from reshard.checkpoint.side_files import MANIFEST
from reshard.errors import InputError, MismatchError, some
from reshard.run import manifest, old_weights
from reshard.run.audit import Proved, audit
from reshard.run.changes import doubts
from reshard.run.checks import readback
from reshard.run.checks.preview import Preview
from reshard.run.checks.replicas import check_replicas
from reshard.run.checks.scan import Scanner
from reshard.run.commit import admit, journal
from reshard.run.commit.receipts import Digests, total_digests
from reshard.run.commit.state import TargetState
from reshard.run.identity import same
from reshard.run.job.context import Context
from reshard.run.job.write import write


def rerun(run: Context, state: TargetState, record: dict[str, Any]) -> None:
    """Check the checkpoint that this manifest describes, or bring it up to date."""
    run.outcome.quantisation = record.get("quantisation")
    vouched = same(record, run.identity)
    altered = set(state.altered())
    if vouched:
        altered.update(state.resized(run.plan))
    if altered:
        raise admit.not_intact(state, sorted(altered))
    earlier = manifest.checks(record)
    if not vouched:
        _bring_up_to_date(run, state, record)
    elif run.again or not _has_passed(run, earlier):
        _recheck(run, state, record)
    else:
        run.require_accepted(manifest.accepted_damage(earlier))
        run.outcome.checks = earlier
        run.outcome.resumed_bytes = run.plan.write_bytes


def _has_passed(run: Context, checks: dict[str, Any]) -> bool:
    """Whether these hold every check that is asked for, and no failure."""
    if run.verify and "bytes" not in checks:
        return False
    if run.forward and "forward" not in checks:
        return False
    return all(check["ok"] for check in checks.values())


def _bring_up_to_date(run: Context, state: TargetState, record: dict[str, Any]) -> None:
    """Keep what can be proved of a checkpoint whose record does not vouch for it, and make the rest again."""
    plan = run.plan
    with run.workers(run.target, run.target) as scanner:
        proved = audit(plan, state, scanner)
    if proved.files != {*plan.sizes, *state.weights}:
        _require_replaceable(run, state, record)
    if outdated := _outdated_files(run, record, proved):
        admit.require_room(plan, state)
        run.warn(
            f"This reshard makes {some(outdated)} otherwise than the run that wrote {run.target.url} did, so "
            "the checkpoint is brought up to date."
        )
        write(run, state, proved, overwrite=False)
        return
    run.outcome.read_bytes = proved.read_bytes
    digests = total_digests([Digests(receipt.digests, receipt.source_digests) for receipt in proved.receipts.values()])
    renewed = manifest.build(plan, run.identity, digests.written, digests.stored, manifest.checks(record))
    renewed |= manifest.evidence(plan, renewed, run.target)
    _recheck(run, state, renewed)


def _outdated_files(run: Context, record: dict[str, Any], proved: Proved) -> list[str]:
    """The files that the target lacks, has with other bytes, or should not have."""
    right = set(proved.files)
    for path, wanted_hash in run.identity["small_files"].items():
        if record["small_files"].get(path) == wanted_hash:
            right.add(path)
    return sorted({*run.plan.paths(), *record["files"]} - right)


def _require_replaceable(run: Context, state: TargetState, record: dict[str, Any]) -> None:
    """Without --overwrite, weights are made again only if reshard alone is why they come out otherwise."""
    if change := old_weights.find_change(run.plan, state, run.readers):
        message = change.refusal(run.target.url)
        if not change.certain:
            raise InputError(message)
        _save(run, state, record, manifest.failed_read_back(message))
        raise MismatchError(message)
    if causes := doubts(record, run.identity):
        raise admit.other_conversion(state, ["this command gives other weights", *causes])


def _recheck(run: Context, state: TargetState, record: dict[str, Any]) -> None:
    """Check the published checkpoint. `record` is the manifest that this run would have written."""
    earlier = manifest.checks(record)
    run.recall_failure(earlier)
    journal.sweep(run.target, state.files)
    untouched = state.untouched
    if run.verify or _failed_read_back_in(earlier):  # known damage is never passed over
        with run.workers(run.target, run.target) as scanner:
            if "bytes" not in earlier:  # the first run compared only some of the source's copies
                check_replicas(run.plan.source, run.plan.replicas(thorough=True), scanner)
            if not manifest.has_digests(record):
                record = _with_digests(run, record, scanner)
            run.outcome.checks["bytes"] = _read_published(run, state, record, scanner)
        untouched = True
    run.require_accepted(manifest.accepted_damage(earlier | run.outcome.checks))
    run.check_forward(run.target)
    run.outcome.resumed_bytes = run.plan.write_bytes
    _save(run, state, record, run.outcome.checks)
    if untouched:
        state.note_untouched()


def _failed_read_back_in(checks: dict[str, Any]) -> bool:
    return "bytes" in checks and not checks["bytes"]["ok"]


def _with_digests(run: Context, record: dict[str, Any], scanner: Scanner) -> dict[str, Any]:
    """The record of an unchecked run, with digests from the source in place of its stamp."""
    plan = run.plan
    digests = scanner.digests(plan.recipes, plan.source, "Reading the source")
    record = record | manifest.build(plan, run.identity, digests, {}, manifest.checks(record))
    record.pop("stamp", None)
    return record


def _read_published(run: Context, state: TargetState, record: dict[str, Any], scanner: Scanner) -> dict[str, Any]:
    try:
        return readback.read_back(run.plan, Preview(run.target, {}), record["tensors"], scanner)
    except MismatchError as error:
        _save(run, state, record, manifest.failed_read_back(str(error)))
        raise MismatchError(f"{error} {admit.WHAT_IS_LOST}") from error


def _save(run: Context, state: TargetState, record: dict[str, Any], checks: dict[str, Any]) -> None:
    """Put these checks in the published manifest, unless another job has come meanwhile."""
    assert state.manifest is not None
    record = run.finished(record, manifest.checks(record) | checks)
    record["quantisation"] = state.manifest.get("quantisation")
    if _failed_read_back_in(checks):  # this run stops before it has found its own
        record["accepted"] = state.manifest.get("accepted", [])
    if record == state.manifest:
        return
    now = state.target.files()
    if journal.numbers(now) != journal.numbers(state.files) or now.get(MANIFEST) != state.files[MANIFEST]:
        raise journal.SupersededError(state.target.url)
    manifest.write(state.target, record)
