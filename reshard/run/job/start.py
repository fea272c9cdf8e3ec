"""Decide from what a target holds whether to refuse, to check it again, to continue, or to write it anew."""

from reshard import gap_names
from reshard.errors import InputError
from reshard.gaps import Gap
from reshard.run import old_weights
from reshard.run.audit import Proved, audit
from reshard.run.changes import changes, resaved_sources, touched_sources
from reshard.run.commit import admit, overlap, publish
from reshard.run.commit.state import TargetState
from reshard.run.identity import same
from reshard.run.job.context import Context, Outcome
from reshard.run.job.rerun import rerun
from reshard.run.job.write import write
from reshard.run.signals import stoppable
from reshard.storage import Writer
from reshard.storage.parallel import Errand


def look_at(target: Writer) -> Errand[TargetState]:
    """Begin to find out what a target holds, while the source is opened. A claim fails if another job comes since."""
    return Errand(target, lambda: TargetState.at(target)).start()


def run_job(run: Context, look: Errand[TargetState], overwrite: bool) -> Outcome:
    """Do the job. No task is running when this returns. A failed forward check is in the outcome, and is not raised."""
    stores = (*run.plan.source.stores().values(), run.target)
    with stoppable(stores, run.progress.note):
        state = _settled_state(run, look.result())
        admit.refuse_trained_run(state)
        if not overwrite:
            admit.require_same_command(run.plan, state, run.identity)
        if state.manifest and not state.job and not overwrite:
            rerun(run, state, state.manifest)
        else:
            admit.require_room(run.plan, state)
            _protect_changed_weights(run, state, overwrite)
            write(run, state, _inherit(run, state, overwrite), overwrite)
    return run.outcome


def _settled_state(run: Context, state: TargetState) -> TargetState:
    """The target, once the publishing that an earlier job died in has been finished."""
    if state.swapping:  # finishing that removes files
        overlap.refuse_removing_source(run.plan.source, state, state.removable)
    return publish.settle(state)


def _protect_changed_weights(run: Context, state: TargetState, overwrite: bool) -> None:
    change = old_weights.find_change(run.plan, state, run.readers)
    if change is None:
        return
    if not overwrite:
        raise InputError(change.refusal(run.target.url))
    run.require_accepted([Gap(gap_names.CHANGED_WEIGHTS, change.sentence(run.target.url))])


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
