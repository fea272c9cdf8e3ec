"""The options whose values have a syntax of their own, as a flag spells them or as Python does."""

import json
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from reshard.errors import InputError
from reshard.families.fields import MAX_COUNT

ALL = "all"


def layers(given: object) -> tuple[int, ...]:
    text = ",".join(map(str, given)) if isinstance(given, Sequence) and not isinstance(given, str) else str(given)
    ranges = [re.fullmatch(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?", part) for part in text.split(",")]
    runs = [range(int(found[1]), int(found[2] or found[1]) + 1) if found else range(0) for found in ranges]
    numbers = [number for run in runs[: MAX_COUNT["layers"]] for number in run]
    if not all(runs) or numbers != sorted(set(numbers)):
        raise InputError(f"--layers is {text[:80]!r}. Give layers from 0, in order and once each, as in 0-3,60.")
    return tuple(numbers)


def settings(given: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    if isinstance(given, Mapping):
        given = [f"{key}={json.dumps(value, default=repr)}" for key, value in given.items()]
    found: dict[str, Any] = {}
    for pair in [given] if isinstance(given, str) else given:
        key, _, text = map(str.strip, pair.partition("="))
        if key in found:
            raise InputError(f"--set names {key} twice. Give it once.")
        try:
            found[key] = json.loads(text)
            json.dumps(found[key], allow_nan=False)
        except (ValueError, RecursionError):
            key = ""
        if not re.fullmatch(r"\w+(\.\w+)*", key):
            raise InputError(
                f"--set is {pair[:80]!r}. Give KEY=VALUE with a JSON value, as in rope_theta=1e6, use_cache=false or "
                "'hidden_act=\"gelu\"'."
            )
    return found


def weights(given: str | Sequence[float] | None, count: int) -> tuple[float, ...]:
    try:
        shares = tuple(
            map(float, given.split(",") if isinstance(given, str) else [1] * count if given is None else given)
        )
    except (TypeError, ValueError):
        shares = ()
    if len(shares) != count or not all(0 <= share < math.inf for share in shares) or not 0 < sum(shares) < math.inf:
        raise InputError(
            f"--weights is {given!r}. Give a number of 0 or more for each of the {count} sources, as in 1,1,2."
        )
    return shares


def iterations(given: object) -> int | list[int] | str | None:
    """One, several, or ALL."""
    if given is None or type(given) is int:
        return given
    listed = isinstance(given, Sequence) and not isinstance(given, str)
    text = ",".join(map(str, given)) if isinstance(given, Sequence) and listed else str(given).strip().lower()
    if text == ALL:
        return ALL
    if not re.fullmatch(r"[0-9]{1,18}(\s*,\s*[0-9]{1,18})*", text):
        raise InputError(f"--iteration is {text[:80]!r}. Give a number, several as in 100,200, or {ALL}.")
    numbers = list(dict.fromkeys(map(int, text.split(","))))
    return numbers if listed or "," in text else numbers[0]
