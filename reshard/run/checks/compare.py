"""Compare two checkpoints by digest, for both `verify` and `diff`."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from reshard.checkpoint import padding_rows
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.progress import shared_by_trainers
from reshard.model import STORAGE_ONLY, Shape, weights
from reshard.planner import recipes
from reshard.run.checks.distance import Measures, distances, measured_together
from reshard.run.checks.scan import Scanner, Survey, describe_replica
from reshard.run.checks.summary import position, tables

Mismatch = dict[str, Any]  # as results show it: each has "tensor", "kind" and "message"


class Comparison(NamedTuple):
    shapes: dict[str, Shape]  # of the tensors that both hold
    only_in_a: list[str]
    only_in_b: list[str]
    mismatches: list[Mismatch]  # in the model's order
    converted: set[str]  # tensors of A that were brought to B's type first
    warnings: list[str]
    measured: dict[str, Measures]  # the tensors whose distance is known already


def compare(a: Checkpoint, b: Checkpoint, scanner: Scanner, with_distances: bool = False) -> Comparison:
    """B is taken as a conversion of A: where their types differ, A's values are cast or quantised to B's type.

    `with_distances` measures on the way what it can, which saves `differences` a second read.
    """
    in_a = _shapes(a, b)
    in_b = _shapes(b, a)
    shapes = {name: shape for name, shape in in_a.items() if in_b.get(name) == shape}
    copied, to_convert = _expected_in_b(a, b, shapes)
    measured = measured_together(a, b, shapes, scanner) if with_distances else {}
    survey_a = scanner.survey(a, [name for name in copied if name not in measured], a.replicas, "Reading A")
    unmeasured = {name: recipe for name, recipe in to_convert.items() if name not in measured}
    expected = survey_a.digests | scanner.digests(unmeasured, a, "Converting A")
    survey_b = scanner.survey(b, expected, b.replicas, "Reading B")
    for name, measures in measured.items():
        expected[name] = measures.expected
        survey_b.digests[name] = measures.found
    unequal = {name: shape for name, shape in shapes.items() if not _is_as_expected(b, name, survey_b, expected)}
    for equal_all_the_same in (_by_another_rule, _converted_from_b):
        for name in equal_all_the_same(a, b, unequal, scanner):
            del unequal[name]

    by_contents = {(shapes[name], expected[name]): name for name in reversed(shapes) if expected.get(name)}
    mismatches = []
    for name in in_a | in_b:
        if name not in shapes:
            mismatches.append(_unmatched(name, in_a.get(name), in_b.get(name)))
        elif name in unequal:
            mismatches.append(_different(name, by_contents.get((shapes[name], survey_b.digests.get(name, 0)))))
    mismatches += _reshaped_keys(a, b, shapes)
    mismatches += _unequal_replicas(a, survey_a) + _unequal_replicas(b, survey_b)
    mismatches += _unequal_progress(a, b)
    return Comparison(
        shapes=shapes,
        only_in_a=[name for name in in_a if name not in in_b],
        only_in_b=[name for name in in_b if name not in in_a],
        mismatches=mismatches,
        converted={name for name in shapes if b.tensors[name].component_names(name)[0] in to_convert},
        warnings=_differing_settings(a, b),
        measured=measured,
    )


def differences(a: Checkpoint, b: Checkpoint, compared: Comparison, scanner: Scanner) -> list[Mismatch]:
    """By how much the values differ. Digests say nothing of what a cast has rounded, so that is measured too."""
    unequal = {one["tensor"]: one for one in compared.mismatches if one["kind"] in ("values", "misplaced")}
    shapes = {name: shape for name, shape in compared.shapes.items() if name in unequal or name in compared.converted}
    measured = {name: measures.distance for name, measures in compared.measured.items()}
    measured |= distances(a, b, {name: shape for name, shape in shapes.items() if name not in measured}, scanner)
    rows = []
    for name in shapes:
        distance = measured[name]
        if name in unequal:
            row = unequal[name]
        elif distance.unequal:
            row = {"tensor": name, "kind": "rounding", "message": f"{name} differs by rounding"}
        else:
            continue
        rows.append(row | distance.to_dict() | {"values": distance.unequal})
    return rows + [one for one in compared.mismatches if one["kind"] in ("shape", "replica")]


def summary(compared: Comparison, different: list[Mismatch]) -> dict[str, list[dict[str, Any]]]:
    """How many tensors differ, and by how much at most, in each layer and in each kind of module."""
    errors = {row["tensor"]: row.get("max_error") for row in different}
    errors |= dict.fromkeys([*compared.only_in_a, *compared.only_in_b])
    return tables(compared.shapes, errors)


def _expected_in_b(a: Checkpoint, b: Checkpoint, shapes: Mapping[str, Shape]) -> tuple[list[str], recipes.Recipes]:
    """B's stored tensors that should be copies of A's, and the recipes that should give the others."""
    copied = []
    to_convert: recipes.Recipes = {}
    for name, shape in shapes.items():
        if _is_stored_alike(a, b, name):
            copied += b.tensors[name].component_names(name)
        else:
            to_convert |= _as_in(a, b, name, shape)
    return copied, to_convert


def _is_as_expected(b: Checkpoint, name: str, survey: Survey, expected: Mapping[str, int]) -> bool:
    components = b.tensors[name].component_names(name)
    return all(stored in expected and expected[stored] == survey.digests[stored] for stored in components)


def _is_stored_alike(a: Checkpoint, b: Checkpoint, name: str) -> bool:
    """Whether equal values would be equal bits."""
    in_a = a.tensors[name]
    in_b = b.tensors[name]
    if in_a.updates or a.from_master or in_a.encoding != in_b.encoding:
        return False
    return [stored.dtype for stored in in_a.components] == [stored.dtype for stored in in_b.components]


def _as_in(source: Checkpoint, other: Checkpoint, name: str, shape: Shape) -> recipes.Recipes:
    """The source's tensor, stored as the other checkpoint stores it. Empty for a form that reshard does not write."""
    tensor = other.tensors[name]
    if tensor.encoding and not tensor.encoding.writable:
        return {}
    return recipes.encoded(source, name, shape, tensor.encoding, tensor.dtype)


def _by_another_rule(a: Checkpoint, b: Checkpoint, shapes: Mapping[str, Shape], scanner: Scanner) -> list[str]:
    """The tensors that a variant of B's encoding gives. No header says how a library chose its scales."""
    made = {}
    for name, shape in shapes.items():
        encoding = b.tensors[name].encoding
        if encoding:
            for variant in encoding.variants():
                made[name] = recipes.encoded(a, name, shape, variant, None)
    return _reproduced(made, a, b, scanner)


def _converted_from_b(a: Checkpoint, b: Checkpoint, shapes: Mapping[str, Shape], scanner: Scanner) -> list[str]:
    """The tensors of A that B's give: by dequantising, or through a format's encoding, which can round both ways."""
    made = {}
    for name, shape in shapes.items():
        in_a = a.tensors[name]
        in_b = b.tensors[name]
        lossy = in_a.encoding is not None and (in_a.is_quantised or in_b.is_quantised)
        if in_a.encoding != in_b.encoding and not (lossy or in_a.updates or a.from_master):
            made[name] = _as_in(b, a, name, shape)
    return _reproduced(made, b, a, scanner)


def _reproduced(
    made: Mapping[str, recipes.Recipes], source: Checkpoint, other: Checkpoint, scanner: Scanner
) -> list[str]:
    """The tensors of which the other checkpoint holds what these recipes make from the source."""
    every_recipe: recipes.Recipes = {}
    for components in made.values():
        every_recipe |= components
    converted = scanner.digests(every_recipe, source, "Converting")
    stored = scanner.survey(other, every_recipe, [], "Reading").digests
    names = []
    for name, components in made.items():
        if components and all(converted[component] == stored[component] for component in components):
            names.append(name)
    return names


def _shapes(checkpoint: Checkpoint, other: Checkpoint) -> dict[str, Shape]:
    """The tensors to compare. One that not every format holds counts only where both do."""
    shapes = {}
    for name, weight in weights(checkpoint.model.arch).items():
        if weight.start is None or (name in checkpoint.tensors and name in other.tensors):
            shapes[name] = weight.shape
    for name in checkpoint.activation_scales:
        if name in other.tensors:
            shapes[name] = checkpoint.tensors[name].main.shape
    return shapes | padding_rows.kept_shapes(checkpoint) | recipes.optimizer_state(checkpoint)


def _unmatched(name: str, in_a: Shape | None, in_b: Shape | None) -> Mismatch:
    if in_a and in_b:
        return _mismatch(name, "shape", f"{name} has the shape {list(in_a)} in A and {list(in_b)} in B")
    return _mismatch(name, "missing", f"{name} is missing from {'B' if in_a else 'A'}")


def _different(name: str, holds: str | None) -> Mismatch:
    """`holds` is the tensor of A whose values B has under this name, if there is one."""
    if holds is None or holds == name:
        return _mismatch(name, "values", f"{name} differs")
    here = position(name)
    there = position(holds)
    message = f"{name} holds A's {holds}"
    if here.expert is not None and here._replace(expert=there.expert) == there:
        message = f"layer {here.layer}: expert {here.expert} holds expert {there.expert} ({name})"
    return _mismatch(name, "misplaced", message) | {"holds": holds}


def _reshaped_keys(a: Checkpoint, b: Checkpoint, shapes: Mapping[str, Shape]) -> list[Mismatch]:
    """Tensors that go by their keys can have one logical shape and two stored ones, since first axes are joined."""
    in_a = {keyed.key: keyed.shape for keyed in a.model.arch.keyed}
    mismatches = []
    for keyed in b.model.arch.keyed:
        if keyed.key in shapes and in_a.get(keyed.key, keyed.shape) != keyed.shape:
            mismatches.append(_unmatched(keyed.key, in_a[keyed.key], keyed.shape))
    return mismatches


def _unequal_replicas(checkpoint: Checkpoint, survey: Survey) -> list[Mismatch]:
    return [
        {"tensor": replica.part.piece.tensor, "kind": "replica", "message": describe_replica(replica, checkpoint)}
        for replica in survey.unequal
    ]


def _unequal_progress(a: Checkpoint, b: Checkpoint) -> list[Mismatch]:
    if not (a.training and b.training):
        return []
    of_a = a.training._asdict()
    of_b = b.training._asdict()
    if a.training.trainer != b.training.trainer:
        of_a = shared_by_trainers(a.training)
        of_b = shared_by_trainers(b.training)
    mismatches = []
    for field, in_a in of_a.items():
        if in_a != of_b[field]:
            message = f"The run's progress differs in its {field}: {in_a!s:.999} in A, and {of_b[field]!s:.999} in B"
            mismatches.append(_mismatch(field, "training", message))
    return mismatches


def _mismatch(name: str, kind: str, message: str) -> Mismatch:
    return {"tensor": name, **position(name)._asdict(), "kind": kind, "message": message}


def _differing_settings(a: Checkpoint, b: Checkpoint) -> list[str]:
    idle = ("max_positions", "mtp_layers", "ffn", "vision", "keyed", *STORAGE_ONLY)
    warnings = []
    for name in a.model.arch.values() | b.model.arch.values():
        in_a = a.model.arch.get(name)
        in_b = b.model.arch.get(name)
        if name not in idle and in_a != in_b:
            warnings.append(
                f"The configs differ, which the bytes cannot show: {name} is {in_a!r} in A and {in_b!r} in B."
            )
    return warnings
