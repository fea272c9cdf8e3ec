"""The syntaxes of the options' values. Each parser takes a value as a flag or as Python gives it, and that flag."""

import itertools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from reshard.errors import InputError
from reshard.nesting import MAX_DEPTH, is_deeper
from reshard.options.steps import LATEST, LastSteps, StepRange, parse_steps
from reshard.text import parse_size

ALL = "all"
_COUNT_LIMIT = 2**20
_ROW_LIMIT = 2**31
_LAYER_RANGE = re.compile(r"\s*([0-9]{1,4})\s*(?:-\s*([0-9]{1,4})\s*)?")


class Syntax(NamedTuple):
    parse: Callable[[Any, str], Any]
    metavar: str | None = None  # what stands for the value in --help
    flag_type: type = str  # of the value on a command line. A flag of type bool takes none
    repeats: bool = False  # whether the flag can be given several times


def _unchanged(given: object, flag: str) -> object:
    return given


def _truth(given: object, flag: str) -> bool:
    if isinstance(given, str):  # "false" would count as true
        raise InputError(f"{flag} is the text {given[:80]!r}. Give True or False.")
    return bool(given)


def _is_true(given: str, flag: str) -> bool:
    return given == "true"


def _count(given: object, flag: str) -> int:
    if type(given) is not int or not 0 < given < _COUNT_LIMIT:
        raise InputError(f"{flag} is {given!r}. Give a whole number of 1 or more, and below {_COUNT_LIMIT:,}.")
    return given


def _large_count(given: object, flag: str) -> int:
    if type(given) is not int or not 0 < given < _ROW_LIMIT:
        raise InputError(f"{flag} is {given!r}. Give a whole number of 1 or more, and below {_ROW_LIMIT:,}.")
    return given


def _amount(given: object, flag: str) -> float:
    if not isinstance(given, int | float) or not 0 < given < math.inf:
        raise InputError(f"{flag} is {given!r}. Give a number above zero.")
    return given


def _rate(given: object, flag: str) -> float:
    if not isinstance(given, int | float) or not 0 <= given < math.inf:
        raise InputError(f"{flag} is {given!r}. Give a number of zero or more.")
    return float(given)


def _names(given: str | Sequence[str], flag: str) -> tuple[str, ...]:
    if isinstance(given, str):
        return (given,)
    return tuple(given)


def _store_options(given: Mapping[str, Any] | Sequence[str], flag: str) -> Mapping[str, Any] | None:
    if isinstance(given, Mapping):
        return given or None
    pairs = _names(given, flag)
    if any("=" not in pair for pair in pairs):  # the message leaves the text out, since it may be a secret
        raise InputError(f"{flag} takes KEY=VALUE, as in endpoint_url=http://localhost:9000.")
    return dict(pair.split("=", 1) for pair in pairs) or None


def _is_list(given: object) -> bool:
    return isinstance(given, Sequence) and not isinstance(given, str)


def with_commas(given: Any) -> str:
    """A list as a flag would spell it."""
    if _is_list(given):
        return ",".join(map(str, given))
    return str(given)


def _layers(given: object, flag: str) -> tuple[int, ...]:
    text = with_commas(given)
    runs = [_layer_range(part) for part in text.split(",")]
    if not all(runs) or any(first.stop > second.start for first, second in itertools.pairwise(runs)):
        raise InputError(
            f"{flag} is {text[:80]!r}. Give layers from 0 to 9999 at most, in order and once each, as in 0-3,60."
        )
    return tuple(itertools.chain(*runs))


def _layer_range(text: str) -> range:
    """The layers of `0-3` or of `60`. Any other text has none."""
    match = _LAYER_RANGE.fullmatch(text)
    if not match:
        return range(0)
    first, last = match.groups()
    return range(int(first), int(last or first) + 1)


def setting_pairs(settings: Mapping[str, Any]) -> list[str]:
    """Settings as --set would spell them."""
    return [f"{key}={json.dumps(value, default=repr)}" for key, value in settings.items()]


def _settings(given: Mapping[str, Any] | Sequence[str], flag: str) -> dict[str, Any]:
    if isinstance(given, Mapping):
        given = setting_pairs(given)
    settings: dict[str, Any] = {}
    for pair in _names(given, flag):
        key, value = _setting(pair, flag)
        if key in settings:
            raise InputError(f"{flag} names {key} twice. Give it once.")
        settings[key] = value
    return settings


def _setting(pair: str, flag: str) -> tuple[str, Any]:
    refusal = InputError(
        f"{flag} is {pair[:80]!r}. Give KEY=VALUE with a JSON value, as in rope_theta=1e6, use_cache=false or "
        "'hidden_act=\"gelu\"'."
    )
    too_deep = InputError(f"{flag} is {pair[:80]!r}, which nests past the limit of {MAX_DEPTH} deep. Correct it.")
    key, _, text = map(str.strip, pair.partition("="))
    if not re.fullmatch(r"\w+(\.\w+)*", key):
        raise refusal
    try:
        value = json.loads(text)
        json.dumps(value, allow_nan=False)  # Python reads NaN and Infinity, which are not JSON
    except ValueError:
        raise refusal from None
    except RecursionError:
        raise too_deep from None
    if is_deeper(value, MAX_DEPTH - len(key.split("."))):
        raise too_deep
    return key, value


def _iterations(given: object, flag: str) -> int | list[int] | str | StepRange | LastSteps:
    """One iteration, several, ALL, LATEST, or some by their place in the run."""
    if type(given) is int:
        return given
    text = with_commas(given).strip().lower()
    if text in (ALL, LATEST):
        return text
    if steps := parse_steps(text):
        return steps
    if not re.fullmatch(r"[0-9]{1,18}(\s*,\s*[0-9]{1,18})*", text):
        raise InputError(
            f"{flag} is {text[:80]!r}. Give a number, several as in 100,200, a range as in 100-300, last:3, "
            f"{LATEST} or {ALL}."
        )
    numbers = list(dict.fromkeys(map(int, text.split(","))))
    if _is_list(given) or "," in text:
        return numbers
    return numbers[0]


def shares(weights: str | Sequence[float] | None, sources: int) -> tuple[float, ...]:
    """Each source's share of an average, from --weights."""
    if weights is None:
        return (1.0,) * sources
    refusal = InputError(
        f"--weights is {weights!r}. Give a number of 0 or more for each of the {sources} sources, as in 1,1,2."
    )
    listed = weights.split(",") if isinstance(weights, str) else weights
    try:
        numbers = tuple(map(float, listed))
    except (TypeError, ValueError):
        raise refusal from None
    if len(numbers) != sources or not all(number >= 0 for number in numbers) or not 0 < sum(numbers) < math.inf:
        raise refusal
    return numbers


def text(metavar: str) -> Syntax:
    return Syntax(_unchanged, metavar)


def names(metavar: str) -> Syntax:
    return Syntax(_names, metavar, repeats=True)


CHOICE = Syntax(_unchanged)
FALSE_OR_TRUE = Syntax(_is_true)  # a choice between those two words
OBJECT = Syntax(_unchanged)  # which only Python can give
SWITCH = Syntax(_truth, flag_type=bool)
COUNT = Syntax(_count, "N", int)
LARGE_COUNT = Syntax(_large_count, "N", int)
AMOUNT = Syntax(_amount, "N", float)
RATE = Syntax(_rate, "RATE", float)
SIZE = Syntax(parse_size, "SIZE")
LAYERS = Syntax(_layers, "0-3,60")
ITERATIONS = Syntax(_iterations, "N")
SETTINGS = Syntax(_settings, "KEY=VALUE", repeats=True)
STORE_OPTIONS = Syntax(_store_options, "K=V", repeats=True)
