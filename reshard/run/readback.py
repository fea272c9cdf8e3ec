"""The checks on either side of the move: the source's replicas before, and the written bytes after."""

from collections.abc import Mapping
from typing import Any

from reshard import digest
from reshard.errors import InputError, MismatchError
from reshard.formats.checkpoint import ReadOptions
from reshard.formats.megatron.optimizer import attach
from reshard.formats.open import open_checkpoint
from reshard.gc import gc_paused
from reshard.ops.base import Copy
from reshard.planner import probes
from reshard.planner.plan import Plan
from reshard.run.digests import Digester, describe_replica, in_store
from reshard.run.masters import check_masters
from reshard.run.mover.stream import Traffic
from reshard.storage import Store

WEIGHTS = 2  # the position in Setup.stores of the target's folder of weights


def check_replicas(plan: Plan, digester: Digester, thorough: bool) -> Traffic:
    """Refuse a source whose copies of one tensor differ: whichever we kept, the other would be lost."""
    survey = digester.survey(plan.source.tensors, (), plan.replicas(thorough), "Comparing copies")
    if survey.unequal:
        replica = survey.unequal[0]
        remedy = (
            "If the model is not tied, give a config with tie_word_embeddings false; if the copy is an MTP layer's, "
            "use --mtp drop."
            if replica.tied
            else "The ranks disagree, so use another save."
        )
        if not replica.first_key:
            remedy = "The model may have learnt to use them. To lose them all the same, give --drop-dummy-heads."
        raise InputError(f"{describe_replica(replica, plan.source)}. {remedy}")
    proof = check_masters(plan.source, digester)  # in a flat buffer, a master weight is a copy too
    return Traffic(survey.traffic.bytes + proof.bytes, survey.traffic.requests + proof.requests)


def check_values(plan: Plan, digester: Digester) -> None:
    """Meet now whatever a change of values would refuse later, such as a weight too large for fp16."""
    changed = {name: recipe for name, recipe in plan.recipes.items() if not isinstance(recipe.op, Copy)}
    digester.take(probes.whole(changed, plan.source.tensors, plan.budget), "Checking values")


def source_digests(plan: Plan, digester: Digester) -> dict[str, int]:
    """What each target tensor's digest should be, for a target that was moved without taking them."""
    sums, _ = digester.take(probes.whole(plan.recipes, plan.source.tensors, plan.budget), "Reading the source")
    return {key.tensor: value for key, value in sums.items()}


def read_back(plan: Plan, target: Store, expected: Mapping[str, Any], digester: Digester) -> dict[str, Any]:
    """Open the target as a stranger would, and compare it with a manifest's `tensors`. A difference raises."""
    try:
        with gc_paused():
            written = open_checkpoint(target, ReadOptions())
            if plan.source.training:
                written = attach.keep(written, attach.read_state(written))
        survey = digester.survey(in_store(written, WEIGHTS), written.tensors, written.replicas, "Reading back")
    except InputError as error:
        raise MismatchError(f"The target cannot be read back: {error}") from error
    found = {
        name: {"dtype": tensor.dtype, "shape": list(tensor.shape), "digest": digest.text(survey.digests[name])}
        for name, tensor in written.tensors.items()
    }
    faults = [
        f"{name} differs from the source" for name in {**expected, **found} if found.get(name) != expected.get(name)
    ]
    faults += ["the run's progress differs from the source's"] * (written.training != plan.source.training)
    faults += [describe_replica(replica, written) for replica in survey.unequal]
    if faults:
        raise MismatchError(
            f"Read back from {target.url}, {faults[0]} ({len(faults)} in all). Run it again, with --overwrite."
        )
    return {"ok": True, "tensors": len(found), "replicas": len(written.replicas), "read_bytes": survey.traffic.bytes}
