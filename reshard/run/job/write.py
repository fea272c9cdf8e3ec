"""Claim a target, move the weights, check what was written, and publish it."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from reshard.checkpoint.side_files import MANIFEST
from reshard.errors import MismatchError
from reshard.gaps import GapError
from reshard.planner.plan import Plan
from reshard.run import access, manifest, small_files
from reshard.run.audit import Proved
from reshard.run.checks import readback
from reshard.run.checks.following import Follower
from reshard.run.checks.preview import Preview
from reshard.run.checks.replicas import check_replicas
from reshard.run.checks.scan import Scanner
from reshard.run.commit import admit, journal, publish
from reshard.run.commit.journal import Claim, Claimed
from reshard.run.commit.receipts import Ledger, total_digests
from reshard.run.commit.state import TargetState
from reshard.run.dispatch import Moved, Transfer
from reshard.run.executor import Executor, LocalExecutor
from reshard.run.identity import weight_files
from reshard.run.job.context import Context, Outcome
from reshard.run.job.source_changes import require_unchanged_sources
from reshard.run.mover.stream import Traffic
from reshard.sources.unpublished import STAGING
from reshard.storage import FileInfo, Reader, Writer
from reshard.storage.parallel import Errand


class _Places(NamedTuple):
    """Where a job writes until it publishes."""

    small_files: Writer
    weights: Writer
    preview: Preview  # the target as it will be once it is published


def write(run: Context, state: TargetState, proved: Proved, overwrite: bool) -> None:
    """Write the checkpoint, but for what is `proved` to be there. It is published only if its checks pass."""
    # Whatever can be refused is refused first, since a cluster takes minutes to start.
    job = _admit(run, state, proved, overwrite)
    probing = access.check_writable(run.target)
    if job.old_goes_first:
        run.warn(
            f"The old checkpoint in {run.target.url} goes first, since the new one needs its files' names and a bucket "
            "cannot rename. To keep it until the new one has passed, convert to another folder."
        )
    if "bytes" in job.checks:  # known damage is never passed over
        run = replace(run, verify=True)
    if not run.target.checks_writes:  # nothing else would find a part that was damaged on its way
        run = replace(run, verify=True)
    places = _places(run, job)
    try:
        claim, record = _write_and_check(run, state, job, places, proved)
    finally:
        probing.wait()
    run.outcome.warnings += probing.result()
    _publish_if_passed(run, claim, places, record)


def _write_and_check(
    run: Context, state: TargetState, job: Claimed, places: _Places, proved: Proved
) -> tuple[Claim, dict[str, Any]]:
    """Everything but the publishing. Returns the claim and the manifest."""
    plan = run.plan
    with run.workers(places.weights, places.preview.stored()) as scanner, contextlib.ExitStack() as probes:
        follower = readback.follow(plan, run.target, scanner) if run.verify else None  # while the workers start
        on_other_machines = not isinstance(scanner.executor, LocalExecutor)
        if on_other_machines:
            _require_sources_on_every_node(plan, scanner.executor)
        examined = _examine_source(run, job, scanner)
        if on_other_machines:
            write_target = probes.enter_context(access.probed(places.weights))
            scanner.executor.on_every_node(write_target)
        claim, present = state.claim(job)
        if job.old_goes_first:
            publish.give_up_old(claim, present)
        ledger, present = _open_ledger(run, claim, present, proved, fresh=not (state.job or state.manifest))
        if places.weights is not run.target:
            present = _staged_among(present)
        transfer = Transfer(plan, places.weights, ledger, present, job.kept)
        with Errand(run.target, lambda: _write_small_files(plan, claim, places)) as writing:
            moved = transfer.run(scanner.executor, run.progress, follower, when_written=writing.start)
            writing.result()
        record = _read_back(run, claim, ledger, places.preview, scanner, follower)
    run.check_forward(places.preview)
    record |= manifest.evidence(plan, record, places.preview)
    record = run.finished(record, job.checks | run.outcome.checks)
    run.outcome.quantisation = manifest.quantisation(plan, ledger.losses)
    record["quantisation"] = run.outcome.quantisation
    _count_traffic(run, proved, examined, moved)
    return claim, record


def _admit(run: Context, state: TargetState, proved: Proved, overwrite: bool) -> Claimed:
    """What to claim the target for."""
    job = admit.admit(run.plan, state, run.identity, proved.files)
    if job.old_goes_first and not overwrite:
        raise admit.would_go_first(state)
    run.recall_failure(job.checks)
    return job


def _places(run: Context, job: Claimed) -> _Places:
    target = run.target
    replaced = set() if job.old_goes_first else job.superseded
    preview = Preview(target, run.plan.target.entry_files, job.staged, replaced)
    if not job.staged:
        return _Places(target, target, preview)
    staging = publish.staging_folder(target)
    if target.remote:  # a bucket cannot rename, so weights go straight to their places
        return _Places(staging, target, preview)
    return _Places(staging, staging, preview)


def _require_sources_on_every_node(plan: Plan, executor: Executor) -> None:
    for name, files in weight_files(plan.source).items():
        if files:
            path = next(iter(files))
            executor.on_every_node(access.SeeSource(name, path, files[path].version))


def _examine_source(run: Context, job: Claimed, scanner: Scanner) -> Traffic:
    """Read what must be known of the source's values before the target is touched."""
    plan = run.plan
    comparing = scanner.fresh()
    check_replicas(plan.source, plan.replicas(thorough=run.verify), comparing)
    traffic = comparing.traffic
    measured = readback.measure(plan, scanner)
    traffic.add(measured.bytes, measured.requests)
    if job.old_goes_first:  # meet now what would be refused later, such as a weight too large for fp16
        scanner.digests(plan.changed(), plan.source, "Checking values")
    return traffic


def _open_ledger(
    run: Context, claim: Claim, present: dict[str, FileInfo], proved: Proved, fresh: bool
) -> tuple[Ledger, dict[str, FileInfo]]:
    """The ledger of a target that holds nothing but what it vouches for, and the files that are left."""
    ledger = Ledger(claim, present)
    leftovers = present.keys() & claim.job.removable
    if ledger.started:
        publish.remove(claim, leftovers & {*run.plan.target.entry_files, MANIFEST})
    elif leftovers or not fresh:
        publish.abort_strays(claim, proved.uploads.items())
        publish.remove_files(claim, claim.target.files())  # until that, an earlier job could still finish a file
        present = {
            path: info for path, info in present.items() if path not in leftovers and not path.startswith(STAGING)
        }
    if proved.receipts:
        ledger.note_uploads(proved.uploads)
        for unit, receipt in proved.receipts.items():
            ledger.note_receipt([unit], receipt, with_digests=True)
    return ledger, present


def _staged_among(files: Mapping[str, FileInfo]) -> dict[str, FileInfo]:
    """The target's files as the staging folder names them."""
    return {path.removeprefix(STAGING): info for path, info in files.items() if path.startswith(STAGING)}


def _write_small_files(plan: Plan, claim: Claim, places: _Places) -> None:
    claim.check()
    small_files.write(places.small_files, plan.target.small_files)


def _read_back(
    run: Context, claim: Claim, ledger: Ledger, preview: Reader, scanner: Scanner, follower: Follower | None
) -> dict[str, Any]:
    """Check the bytes, if that is asked for. Returns the manifest, with no checks in it yet."""
    if not run.verify:
        return manifest.build(run.plan, run.identity, {}, {}, {})
    digests = total_digests(ledger.digests)
    record = manifest.build(run.plan, run.identity, digests.written, digests.stored, {})
    try:
        readback.check_run_files(run.plan, preview, record["small_files"])
        run.outcome.checks["bytes"] = readback.read_back(run.plan, preview, record["tensors"], scanner, follower)
    except MismatchError:
        # The receipts vouch for wrong bytes, so the next run has none.
        claim.amend(attempt=journal.new_token(), kept=[])
        raise
    except GapError as error:  # the bytes are the source's, so the receipts stay
        claim.amend(checks=claim.job.checks | manifest.failed_read_back(str(error)))
        raise
    run.outcome.gaps += manifest.accepted_damage(run.outcome.checks)
    return record


def _count_traffic(run: Context, proved: Proved, examined: Traffic, moved: Moved) -> None:
    outcome = run.outcome
    outcome.read_bytes = proved.read_bytes + examined.bytes + moved.read_bytes
    outcome.write_bytes = run.plan.write_bytes - moved.kept_bytes
    outcome.resumed_bytes = moved.kept_bytes
    outcome.kernels = moved.kernels
    small_writes = len(run.plan.target.every_small_file()) + 1  # and the manifest
    outcome.requests = examined.requests + moved.requests + small_writes


def _publish_if_passed(run: Context, claim: Claim, places: _Places, record: dict[str, Any]) -> None:
    if not all(check["ok"] for check in run.outcome.checks.values()):
        run.outcome.published = False
        claim.amend(checks=_to_remember(run.outcome))
        manifest.write(places.small_files, record)
        return
    checking = Errand(run.target, claim.check).start()
    require_unchanged_sources(run, places.preview.stored())
    checking.result()
    run.progress.record(f"Publishing {run.target.url}")
    publish.publish(run.plan, claim, record)


def _to_remember(outcome: Outcome) -> dict[str, Any]:
    """What the next run of an unpublished job must not pass over: the failed check, and any damage."""
    checks = {"forward": outcome.checks["forward"]}
    if damage := manifest.accepted_damage(outcome.checks):
        checks |= manifest.failed_read_back(damage[0].sentence)
    return checks
