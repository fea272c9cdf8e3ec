"""Compare two checkpoints by digest, for both `verify` and `diff`."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.formats.checkpoint import Checkpoint
from reshard.formats.stored import SCALES
from reshard.model import Shape, logical_tensors
from reshard.planner import probes, recipes
from reshard.run.digests import Digester, describe_replica, in_store

A, B = 0, 1  # positions in Setup.stores


class Comparison(NamedTuple):
    shapes: dict[str, Shape]  # of the tensors that both hold
    only_in_a: list[str]
    only_in_b: list[str]
    mismatches: list[dict[str, Any]]  # in the model's order; each has "tensor", "kind" and "message"
    converted: set[str]  # tensors of A that were brought to B's type first
    read_bytes: int
    warnings: list[str]


def compare(a: Checkpoint, b: Checkpoint, digester: Digester) -> Comparison:
    """B is taken as a conversion of A: where their types differ, A's values are cast or quantised to B's type."""
    in_a, in_b = _shapes(a), _shapes(b)
    shapes = {name: shape for name, shape in in_a.items() if in_b.get(name) == shape}
    made: recipes.Recipes = {}
    kept: list[str] = []
    parts, foreign = {}, set()
    for name, shape in shapes.items():
        parts[name] = recipes.as_stored(b, name)
        alike = name not in a.merges and not a.from_master and parts[name] == recipes.as_stored(a, name)
        if alike and (name + SCALES not in b.tensors or a.fp8_block == b.fp8_block):
            kept += parts[name]
        elif name + SCALES in b.tensors and b.fp8_block:
            made |= recipes.quantised(name, recipes.values(a, name, "fp32"), shape, b.fp8_block)
        elif name in b.tensors:
            made[name] = recipes.Recipe(recipes.values(a, name, b.tensors[name].dtype), shape)
        else:
            foreign.add(name)
    first = digester.survey(a.tensors, kept, a.replicas, "Reading A")
    sums, traffic = digester.take(probes.whole(made, a.tensors, digester.budget), "Converting A")
    expected = first.digests | {key.tensor: value for key, value in sums.items()}
    second = digester.survey(in_store(b, B), expected, b.replicas, "Reading B")
    owners = {(shapes[name], expected[name]): name for name in reversed(shapes) if expected.get(name)}
    mismatches = []
    for name in in_a | in_b:
        if name not in shapes:
            mismatches.append(_unmatched(name, in_a.get(name), in_b.get(name)))
        elif name in foreign or any(expected[part] != second.digests[part] for part in parts[name]):
            mismatches.append(_different(name, owners.get((shapes[name], second.digests.get(name, 0)))))
    for checkpoint, survey in ((a, first), (b, second)):
        for replica in survey.unequal:
            message = describe_replica(replica, checkpoint)
            mismatches.append({"tensor": replica.part.piece.tensor, "kind": "replica", "message": message})
    if a.training and b.training:
        for field, first_value, second_value in zip(a.training._fields, a.training, b.training, strict=True):
            if first_value != second_value:
                message = f"The run's progress differs in its {field}: {first_value} in A, and {second_value} in B"
                mismatches.append(_record(field, "training", message))
    only_a, only_b = [name for name in in_a if name not in in_b], [name for name in in_b if name not in in_a]
    read_bytes = first.traffic.bytes + traffic.bytes + second.traffic.bytes
    converted = made.keys() & shapes.keys()
    return Comparison(shapes, only_a, only_b, mismatches, converted, read_bytes, _settings(a, b))


def _shapes(checkpoint: Checkpoint) -> dict[str, Shape]:
    state = {name: recipe.shape for name, recipe in recipes.optimizer_state(checkpoint).items()}
    return logical_tensors(checkpoint.model.arch) | state


def _unmatched(name: str, in_a: Shape | None, in_b: Shape | None) -> dict[str, Any]:
    if in_a and in_b:
        return _record(name, "shape", f"{name} has the shape {list(in_a)} in A and {list(in_b)} in B")
    return _record(name, "missing", f"{name} is missing from {'B' if in_a else 'A'}")


def _different(name: str, holds: str | None) -> dict[str, Any]:
    if holds is None or holds == name:
        return _record(name, "values", f"{name} differs")
    here, there = _position(name), _position(holds)
    what = f"{name} holds A's {holds}"
    if here["expert"] is not None and here | {"expert": there["expert"]} == there:
        what = f"layer {here['layer']}: expert {here['expert']} holds expert {there['expert']} ({name})"
    return _record(name, "misplaced", what) | {"holds": holds}


def _record(name: str, kind: str, message: str) -> dict[str, Any]:
    return {"tensor": name, **_position(name), "kind": kind, "message": message}


def _position(name: str) -> dict[str, Any]:
    words = name.split(".")
    if words[0] != "layers":
        return {"layer": None, "expert": None, "module": name}
    if words[2] == "experts":
        return {"layer": int(words[1]), "expert": int(words[3]), "module": ".".join(["experts", *words[4:]])}
    return {"layer": int(words[1]), "expert": None, "module": ".".join(words[2:])}


def _settings(a: Checkpoint, b: Checkpoint) -> list[str]:
    first: Mapping[str, Any] = dataclasses.asdict(a.model.arch)
    second = dataclasses.asdict(b.model.arch)
    return [
        f"The configs differ, which the bytes cannot show: {name} is {first[name]!r} in A and {second[name]!r} in B."
        for name in first
        if first[name] != second[name] and name not in ("max_positions", "mtp_layers", "ffn", "vision")
    ]
