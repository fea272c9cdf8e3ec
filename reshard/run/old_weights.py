"""Find out whether a published checkpoint's weights are still those that reshard wrote, before they are replaced."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from reshard import digest, gap_names, gaps
from reshard.checkpoint import padding_rows
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.edits import optimizer
from reshard.errors import InputError, some
from reshard.planner.plan import Plan
from reshard.run import manifest, small_files
from reshard.run.audit import audit
from reshard.run.checks.by_file import WRITTEN
from reshard.run.checks.preview import Preview
from reshard.run.checks.readback import open_written
from reshard.run.checks.scan import Scanner
from reshard.run.commit.state import TargetState
from reshard.sources.detect import open_checkpoint
from reshard.storage import Reader

Workers = Callable[[Reader], AbstractContextManager[Scanner]]  # given the folder of weights that they are to read
LABEL = "Checking the old weights"


class ChangedWeights(NamedTuple):
    evidence: str
    certain: bool = True  # otherwise nothing shows that the weights are unchanged

    def sentence(self, url: str) -> str:
        verb = "have" if self.certain else "may have"
        return (
            f"The weights in {url} {verb} changed since reshard wrote them, by training perhaps: {self.evidence}. "
            "If they are replaced, those changes are lost. To keep them, choose another folder."
        )

    def refusal(self, url: str) -> str:
        """For a job that has no --overwrite."""
        flags = f"--overwrite {gaps.accept_flags([gap_names.CHANGED_WEIGHTS])}"
        return f"{self.sentence(url)} Give {flags} to replace them all the same."


def find_change(plan: Plan, state: TargetState, workers: Workers) -> ChangedWeights | None:
    """How the published weights have changed, or None if replacing them loses nothing. Cheap evidence comes first."""
    if state.resaved:
        return ChangedWeights(f"they were saved again as {some(state.resaved)}")
    present = [path for path in state.weights if path in state.files]
    if not present or state.untouched:
        return None
    record = state.manifest or {"tensors": {}}
    if hashes := manifest.weight_hashes(record):
        now = small_files.stored_hashes(state.target, state.files, present)
        return _differing([path for path in present if now[path] != hashes.get(path)])
    try:
        old = _open(plan, state, record)
        with workers(old.store) as scanner:
            return _compare(plan, old, record, scanner)
    except InputError:  # it may only have lost a file, or the end of one
        with workers(state.target) as scanner:
            unproved = sorted(set(present) - audit(plan, state, scanner, cut_short=True).files)
        if not unproved:
            return None
        return ChangedWeights(
            f"they cannot be read as they were written, and nothing vouches for {some(unproved)}", certain=False
        )


def _open(plan: Plan, state: TargetState, record: Mapping[str, Any]) -> Checkpoint:
    """The old checkpoint, without whatever an unfinished job or a user has put beside it."""
    view = Preview(state.target, {}, replaced=state.files.keys() - set(state.published))
    has_this_format = record.get("format") == plan.format.name
    old = open_written(plan, view) if has_this_format else open_checkpoint(view)
    if old.optimizer and record["tensors"].keys() - old.stored.keys():
        old = padding_rows.as_written(old, record["tensors"])
        old = optimizer.keep(old, optimizer.read_state(old))
    return dataclasses.replace(old, name=WRITTEN)


def _compare(plan: Plan, old: Checkpoint, record: Mapping[str, Any], scanner: Scanner) -> ChangedWeights | None:
    survey = scanner.survey(old, old.stored, old.replicas, LABEL)
    if survey.unequal:
        return _differing([replica.key for replica in survey.unequal])
    if not (record["tensors"] and manifest.has_digests(record)):
        unknown = _not_in_the_source(plan, survey.digests, scanner)
        if not unknown:
            return None
        return ChangedWeights(
            f"reshard.json has no digests, and this source does not give {some(unknown)}", certain=False
        )
    now = {name: digest.text(value) for name, value in survey.digests.items()}
    then = {name: tensor["digest"] for name, tensor in record["tensors"].items()}
    return _differing([name for name in then | now if then.get(name) != now.get(name)])


def _not_in_the_source(plan: Plan, digests: Mapping[str, int], scanner: Scanner) -> list[str]:
    """The tensors that are neither what this job makes, nor what its source stores. The others cannot be lost."""
    made = scanner.digests(plan.recipes, plan.source, "Reading the source")
    others = [name for name in digests if digests[name] != made.get(name)]
    in_both = [name for name in others if name in plan.source.stored]
    stored = scanner.survey(plan.source, in_both, [], "Reading the source").digests
    return [name for name in others if digests[name] != stored.get(name)]


def _differing(names: list[str]) -> ChangedWeights | None:
    if not names:
        return None
    return ChangedWeights(f"see {some(names)}")
