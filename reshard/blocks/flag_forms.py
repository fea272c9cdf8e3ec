"""The ways in which Megatron-LM's command line takes an argument. Each gives the words for a name and its value."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

FlagForm = Callable[[str, Any], list[str]]


def usual(name: str, value: Any) -> list[str]:
    """A switch is given when it is on, and any other flag is followed by its value."""
    flag = _flag(name)
    if isinstance(value, bool):
        return [flag] if value else []
    if isinstance(value, list | tuple):
        return [flag, _layer_pattern(list(value))]
    if isinstance(value, str) and value.startswith("-"):  # a hybrid pattern that starts with an MLP
        return [f"{flag}={value}"]
    return [flag, str(value)]


def no_flag(name: str, value: Any) -> list[str]:
    return []


def on_by_default(name: str, value: Any) -> list[str]:
    return [] if value else [_flag(f"no_{name}")]


def turned_off_by(flag: str) -> FlagForm:
    """For a switch that is on by default, and whose flag does not follow from its name."""
    return lambda name, value: [] if value else [flag]


def renamed(flag_name: str) -> FlagForm:
    return lambda name, value: usual(flag_name, value)


def several_words(name: str, value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [_flag(name), *map(str, value)]
    return usual(name, value)


def with_commas(name: str, value: Any) -> list[str]:
    if isinstance(value, list | tuple):
        return [_flag(name), ",".join(map(str, value))]
    return usual(name, value)


def whole_number(name: str, value: Any) -> list[str]:
    """Rounding loses nothing unnoticed: a fraction is a gap, which the user has accepted."""
    return [_flag(name), str(max(round(value), 1))]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _layer_pattern(marks: list[int]) -> str:
    """A list of ones and zeros in the short form that Megatron-LM evaluates."""
    pairs = len(marks) // 2
    if len(marks) > 2 and marks[0] != marks[1] and marks == marks[:2] * pairs:
        return f"[{marks[0]},{marks[1]}]*{pairs}"
    return "+".join(f"[{mark}]*{len(list(run))}" for mark, run in groupby(marks))
