"""Compare two checkpoints by digest, for both `verify` and `diff`."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.model import STORAGE_ONLY, Shape, weights
from reshard.planner import recipes
from reshard.run.checks.distance import distances
from reshard.run.checks.scan import Scanner, describe_replica


class Comparison(NamedTuple):
    shapes: dict[str, Shape]  # of the tensors that both hold
    only_in_a: list[str]
    only_in_b: list[str]
    mismatches: list[dict[str, Any]]  # in the model's order; each has "tensor", "kind" and "message"
    converted: set[str]  # tensors of A that were brought to B's type first
    warnings: list[str]


def compare(a: Checkpoint, b: Checkpoint, scanner: Scanner) -> Comparison:
    """B is taken as a conversion of A: where their types differ, A's values are cast or quantised to B's type."""
    in_a = _shapes(a, b)
    in_b = _shapes(b, a)
    shapes = {name: shape for name, shape in in_a.items() if in_b.get(name) == shape}
    made: recipes.Recipes = {}
    kept: list[str] = []
    for name, shape in shapes.items():
        if _is_stored_alike(a, b, name):
            kept += b.tensors[name].component_names(name)
        else:
            made |= _as_in(a, b, name, shape)
    first = scanner.survey(a, kept, a.replicas, "Reading A")
    expected = first.digests | scanner.digests(made, a, "Converting A")
    second = scanner.survey(b, expected, b.replicas, "Reading B")
    unequal = {
        name: shape
        for name, shape in shapes.items()
        if any(
            part not in expected or expected[part] != second.digests[part]
            for part in b.tensors[name].component_names(name)
        )
    }
    for others in (_by_another_rule, _converted_from_b):
        for name in others(a, b, unequal, scanner):
            del unequal[name]
    owners = {(shapes[name], expected[name]): name for name in reversed(shapes) if expected.get(name)}
    mismatches = []
    for name in in_a | in_b:
        if name not in shapes:
            mismatches.append(_unmatched(name, in_a.get(name), in_b.get(name)))
        elif name in unequal:
            mismatches.append(_different(name, owners.get((shapes[name], second.digests.get(name, 0)))))
    stored = {keyed.key: keyed.shape for keyed in a.model.arch.keyed}  # logical ones have their first axes joined
    mismatches += [
        _unmatched(key, stored[key], shape)
        for key, shape, *_ in b.model.arch.keyed
        if key in shapes and stored.get(key, shape) != shape
    ]
    for checkpoint, survey in ((a, first), (b, second)):
        for replica in survey.unequal:
            message = describe_replica(replica, checkpoint)
            mismatches.append({"tensor": replica.part.piece.tensor, "kind": "replica", "message": message})
    if a.training and b.training:
        for field, first_value, second_value in zip(a.training._fields, a.training, b.training, strict=True):
            if first_value != second_value:
                message = f"The run's progress differs in its {field}: {first_value} in A, and {second_value} in B"
                mismatches.append(_record(field, "training", message))
    only_a = [name for name in in_a if name not in in_b]
    only_b = [name for name in in_b if name not in in_a]
    converted = {name for name in shapes if b.tensors[name].component_names(name)[0] in made}
    return Comparison(shapes, only_a, only_b, mismatches, converted, _settings(a, b))


def differences(a: Checkpoint, b: Checkpoint, compared: Comparison, scanner: Scanner) -> list[dict[str, Any]]:
    """By how much the values differ. Digests say nothing of what a cast has rounded, so that is measured too."""
    unequal = {m["tensor"]: m for m in compared.mismatches if m["kind"] in ("values", "misplaced")}
    shapes = {name: shape for name, shape in compared.shapes.items() if name in unequal or name in compared.converted}
    measured = distances(a, b, shapes, scanner)
    return [
        (unequal.get(name) or {"tensor": name, "kind": "rounding", "message": f"{name} differs by rounding"})
        | measured[name].to_dict()
        | {"values": measured[name].unequal}
        for name in shapes
        if measured[name].unequal or name in unequal
    ] + [m for m in compared.mismatches if m["kind"] in ("shape", "replica")]


def summary(compared: Comparison, different: list[dict[str, Any]]) -> dict[str, list[dict[str, Any]]]:
    """How many tensors differ, and by how much at most, in each layer and in each kind of module."""
    errors = {found["tensor"]: found.get("max_error") for found in different}
    errors |= dict.fromkeys([*compared.only_in_a, *compared.only_in_b])
    groups: dict[str, dict[Any, list[str]]] = {"layer": {}, "module": {}}
    for name in {**compared.shapes, **errors} if errors else ():
        position = _position(name)
        for by, names in groups.items():
            names.setdefault(position[by] if by == "layer" else re.sub(r"\.[0-9]+(?=\.)", "", position[by]), []).append(
                name
            )

    def row(by: str, key: Any, names: list[str]) -> dict[str, Any]:
        found = [errors[name] for name in names if name in errors]
        largest = None if None in found else max(found, default=0)  # type: ignore[type-var]
        return {by: key, "tensors": len(names), "different": len(found), "max_error": largest}

    rows = {by: [row(by, *group) for group in names.items()] for by, names in groups.items()}
    return {f"by_{by}": [row for row in held if row["different"]] for by, held in rows.items()}


def _is_stored_alike(a: Checkpoint, b: Checkpoint, name: str) -> bool:
    """Whether equal values would be equal bits."""
    in_a = a.tensors[name]
    in_b = b.tensors[name]
    if in_a.updates or a.from_master or in_a.encoding != in_b.encoding:
        return False
    return [stored.dtype for stored in in_a.components] == [stored.dtype for stored in in_b.components]


def _as_in(source: Checkpoint, model: Checkpoint, name: str, shape: Shape) -> recipes.Recipes:
    """The source's tensor, stored as the other checkpoint stores it. Empty for a form that we do not write."""
    encoding = model.tensors[name].encoding
    dtype = model.tensors[name].dtype
    return recipes.encoded(source, name, shape, encoding, dtype) if not encoding or encoding.writable else {}


def _by_another_rule(a: Checkpoint, b: Checkpoint, shapes: Mapping[str, Shape], scanner: Scanner) -> list[str]:
    """No header says how a library chose its scales."""
    variants = {name: other for name in shapes if (kind := b.tensors[name].encoding) for other in kind.variants()}
    return _alike(
        {name: recipes.encoded(a, name, shapes[name], kind, None) for name, kind in variants.items()}, a, b, scanner
    )


def _converted_from_b(a: Checkpoint, b: Checkpoint, shapes: Mapping[str, Shape], scanner: Scanner) -> list[str]:
    """A may have been made from B: by dequantising, or through a format's own encoding, which can round both ways."""
    made = {}
    for name, shape in shapes.items():
        kind = a.tensors[name].encoding
        other = b.tensors[name].encoding
        lossy = kind and (kind.quantised or (other and other.quantised))
        if kind != other and not (lossy or a.tensors[name].updates or a.from_master):
            made[name] = _as_in(b, a, name, shape)
    return _alike(made, b, a, scanner)


def _alike(made: Mapping[str, recipes.Recipes], source: Checkpoint, other: Checkpoint, scanner: Scanner) -> list[str]:
    """The tensors of which the other checkpoint holds what these recipes make from the source."""
    parts = {part: recipe for one in made.values() for part, recipe in one.items()}
    converted = scanner.digests(parts, source, "Converting")
    held = scanner.survey(other, parts, [], "Reading").digests
    return [name for name, one in made.items() if one and all(converted[part] == held[part] for part in one)]


def _shapes(checkpoint: Checkpoint, other: Checkpoint) -> dict[str, Shape]:
    """A tensor that not every format holds counts only where both do."""
    held = weights(checkpoint.model.arch).items()
    shapes = {n: w.shape for n, w in held if w.start is None or (n in checkpoint.tensors and n in other.tensors)}
    scales = {n: checkpoint.stored[n].shape for n in checkpoint.activation_scales if n in other.tensors}
    return shapes | scales | recipes.optimizer_state(checkpoint)


def _unmatched(name: str, in_a: Shape | None, in_b: Shape | None) -> dict[str, Any]:
    if in_a and in_b:
        return _record(name, "shape", f"{name} has the shape {list(in_a)} in A and {list(in_b)} in B")
    return _record(name, "missing", f"{name} is missing from {'B' if in_a else 'A'}")


def _different(name: str, holds: str | None) -> dict[str, Any]:
    if holds is None or holds == name:
        return _record(name, "values", f"{name} differs")
    here = _position(name)
    there = _position(holds)
    what = f"{name} holds A's {holds}"
    if here["expert"] is not None and here | {"expert": there["expert"]} == there:
        what = f"layer {here['layer']}: expert {here['expert']} holds expert {there['expert']} ({name})"
    return _record(name, "misplaced", what) | {"holds": holds}


def _record(name: str, kind: str, message: str) -> dict[str, Any]:
    return {"tensor": name, **_position(name), "kind": kind, "message": message}


def _position(name: str) -> dict[str, Any]:
    found = re.fullmatch(r"layers\.([0-9]{1,9})\.(?:experts\.([0-9]{1,9})\.)?(.+)", name)
    if not found:
        return {"layer": None, "expert": None, "module": name}
    layer, expert, rest = found.groups()
    if expert is None:
        return {"layer": int(layer), "expert": None, "module": rest}
    return {"layer": int(layer), "expert": int(expert), "module": f"experts.{rest}"}


def _settings(a: Checkpoint, b: Checkpoint) -> list[str]:
    one = a.model.arch
    two = b.model.arch
    idle = ("max_positions", "mtp_layers", "ffn", "vision", "keyed", *STORAGE_ONLY)
    pairs = {name: (one.get(name), two.get(name)) for name in one.values() | two.values() if name not in idle}
    return [
        f"The configs differ, which the bytes cannot show: {name} is {first!r} in A and {second!r} in B."
        for name, (first, second) in pairs.items()
        if first != second
    ]
