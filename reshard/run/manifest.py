"""reshard.json: where a checkpoint came from, what was left behind, and what has been proved of it."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from reshard import digest, gaps
from reshard.checkpoint.side_files import MANIFEST
from reshard.containers.documents import json_object
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.gc import gc_paused
from reshard.ops.base import Distance
from reshard.planner.plan import Plan
from reshard.run import redact, small_files
from reshard.run.commit.stamps import stamp
from reshard.run.identity import without_locations
from reshard.storage import Reader, Writer, safe_path
from reshard.version import __version__

VERSION = 3
LEVELS = ("bytes", "forward")
WORST = 5
MAX_LISTED = 100  # dropped keys for each rule; a MoE has tens of thousands of _extra_state
_MESSAGES = ("dropped", "filled", "folded", "warnings", "verify")  # the keys whose text can name a location


@gc_paused()
def build(
    plan: Plan,
    identity: Mapping[str, Any],
    after: Mapping[str, int],
    before: Mapping[str, int],
    checks: Mapping[str, Any],
) -> dict[str, Any]:
    """The manifest of a job. `after` has the digests of the target, and `before` of the tensors that it has changed.

    Both are empty if no digests were taken.
    """
    tensors = {}
    for name, ((op, shape), _, _) in plan.recipes.shared.items():
        tensors[name] = {"dtype": op.dtype, "shape": list(shape)}
        if name in after or (after and 0 in shape):  # no mover sees a tensor with no elements
            tensors[name]["digest"] = digest.text(after.get(name, 0))
    stored = plan.source.stored
    changed_from = {name: {"dtype": stored[name].dtype, "digest": digest.text(before[name])} for name in sorted(before)}
    return {
        "format_version": VERSION,
        "reshard_version": __version__,
        "format": plan.format.name,
        "family": plan.model.family_name,
        **_guess(plan),
        **identity,
        "multipliers": _multipliers(plan),
        "dropped": {
            rule: {"count": len(keys), "keys": sorted(keys)[:MAX_LISTED]} for rule, keys in plan.source.dropped.items()
        },
        "filled": plan.source.filled,
        "folded": plan.source.folded,
        "warnings": plan.warnings,
        "accepted": [],
        "verify": proof(checks),
        "quantisation": None,
        "files": sorted(plan.paths()),
        "digest_version": digest.VERSION,
        "tensors": tensors,
        "changed_from": changed_from,
    }


def finished(
    record: Mapping[str, Any], plan: Plan, target: Reader, checks: Mapping[str, Any], late_gaps: Iterable[gaps.Gap]
) -> dict[str, Any]:
    """The record as it is to be written, with the latest checks and the gaps that the work has found."""
    record = {**record, "verify": proof(checks), "accepted": gaps.names([*plan.gaps, *late_gaps])}
    if not plan.format.gets_uploaded:
        return record
    stores = [target, *plan.source.stores().values(), *(file.store for file in plan.model.side_files.origins())]
    messages = {key: record[key] for key in _MESSAGES if key in record}
    return {**without_locations(record), **redact.removed(messages, stores)}


def evidence(plan: Plan, record: Mapping[str, Any], written: Reader) -> dict[str, Any]:
    """Further keys, by which a later job knows these weights where the tensors' digests cannot tell it."""
    if plan.format.holds_adapter:  # nothing opens its tensors without this job's source
        return {"weight_hashes": small_files.stored_hashes(written, written.files(), plan.sizes)}
    if written.remote and not has_digests(record):  # a disk keeps the stamp outside the file
        return {"stamp": stamp(written.files(), plan.sizes)}
    return {}


def weight_hashes(manifest: Mapping[str, Any]) -> Mapping[str, Any]:
    return fields(manifest.get("weight_hashes"))


def weight_paths(manifest: Mapping[str, Any]) -> list[str]:
    return [path for path in manifest["files"] if path not in manifest["small_files"]]


def failed_read_back(message: str) -> dict[str, Any]:
    """Checks that say no more than that the read-back has failed."""
    return {"bytes": {"ok": False, "first_mismatch": {"message": message}}}


def accepted_damage(checks: Mapping[str, Any]) -> list[gaps.Gap]:
    """What the read-back among these checks found and went on with."""
    return gaps.of_rows(fields(checks.get("bytes")).get("differences") or [])


def quantisation(plan: Plan, losses: Mapping[str, Distance]) -> dict[str, Any] | None:
    """What quantising has lost, and in which tensors the most."""
    if not losses:
        return None
    rows = []
    for name, loss in losses.items():
        if loss.squared_norm:
            rows.append({"tensor": name.partition("#")[0], **_rounded(loss)})
    rows.sort(key=lambda row: (-(row["relative_error"] or 0), row["tensor"]))
    total = sum(losses.values(), Distance(0))
    return {"dtype": plan.request.dtype, "tensors": len(losses), **_rounded(total), "worst": rows[:WORST]}


def _rounded(loss: Distance) -> dict[str, Any]:
    """To three digits, since the last digits of a sum would vary with the workers."""
    return {key: float(f"{value:.3g}") if value else value for key, value in loss.to_dict().items()}


def proof(checks: Mapping[str, Any]) -> dict[str, Any]:
    """The `verify` of a result or a manifest, from the latest check at each level."""
    levels = [level for level in LEVELS if level in checks]
    if not levels:
        return {"level": "none"}
    failed = [checks[level]["first_mismatch"] for level in levels if not checks[level]["ok"]]
    result = {"level": levels[-1], "ok": not failed, **{level: checks[level] for level in levels}}
    if failed or "forward" in checks:
        result["first_mismatch"] = failed[0] if failed else None
    if "forward" in checks:
        result["world_size"] = checks["forward"]["world_size"]
    return result


def checks(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The latest check at each level, as a manifest records it."""
    return {level: manifest["verify"][level] for level in LEVELS if level in manifest["verify"]}


def has_digests(manifest: Mapping[str, Any]) -> bool:
    return all(isinstance(tensor, dict) and "digest" in tensor for tensor in manifest["tensors"].values())


def write(target: Writer, manifest: Mapping[str, Any]) -> None:
    """Write it with two levels of indentation, and so one line for each tensor or file."""
    lines = []
    for key, value in manifest.items():
        text = json.dumps(value)
        if isinstance(value, dict) and value:
            entries = [f"    {json.dumps(name)}: {json.dumps(entry)}" for name, entry in value.items()]
            text = "{\n" + ",\n".join(entries) + "\n  }"
        lines.append(f"  {json.dumps(key)}: {text}")
    target.put(MANIFEST, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read(target: Reader) -> dict[str, Any] | None:
    data = target.get(MANIFEST)
    if data is None:
        return None
    manifest = json_object(data, target.name(MANIFEST))
    version = manifest.get("format_version")
    if type(version) is int and version > VERSION:
        raise InputError(f"{target.name(MANIFEST)} has format version {version}. Upgrade reshard to read it.")
    # Earlier versions lack parts of the identity, so their bytes are proved before they are kept.
    kinds = {"files": list, "small_files": dict, "tensors": dict, "verify": dict}
    if version not in (1, 2, VERSION) or not all(isinstance(manifest.get(key), kind) for key, kind in kinds.items()):
        raise InputError(f"{target.name(MANIFEST)} is damaged, or reshard did not write it. Choose another target.")
    for path in manifest["files"]:
        safe_path(path, target.name(MANIFEST))
    return manifest


def _guess(plan: Plan) -> dict[str, Any]:
    """The model_type that the family stands in for, if it does."""
    guess = plan.model.family.guess
    if guess is None:
        return {}
    return {"guess": {"model_type": guess.model_type, "family": guess.family, "switches": dict(guess.switches)}}


def _multipliers(plan: Plan) -> dict[str, float]:
    arch = plan.model.arch
    scales = {"embedding": arch.embedding_scale, "residual": arch.residual_scale, "logits_scaling": arch.logit_divisor}
    named = {name: value for name, value in scales.items() if value != 1}
    if arch.attention_scale:
        named["attention"] = arch.attention_scale
    return named
