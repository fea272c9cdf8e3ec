"""The same command on a checkpoint that is published: it stays, and the checks that are asked for run again."""

from typing import Any

from reshard.errors import MismatchError
from reshard.formats.side_files import MANIFEST
from reshard.run import manifest, readback
from reshard.run.audit import Proved, audit
from reshard.run.commit import journal
from reshard.run.commit.journal import Job
from reshard.run.context import Context
from reshard.run.found import Found
from reshard.run.staged import Staged


def recheck(run: Context, found: Found, record: dict[str, Any]) -> None:
    """`record` is the manifest that this run would have written."""
    plan, earlier = run.plan, manifest.checks(record)
    journal.sweep(run.target, found.files)
    if run.verify or not earlier.get("bytes", {"ok": True})["ok"]:  # known damage is never passed over
        with run.workers(run.target, run.target) as digester:
            if "bytes" not in earlier:  # the first run compared only some of the source's copies
                readback.check_replicas(plan, digester, thorough=True)
            if not manifest.has_digests(record):
                record = manifest.build(plan, run.identity, readback.source_digests(plan, digester), {}, earlier)
            try:
                run.outcome.checks["bytes"] = readback.read_back(plan, _whole(found), record["tensors"], digester)
            except MismatchError as error:
                _save(found, record, {"bytes": _failure(error)})
                raise
    run.check_forward(run.target)
    run.recall_failure(earlier)
    run.outcome.resumed_bytes = plan.write_bytes
    _save(found, record, run.outcome.checks)


def prove(run: Context, found: Found, record: dict[str, Any]) -> Proved:
    """What can be kept of a checkpoint whose record does not vouch for it."""
    with run.workers(run.target, run.target) as digester:
        proved = audit(run.plan, found, digester)
        if len(proved.files) < len(run.plan.target.files) and manifest.has_digests(record):
            # Weights that were made otherwise are redone. Weights that have changed since may be someone's work.
            try:
                readback.read_back(run.plan, _whole(found), record["tensors"], digester)
            except MismatchError as error:
                _save(found, record, {"bytes": _failure(error)})
                raise
    return proved


def _whole(found: Found) -> Staged:
    return Staged(found.target, Job({}, [], []), {})


def _failure(error: MismatchError) -> dict[str, Any]:
    return {"ok": False, "first_mismatch": {"message": str(error)}}


def _save(found: Found, record: dict[str, Any], checks: dict[str, Any]) -> None:
    record = record | {"verify": manifest.proof(manifest.checks(record) | checks)}
    if record == found.manifest:
        return
    now = found.target.files()
    if journal.numbers(now) != journal.numbers(found.files) or now.get(MANIFEST) != found.files[MANIFEST]:
        raise journal.SupersededError(found.target.url)
    manifest.write(found.target, record)
