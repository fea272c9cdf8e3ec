"""The reads on either side of the move: the measures of whole tensors before, and the written bytes after."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from reshard import digest, gaps
from reshard.checkpoint import padding_rows
from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.edits import optimizer
from reshard.errors import InputError, MismatchError
from reshard.gc import gc_paused
from reshard.planner.plan import Plan
from reshard.run import small_files
from reshard.run.checks.by_file import WRITTEN, Scans
from reshard.run.checks.following import Follower
from reshard.run.checks.inputs import damage_gaps
from reshard.run.checks.scan import Scanner, Survey, describe_replica
from reshard.run.mover.stream import Traffic
from reshard.sources.detect import open_checkpoint
from reshard.storage import Reader


def measure(plan: Plan, scanner: Scanner) -> Traffic:
    """Give the plan's units what they need to know of whole tensors."""
    scanner = scanner.fresh()
    plan.units.measured = plan.units.measured or scanner.measure(plan.measures(), plan.source)
    return scanner.traffic


@gc_paused()
def follow(plan: Plan, target: Reader, scanner: Scanner) -> Follower:
    return Follower(plan, target, scanner, functools.partial(_open, plan))


def open_written(plan: Plan, target: Reader) -> Checkpoint:
    """Open a folder of the plan's format. Only its base says which tensors an adapter's arrays hold."""
    if plan.format.holds_adapter:
        return plan.format.read(target, target.files(), ReadOptions(written_as=plan.model))
    if "/" in plan.target.folder:  # its step has a folder for each model, and another job may add one
        return open_checkpoint(target.child(plan.target.folder))
    return open_checkpoint(target)


def _open(plan: Plan, target: Reader) -> Checkpoint:
    with gc_paused():
        written = dataclasses.replace(open_written(plan, target), name=WRITTEN)
        if not plan.source.training:
            return written
        written = padding_rows.as_written(written, plan.recipes)
        return optimizer.keep(written, optimizer.read_state(written))


def check_run_files(plan: Plan, target: Reader, hashes: Mapping[str, str]) -> None:
    """Read back the files beside the weights of a run that is to resume. They hold state that no tensor does."""
    if not plan.source.training:
        return
    found = small_files.stored_hashes(target, target.files(), plan.target.small_files)
    for path in plan.target.small_files:
        if found.get(path) != hashes[path]:
            raise MismatchError(
                f"Read back from {target.url}, {path} differs from the source. Run it again, with --overwrite."
            )


def read_back(
    plan: Plan, target: Reader, expected: Mapping[str, Any], scanner: Scanner, follower: Follower | None = None
) -> dict[str, Any]:
    """Open the target as a stranger would, and compare it with a manifest's `tensors`. A difference raises.

    So does damage that is not accepted. That is the source's, so the bytes that were moved are still good.
    """
    scanner = scanner.fresh()
    try:
        written, survey = _survey(plan, target, scanner, follower)
    except InputError as error:
        raise MismatchError(f"The target cannot be read back: {error}") from error
    actual = as_recorded(written, survey)
    faults = [
        f"{name} differs from the source" for name in {**expected, **actual} if actual.get(name) != expected.get(name)
    ]
    if written.training != plan.source.training:
        faults.append("the run's progress differs from the source's")
    faults += [describe_replica(replica, written) for replica in survey.unequal]
    if faults:
        raise MismatchError(
            f"Read back from {target.url}, {faults[0]} ({len(faults)} in all). Run it again, with --overwrite."
        )
    damaged = damage_gaps(plan, written, survey.tallies, scanner)
    gaps.require_accepted(damaged, plan.request.accept)
    proof: dict[str, Any] = {"ok": True, "tensors": len(actual), "replicas": len(written.replicas)}
    proof["read_bytes"] = scanner.traffic.bytes
    if damaged:
        proof["differences"] = gaps.rows(damaged, plan.request.accept)
    return proof


def _survey(plan: Plan, target: Reader, scanner: Scanner, follower: Follower | None) -> tuple[Checkpoint, Survey]:
    """Open the target, and read it unless the follower has done so already."""
    survey = None
    if follower:
        written, survey = follower.outcome(target, scanner.traffic)
    else:
        written = _open(plan, target)
    return written, survey or Scans(written, plan.budget).run(scanner)


@gc_paused()
def as_recorded(checkpoint: Checkpoint, survey: Survey) -> dict[str, dict[str, Any]]:
    """The checkpoint's tensors as a manifest lists them."""
    aliases = checkpoint.aliases
    return {
        name: {"dtype": tensor.dtype, "shape": list(tensor.shape), "digest": digest.text(survey.digests[name])}
        for name, tensor in checkpoint.stored.items()
        if name not in aliases
    }
