"""A conversion from start to finish: check, claim, move, read back, forward-check, publish."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from reshard import gaps
from reshard.checkpoint.checkpoint import TARGET, Checkpoint
from reshard.checkpoint.side_files import MANIFEST
from reshard.digest import summed
from reshard.errors import InputError, MismatchError, some
from reshard.gaps import Gap, GapError
from reshard.planner.plan import Plan
from reshard.progress import Progress
from reshard.run import access, manifest, old_weights, small_files
from reshard.run.audit import Proved, audit, audit_files
from reshard.run.checks import readback
from reshard.run.checks.by_file import WRITTEN
from reshard.run.checks.following import Follower
from reshard.run.checks.preview import Preview
from reshard.run.checks.scan import Scanner
from reshard.run.commit import admit, journal, publish
from reshard.run.commit.journal import Claim
from reshard.run.commit.receipts import Digests, Ledger
from reshard.run.commit.state import TargetState
from reshard.run.dispatch import Transfer
from reshard.run.executor import Executor, LocalExecutor
from reshard.run.identity import Identity, changes, doubts, resaved_sources, same, touched_sources, weight_files
from reshard.run.mover.worker import Setup
from reshard.run.signals import stoppable
from reshard.sources.detect import open_checkpoint
from reshard.sources.unpublished import STAGING
from reshard.storage import FileInfo, Reader, Writer


@dataclass
class Outcome:
    checks: dict[str, Any] = field(default_factory=dict)  # those that this run made, by level
    read_bytes: int = 0  # of the source, in this run
    write_bytes: int = 0  # in this run
    resumed_bytes: int = 0  # written by earlier runs, and kept
    requests: int = 0  # as Plan.costs counts them
    workers: int = 0
    quantisation: dict[str, Any] | None = None
    kernels: frozenset[str] = frozenset()  # those that the movers ran
    warnings: list[str] = field(default_factory=list)
    published: bool = True
    gaps: list[Gap] = field(default_factory=list)  # those that the work found, all accepted


@dataclass(frozen=True)
class Context:
    plan: Plan
    target: Writer
    identity: Identity
    start: Callable[[Setup], Executor]
    progress: Progress
    verify: bool
    forward: Callable[[Checkpoint], dict[str, Any]] | None  # checks what was written
    again: bool = True  # whether checks that an earlier run has passed are made again
    outcome: Outcome = field(default_factory=Outcome)

    def workers(self, written: Reader, read: Reader) -> contextlib.AbstractContextManager[Scanner]:
        """Workers that write weights to one store, and read the checkpoint back from another."""
        folder = self.plan.target.folder
        return self._workers(written, read.child(folder) if folder else read)

    def readers(self, weights: Reader) -> contextlib.AbstractContextManager[Scanner]:
        """Workers that read a folder of weights which is in the target already."""
        return self._workers(self.target, weights)

    @contextlib.contextmanager
    def _workers(self, written: Reader, weights: Reader) -> Iterator[Scanner]:
        plan = self.plan
        executor = self.start(Setup(plan.source.stores() | {TARGET: written, WRITTEN: weights}, plan.budget.memory))
        try:
            self.progress.record(f"Starting {executor.workers} workers")
            yield Scanner(executor, plan.budget, self.progress)
            self.outcome.workers = executor.workers
        except BaseException:
            executor.kept = False  # only closing it shows that no task still writes
            raise
        finally:
            if not executor.kept:
                with plan.source.store.stopping(), self.target.stopping():
                    executor.close()

    def warn(self, warning: str) -> None:
        self.outcome.warnings.append(warning)
        self.progress.note(f"warning: {warning}")

    def check_forward(self, store: Reader) -> None:
        if self.forward:
            self.progress.record("Forward check: starting")
            self.outcome.checks["forward"] = self.forward(open_checkpoint(store))

    def require_accepted(self, found: list[Gap]) -> None:
        """Go on with these gaps if the user has accepted them."""
        gaps.require_accepted(found, self.plan.request.accept)
        self.outcome.gaps += found

    def recall_failure(self, earlier: dict[str, Any]) -> None:
        """Weights that have failed a forward check are known to be wrong, until they pass one."""
        failed = earlier.get("forward")
        if self.forward or not failed or failed["ok"]:
            return
        cause = failed["first_mismatch"]["message"].rstrip(".")
        sentence = f"An earlier forward check of this conversion failed, and none has passed since: {cause}."
        self.require_accepted([Gap(gaps.FAILED_FORWARD_CHECK, sentence)])

    def finished(self, record: dict[str, Any], checks: dict[str, Any]) -> dict[str, Any]:
        return manifest.finished(record, self.plan, self.target, checks, self.outcome.gaps)


def run_job(run: Context, overwrite: bool) -> Outcome:
    """No task is running when this returns. A failed forward check is in the outcome, and is not raised."""
    with stoppable((*run.plan.source.stores().values(), run.target), run.progress.note):
        state = TargetState.at(run.target)
        if state.swapping:  # finishing that removes files
            admit.refuse_removing_source(run.plan.source, state, state.files.keys() - state.foreign)
        state = publish.settle(state)
        admit.refuse_trained_run(state)
        if not overwrite:
            admit.require_same_command(run.plan, state, run.identity)
        if state.manifest and not (state.job or overwrite):
            _again(run, state, state.manifest)
            return run.outcome
        admit.require_room(run.plan, state)
        if change := old_weights.find_change(run.plan, state, run.readers):
            if not overwrite:
                raise InputError(_needs_both_flags(run, change))
            run.require_accepted([Gap(gaps.CHANGED_WEIGHTS, change.sentence(run.target.url))])
        _convert(run, state, _inherit(run, state, overwrite), overwrite)
        return run.outcome


def _needs_both_flags(run: Context, change: old_weights.Change) -> str:
    flags = f"--overwrite {gaps.accept_flags([gaps.CHANGED_WEIGHTS])}"
    return f"{change.sentence(run.target.url)} Give {flags} to replace them all the same."


def _again(run: Context, state: TargetState, record: dict[str, Any]) -> None:
    """This command has published here before. The checkpoint stays, unless today's bytes are others."""
    plan = run.plan
    run.outcome.quantisation = record.get("quantisation")
    vouched = same(record, run.identity)
    if altered := sorted({*state.altered(), *(state.resized(plan) if vouched else ())}):
        raise admit.not_intact(state, altered)
    earlier = manifest.checks(record)
    if not vouched:
        _bring_up_to_date(run, state, record)
    elif run.again or not _has_passed(run, earlier):
        _recheck(run, state, record)
    else:
        run.require_accepted(manifest.accepted_damage(earlier))
        run.outcome.checks = earlier
        run.outcome.resumed_bytes = plan.write_bytes


def _has_passed(run: Context, checks: dict[str, Any]) -> bool:
    """Whether these hold every check that is asked for, and no failure."""
    if (run.verify and "bytes" not in checks) or (run.forward and "forward" not in checks):
        return False
    return all(check["ok"] for check in checks.values())


def _bring_up_to_date(run: Context, state: TargetState, record: dict[str, Any]) -> None:
    """Keep what can be proved of a checkpoint whose record does not vouch for it, and make the rest again."""
    plan = run.plan
    with run.workers(run.target, run.target) as scanner:
        proved = audit(plan, state, scanner)
    if proved.files != {*plan.sizes, *state.weights}:
        _require_replaceable(run, state, record)
    wanted = run.identity["small_files"]
    right = proved.files | {path for path in wanted if record["small_files"].get(path) == wanted[path]}
    if outdated := sorted({*plan.paths(), *record["files"]} - right):
        admit.require_room(plan, state)
        run.warn(
            f"This reshard makes {some(outdated)} otherwise than the run that wrote {run.target.url} did, so "
            "the checkpoint is brought up to date."
        )
        _convert(run, state, proved, overwrite=False)
        return
    run.outcome.read_bytes = proved.read_bytes
    digests = _digests([(receipt.digests, receipt.source_digests) for receipt in proved.receipts.values()])
    renewed = manifest.build(plan, run.identity, *digests, manifest.checks(record))
    _recheck(run, state, renewed | manifest.evidence(plan, renewed, run.target))


def _require_replaceable(run: Context, state: TargetState, record: dict[str, Any]) -> None:
    """Without --overwrite, weights are made again only if reshard alone is why they come out otherwise."""
    change = old_weights.find_change(run.plan, state, run.readers)
    if change and change.certain:
        message = _needs_both_flags(run, change)
        _save(run, state, record, _failed_read_back(message))
        raise MismatchError(message)
    if change:
        raise InputError(_needs_both_flags(run, change))
    if causes := doubts(record, run.identity):
        raise admit.other_conversion(state, ["this command gives other weights", *causes])


def _inherit(run: Context, state: TargetState, overwrite: bool) -> Proved:
    """What can be kept of an unfinished job that is this command's, though its receipts are not to be believed."""
    job = state.job
    if job is None or same(job.identity, run.identity) or changes(job.identity, run.identity, run.plan):
        return Proved()
    if state.published:  # nothing is kept, and the old checkpoint must not go for the sake of another source
        touched = touched_sources(job.identity, run.identity)
        if touched and not overwrite:
            raise admit.other_unfinished(state, touched)
        return Proved()
    with run.workers(run.target, run.target) as scanner:
        proved = audit(run.plan, state, scanner)
    resaved = resaved_sources(job.identity, run.identity)
    if resaved and proved.wrong and not overwrite:
        raise admit.other_unfinished(state, resaved)
    return proved


def _convert(run: Context, state: TargetState, proved: Proved, overwrite: bool) -> None:
    plan = run.plan
    target = run.target
    outcome = run.outcome
    job = admit.admit(plan, state, run.identity, proved.files)
    old_goes_first = bool(job.replaces and not job.staged)
    if old_goes_first and not overwrite:
        raise admit.would_go_first(state)
    run.recall_failure(job.checks)
    if "bytes" in job.checks:  # known damage is never passed over
        run = replace(run, verify=True)
    waiting = target.child(STAGING[:-1]) if job.staged else target  # where the small files go
    written = target if target.remote else waiting  # and the weights
    view = Preview(target, plan.target.entry_files, job.staged, () if old_goes_first else {*job.replaces} - {*job.kept})
    outcome.warnings += access.check_writable(target)  # now, since a cluster can take minutes to start
    if old_goes_first:
        run.warn(
            f"The old checkpoint in {target.url} goes first, since the new one needs its files' names and a bucket "
            "cannot rename. To keep it until the new one has passed, convert to another folder."
        )
    with run.workers(written, view.stored()) as scanner, contextlib.ExitStack() as probe:
        executor = scanner.executor
        follower = readback.follow(plan, target, scanner) if run.verify else None  # while the workers start
        elsewhere = not isinstance(executor, LocalExecutor)
        if elsewhere:
            for name, files in weight_files(plan.source).items():
                for path, info in list(files.items())[:1]:
                    executor.on_every_node(access.SeeSource(name, path, info.version))
        checked = readback.check_replicas(plan, scanner, thorough=run.verify)
        measured = readback.measure(plan, scanner)
        checked.add(measured.bytes, measured.requests)
        if old_goes_first:  # meet now what would be refused later, such as a weight too large for fp16
            scanner.digests(plan.changed(), plan.source, "Checking values")
        if elsewhere:
            executor.on_every_node(probe.enter_context(access.probed(written)))
        claim, present = state.claim(job)
        if old_goes_first:
            publish.give_up_old(claim, present)
        ledger, present = _open_ledger(run, claim, present, proved, fresh=not (state.job or state.manifest))
        if written is not target:
            present = {path.removeprefix(STAGING): info for path, info in present.items() if path.startswith(STAGING)}
        moved = Transfer(plan, written, ledger, present, job.kept).run(executor, run.progress, follower)
        claim.check()
        small_files.write(waiting, plan.target.small_files)
        record = _read_back(run, claim, ledger, view, scanner, follower)
    run.check_forward(view)
    record = run.finished(record | manifest.evidence(plan, record, view), job.checks | outcome.checks)
    record["quantisation"] = outcome.quantisation = manifest.quantisation(plan, ledger.losses)
    outcome.read_bytes = proved.read_bytes + checked.bytes + moved.read_bytes
    outcome.write_bytes = plan.write_bytes - moved.kept_bytes
    outcome.resumed_bytes = moved.kept_bytes
    outcome.kernels = moved.kernels
    outcome.requests = checked.requests + moved.requests + len(plan.target.every_small_file()) + 1
    if not all(check["ok"] for check in outcome.checks.values()):
        outcome.published = False
        claim.amend(checks=_to_remember(outcome))
        manifest.write(waiting, record)
        return
    _check_sources(run, view.stored())
    run.progress.record(f"Publishing {target.url}")
    publish.publish(plan, claim, record)


def _to_remember(outcome: Outcome) -> dict[str, Any]:
    """What the next run of an unpublished job must not pass over: the failed check, and any damage."""
    checks = {"forward": outcome.checks["forward"]}
    if damage := manifest.accepted_damage(outcome.checks):
        checks |= _failed_read_back(damage[0].sentence)
    return checks


def _failed_read_back(message: str) -> dict[str, Any]:
    return {"bytes": {"ok": False, "first_mismatch": {"message": message}}}


def _check_sources(run: Context, written: Reader) -> None:
    """Refuse a source that has changed. One that has only been touched must still give what was written."""
    plan = run.plan
    admit.check_side_files(plan, run.identity)
    touched = admit.check_sources(plan.source)
    if not touched:
        return
    plan.units.measured = {}  # those are of the bytes as they were
    with run.workers(written, written) as scanner:
        proved = audit_files(plan, written.files(), scanner)
    run.outcome.read_bytes += proved.read_bytes
    stamps_since = [file.info.stamp for file in admit.check_sources(plan.source)]
    if proved.files != plan.sizes.keys() or stamps_since != [file.info.stamp for file in touched]:
        raise touched[0].store.changed(touched[0].path)


def _open_ledger(
    run: Context, claim: Claim, present: dict[str, FileInfo], proved: Proved, fresh: bool
) -> tuple[Ledger, dict[str, FileInfo]]:
    """The ledger of a target that holds nothing but what it vouches for, and the files that are left."""
    ledger = Ledger(claim, present)
    own = claim.job.own
    if ledger.started:
        publish.remove(claim, present.keys() & {*run.plan.target.entry_files, MANIFEST} & own)
    elif not fresh or present.keys() & own:
        publish.abort_strays(claim, proved.uploads.items())
        publish.remove_files(claim, claim.target.files())  # until that, an earlier job could still finish a file
        present = {path: info for path, info in present.items() if path not in own and not path.startswith(STAGING)}
    if proved.receipts:
        ledger.note_uploads(proved.uploads)
        for unit, receipt in proved.receipts.items():
            ledger.note_receipt([unit], receipt, with_digests=True)
    return ledger, present


def _read_back(
    run: Context, claim: Claim, ledger: Ledger, view: Reader, scanner: Scanner, follower: Follower | None
) -> dict[str, Any]:
    if not run.verify:
        return manifest.build(run.plan, run.identity, {}, {}, {})
    digests = _digests(ledger.digests)
    record = manifest.build(run.plan, run.identity, *digests, {})
    try:
        run.outcome.checks["bytes"] = readback.read_back(run.plan, view, record["tensors"], scanner, follower)
    except MismatchError:
        # The receipts vouch for wrong bytes, so the next run has none.
        claim.amend(attempt=journal.new_token(), kept=[])
        raise
    except GapError as error:  # the bytes are the source's, so the receipts stay
        claim.amend(checks=claim.job.checks | _failed_read_back(str(error)))
        raise
    run.outcome.gaps += manifest.accepted_damage(run.outcome.checks)
    return record


def _digests(shares: list[Digests]) -> Digests:
    """Of the target's tensors, and of the stored ones whose values were changed."""
    return summed(after for after, _ in shares), summed(before for _, before in shares)


def _recheck(run: Context, state: TargetState, record: dict[str, Any]) -> None:
    """`record` is the manifest that this run would have written."""
    plan = run.plan
    earlier = manifest.checks(record)
    run.recall_failure(earlier)
    journal.sweep(run.target, state.files)
    untouched = state.untouched
    if run.verify or not earlier.get("bytes", {"ok": True})["ok"]:  # known damage is never passed over
        with run.workers(run.target, run.target) as scanner:
            if "bytes" not in earlier:  # the first run compared only some of the source's copies
                readback.check_replicas(plan, scanner, thorough=True)
            if not manifest.has_digests(record):
                digests = scanner.digests(plan.recipes, plan.source, "Reading the source")
                record = record | manifest.build(plan, run.identity, digests, {}, earlier)
                record.pop("stamp", None)
            run.outcome.checks["bytes"] = _read_published(run, state, record, scanner)
        untouched = True
    run.require_accepted(manifest.accepted_damage(earlier | run.outcome.checks))
    run.check_forward(run.target)
    run.outcome.resumed_bytes = plan.write_bytes
    _save(run, state, record, run.outcome.checks)
    if untouched:
        state.note_untouched()


def _read_published(run: Context, state: TargetState, record: dict[str, Any], scanner: Scanner) -> dict[str, Any]:
    try:
        return readback.read_back(run.plan, Preview(run.target, {}), record["tensors"], scanner)
    except MismatchError as error:
        _save(run, state, record, _failed_read_back(str(error)))
        raise MismatchError(f"{error} {admit.WHAT_IS_LOST}") from error


def _save(run: Context, state: TargetState, record: dict[str, Any], checks: dict[str, Any]) -> None:
    assert state.manifest is not None
    record = run.finished(record, manifest.checks(record) | checks)
    record["quantisation"] = state.manifest.get("quantisation")
    if "bytes" in checks and not checks["bytes"]["ok"]:  # this run stops before it has found its own
        record["accepted"] = state.manifest.get("accepted", [])
    if record == state.manifest:
        return
    now = state.target.files()
    if journal.numbers(now) != journal.numbers(state.files) or now.get(MANIFEST) != state.files[MANIFEST]:
        raise journal.SupersededError(state.target.url)
    manifest.write(state.target, record)
