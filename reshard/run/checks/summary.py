"""Where in a model two checkpoints differ: by layer, and by kind of module."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

_IN_A_LAYER = re.compile(r"layers\.(?P<layer>[0-9]{1,9})\.(?:experts\.(?P<expert>[0-9]{1,9})\.)?(?P<rest>.+)")
_INNER_NUMBER = re.compile(r"\.[0-9]+(?=\.)")


class TensorPosition(NamedTuple):
    layer: int | None
    expert: int | None
    module: str


def position(name: str) -> TensorPosition:
    match = _IN_A_LAYER.fullmatch(name)
    if not match:
        return TensorPosition(None, None, name)
    if match["expert"] is None:
        return TensorPosition(int(match["layer"]), None, match["rest"])
    return TensorPosition(int(match["layer"]), int(match["expert"]), f"experts.{match['rest']}")


def tables(names: Iterable[str], errors: Mapping[str, float | None]) -> dict[str, list[dict[str, Any]]]:
    """`errors` has the largest error of each tensor that differs, or None where that cannot be measured."""
    by_layer: dict[int | None, list[str]] = {}
    by_module: dict[str, list[str]] = {}
    if errors:
        for name in dict.fromkeys([*names, *errors]):
            place = position(name)
            by_layer.setdefault(place.layer, []).append(name)
            by_module.setdefault(_INNER_NUMBER.sub("", place.module), []).append(name)
    return {"by_layer": _rows("layer", by_layer, errors), "by_module": _rows("module", by_module, errors)}


def _rows(heading: str, groups: Mapping[Any, list[str]], errors: Mapping[str, float | None]) -> list[dict[str, Any]]:
    """A row for each group in which a tensor differs."""
    rows = []
    for key, names in groups.items():
        different = [errors[name] for name in names if name in errors]
        if not different:
            continue
        measured = [error for error in different if error is not None]
        largest = max(measured) if len(measured) == len(different) else None
        rows.append({heading: key, "tensors": len(names), "different": len(different), "max_error": largest})
    return rows
