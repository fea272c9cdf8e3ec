"""reshard.json: where a checkpoint came from, what was left behind, and what has been proved of it."""

import json
from collections.abc import Mapping
from typing import Any

from reshard import digest
from reshard.containers.documents import json_object
from reshard.errors import InputError
from reshard.formats.side_files import MANIFEST
from reshard.planner import plan as planner
from reshard.planner.plan import Plan
from reshard.run import small_files
from reshard.storage import Store
from reshard.version import __version__

VERSION = 1
MAX_LISTED = 100  # dropped keys for each rule; a MoE has tens of thousands of _extra_state


def identity(plan: Plan, options: Mapping[str, Any]) -> dict[str, Any]:
    """What decides the target's bytes. Equal identities give equal units."""
    source = plan.source
    used = {part.blob.path for tensor in source.tensors.values() if not tensor.store for part in tensor.parts}
    return {
        "source": {
            "url": source.store.url,
            "format": source.format,
            "files": {path: list(source.files[path]) for path in sorted(used)},
        },
        "adapter": source.adapter
        and {"url": source.adapter.url, "files": {p: list(i) for p, i in source.adapter_files.items()}},
        "options": dict(options),
        "planner_version": planner.VERSION,
        "small_files": small_files.hashes(plan.target.every_small_file()),
    }


def build(plan: Plan, job: Mapping[str, Any], after: Mapping[str, int], before: Mapping[str, int]) -> dict[str, Any]:
    """`job` is the identity. `after` and `before` are digests, and empty if none were taken."""
    tensors = {}
    for name, (op, shape) in plan.recipes.items():
        tensors[name] = {"dtype": op.dtype, "shape": list(shape)}
        if name in after:
            tensors[name]["digest"] = digest.text(after[name])
    stored = plan.source.tensors
    return {
        "format_version": VERSION,
        "reshard_version": __version__,
        "format": plan.format,
        "family": plan.model.family.model_type,
        **job,
        "multipliers": _multipliers(plan),
        "dropped": {
            rule: {"count": len(keys), "keys": sorted(keys)[:MAX_LISTED]} for rule, keys in plan.source.dropped.items()
        },
        "warnings": plan.source.warnings + plan.target.warnings,
        "verify": {"level": "none"},
        "files": sorted(plan.paths()),
        "digest_version": digest.VERSION,
        "tensors": tensors,
        "changed_from": {n: {"dtype": stored[n].dtype, "digest": digest.text(before[n])} for n in sorted(before)},
    }


def write(target: Store, manifest: Mapping[str, Any]) -> None:
    """Two levels of indentation, then one line for each tensor or file."""
    lines = []
    for key, value in manifest.items():
        text = json.dumps(value)
        if isinstance(value, dict) and value:
            text = "{\n" + ",\n".join(f"    {json.dumps(k)}: {json.dumps(v)}" for k, v in value.items()) + "\n  }"
        lines.append(f"  {json.dumps(key)}: {text}")
    target.put(MANIFEST, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def read(target: Store) -> dict[str, Any] | None:
    data = target.get(MANIFEST)
    if data is None:
        return None
    manifest = json_object(data, target.name(MANIFEST))
    version = manifest.get("format_version")
    if type(version) is int and version > VERSION:
        raise InputError(f"{target.name(MANIFEST)} has format version {version}. Upgrade reshard to read it.")
    if version != VERSION or not isinstance(manifest.get("files"), list):
        raise InputError(f"{target.name(MANIFEST)} is damaged, or reshard did not write it. Choose another target.")
    return manifest


def _multipliers(plan: Plan) -> dict[str, float]:
    arch = plan.model.arch
    scales = {"embedding": arch.embedding_scale, "residual": arch.residual_scale, "logits_scaling": arch.logit_divisor}
    named = {name: value for name, value in scales.items() if value != 1}
    return named | ({"attention": arch.attention_scale} if arch.attention_scale else {})
