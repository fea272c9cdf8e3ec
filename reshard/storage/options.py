"""A store's options, as they are typed on a command line."""

import json
import re
from collections.abc import Mapping
from typing import Any

from reshard.errors import InputError

SECRET = re.compile(r"key$|key_id|secret|token|password|credential|connection_string|authorization", re.IGNORECASE)
_TEXT = re.compile(r"name$|_id$|^profile$|^project$|^revision$")  # these may be all digits
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse(options: Mapping[str, Any]) -> dict[str, Any]:
    """Nest dotted names, and read text that spells a number, a truth value or JSON as that."""
    parsed: dict[str, Any] = {}
    for name, value in options.items():
        value = _value(name, value) if isinstance(value, str) else value
        for outer in reversed(name.split(".")):
            value = {outer: value}
        parsed = merged(parsed, value)
    return parsed


def merged(base: Mapping[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(base)
    for name, value in over.items():
        both = isinstance(value, Mapping) and isinstance(result.get(name), Mapping)
        result[name] = merged(result[name], value) if both else value
    return result


def _value(name: str, text: str) -> Any:
    if text.startswith(("{", "[")):
        try:
            return json.loads(text)
        except ValueError:
            if not SECRET.search(name):
                raise InputError(f"The storage option {name!r} is not valid JSON. Check its quotes.") from None
    if SECRET.search(name) or _TEXT.search(name):
        return text
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return float(text) if "." in text else int(text)
    return _WORDS.get(text.lower(), text)
