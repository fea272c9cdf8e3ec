"""A conversion from start to finish: check, claim, move, read back, forward-check, publish."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from reshard.digest import MODULUS
from reshard.errors import MismatchError, some
from reshard.formats.side_files import MANIFEST
from reshard.run import access, manifest, readback, rerun, safeguards, small_files
from reshard.run.audit import Proved, audit
from reshard.run.commit import admit, journal, publish
from reshard.run.commit.journal import STAGING, Claim, Job
from reshard.run.commit.receipts import Ledger
from reshard.run.context import Context, Outcome
from reshard.run.digests import Digester
from reshard.run.dispatch import Transfer
from reshard.run.executor import LocalExecutor
from reshard.run.found import Found
from reshard.run.identity import changes, same
from reshard.run.rounding import rounding_warnings
from reshard.run.signals import stoppable
from reshard.run.staged import Staged
from reshard.storage import FileInfo, Store


def run_job(run: Context, overwrite: bool) -> Outcome:
    """Every executor is closed before this returns. A failed forward check is in the outcome, and is not raised."""
    with stoppable((run.plan.source.store, run.target), run.progress.note):
        found = Found.at(run.target)
        if found.swapping:  # finishing that removes files
            safeguards.refuse_removing_source(run.plan.source, found, found.files.keys() - found.foreign)
        found = publish.settle(found)
        safeguards.refuse_trained_run(found)
        if not overwrite:
            admit.require_same_command(found, run.identity)
        run.plan.target.warnings += rounding_warnings(run.plan)
        if found.manifest and not (found.job or overwrite):
            _again(run, found, found.manifest)
            return run.outcome
        admit.require_room(run.plan, found)
        proved = Proved()
        if _inherits(found, run):
            with run.workers(run.target, run.target) as digester:
                proved = audit(run.plan, found, digester)
        _convert(run, found, proved)
        return run.outcome


def _again(run: Context, found: Found, record: dict[str, Any]) -> None:
    """This command has published here before. The checkpoint stays, unless today's bytes are others."""
    plan, vouched = run.plan, same(record, run.identity)
    if altered := sorted({*found.altered(), *(found.resized(plan) if vouched else ())}):
        raise admit.not_intact(found, altered)
    if vouched:
        rerun.recheck(run, found, record)
        return
    proved = rerun.prove(run, found, record)
    wanted = run.identity["small_files"]
    right = proved.files | {path for path in wanted if record["small_files"].get(path) == wanted[path]}
    if outdated := sorted({*plan.paths(), *record["files"]} - right):
        admit.require_room(plan, found)
        run.outcome.warnings.append(
            f"This reshard makes {some(outdated)} otherwise than the run that wrote {run.target.url} did, so "
            "the checkpoint is brought up to date."
        )
        _convert(run, found, proved)
    else:
        run.outcome.read_bytes = proved.read_bytes
        digests = _digests((receipt.digests, receipt.source_digests) for receipt in proved.receipts.values())
        rerun.recheck(run, found, manifest.build(plan, run.identity, *digests, manifest.checks(record)))


def _inherits(found: Found, run: Context) -> bool:
    """Whether the unfinished job is this command's, though its receipts are not to be believed."""
    job = found.job
    return bool(
        job and not (found.published or same(job.identity, run.identity) or changes(job.identity, run.identity))
    )


def _convert(run: Context, found: Found, proved: Proved) -> None:
    plan, target, outcome = run.plan, run.target, run.outcome
    job = admit.admit(plan, found, run.identity, proved.files)
    waiting = target.child(STAGING[:-1]) if job.staged else target  # where the small files go
    written = target if target.remote else waiting  # and the weights
    old_goes_first = bool(job.replaces and not job.staged)
    view = Staged(target, Job({}, [], []) if old_goes_first else job, plan.target.entry_files)
    outcome.warnings += access.check_writable(target)  # now, since a cluster can take minutes to start
    if old_goes_first:
        outcome.warnings.append(
            f"The old checkpoint in {target.url} goes first, since the new one needs its files' names and a bucket "
            "cannot rename. To keep it until the new one has passed, convert to another folder."
        )
        run.progress.note(outcome.warnings[-1])
    with run.workers(written, view.stored()) as digester, contextlib.ExitStack() as probe:
        executor = digester.executor
        elsewhere = not isinstance(executor, LocalExecutor)
        if elsewhere:
            executor.on_every_node(access.SeeSource.of(run.identity))
        checked = readback.check_replicas(plan, digester, thorough=run.verify)
        if old_goes_first:
            readback.check_values(plan, digester)
        if elsewhere:
            executor.on_every_node(probe.enter_context(access.probed(written)))
        claim, present = found.claim(job)
        if old_goes_first:
            publish.give_up_old(claim, present)
        ledger, present = _open_ledger(run, claim, present, proved, fresh=not (found.job or found.manifest))
        if written is not target:
            present = {path.removeprefix(STAGING): info for path, info in present.items() if path.startswith(STAGING)}
        moved = Transfer(plan, written, ledger, present, job.kept).run(executor, run.progress, run.verify)
        claim.check()
        small_files.write(waiting, plan.target.small_files)
        record = _read_back(run, claim, ledger, view, digester)
    run.check_forward(view)
    run.recall_failure(job.checks)
    record["verify"] = manifest.proof(job.checks | outcome.checks)
    outcome.read_bytes = proved.read_bytes + checked.bytes + moved.read_bytes
    outcome.write_bytes, outcome.resumed_bytes = plan.write_bytes - moved.kept_bytes, moved.kept_bytes
    outcome.requests = checked.requests + moved.requests + len(plan.target.every_small_file()) + 1
    if not all(check["ok"] for check in outcome.checks.values()):
        outcome.published = False
        claim.amend(checks={"forward": outcome.checks["forward"]})
        manifest.write(waiting, record)
        return
    admit.check_source(plan, run.identity)
    run.progress.record(f"Publishing {target.url}")
    publish.publish(plan, claim, record)


def _open_ledger(
    run: Context, claim: Claim, present: dict[str, FileInfo], proved: Proved, fresh: bool
) -> tuple[Ledger, dict[str, FileInfo]]:
    """The ledger of a target that holds nothing but what it vouches for, and the files that are left."""
    ledger, own = Ledger(claim, present), claim.job.own
    if ledger.started:
        publish.remove(claim, present.keys() & {*run.plan.target.entry_files, MANIFEST} & own)
    elif not fresh or present.keys() & own:
        publish.remove_files(claim, present)
        publish.abort_strays(claim, proved.uploads.items())
        present = {path: info for path, info in present.items() if path not in own and not path.startswith(STAGING)}
    if proved.receipts:
        ledger.note_uploads(proved.uploads)
        for unit, receipt in proved.receipts.items():
            ledger.note_receipt(unit, receipt, with_digests=True)
    return ledger, present


def _read_back(run: Context, claim: Claim, ledger: Ledger, view: Store, digester: Digester) -> dict[str, Any]:
    if not run.verify:
        return manifest.build(run.plan, run.identity, {}, {}, {})
    digests = _digests(done.digests for done in ledger.done.values() if done.digests)
    record = manifest.build(run.plan, run.identity, *digests, {})
    try:
        run.outcome.checks["bytes"] = readback.read_back(run.plan, view, record["tensors"], digester)
    except MismatchError:
        # The receipts vouch for wrong bytes, so the next run has none.
        claim.amend(attempt=journal.new_token(), kept=[])
        raise
    return record


def _digests(shares: Iterable[tuple[Mapping[str, int], Mapping[str, int]]]) -> tuple[dict[str, int], dict[str, int]]:
    """Of the target's tensors, and of the stored ones whose values were changed."""
    after, before = Counter[str](), Counter[str]()
    for share in shares:
        after.update(share[0])
        before.update(share[1])
    return {k: v % MODULUS for k, v in after.items()}, {k: v % MODULUS for k, v in before.items()}
