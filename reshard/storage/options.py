"""A store's options, as they are typed on a command line."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from reshard.errors import InputError

SECRET = re.compile(
    r"key$|key_id|secret|token|password|passphrase|credential|connection_string|authorization|cookie", re.IGNORECASE
)
_NAME = re.compile(r"[\w-]{1,36}(\.[\w-]{1,36})*")
_TEXT = re.compile(r"name$|_id$|^profile$|^project$|^revision$")  # these may be all digits
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def parse(options: Mapping[str, Any]) -> dict[str, Any]:
    """Nest dotted names, and read text that spells a number, a truth value or JSON as that."""
    parsed: dict[str, Any] = {}
    for name, value in options.items():
        if not _NAME.fullmatch(name):  # such as a key in base64, given without its name
            raise InputError("A storage option's name is not one. Write NAME=VALUE, as in secret=...")
        value = _value(name, value) if isinstance(value, str) else value
        for outer in reversed(name.split(".")):
            value = {outer: value}
        parsed = merged(parsed, value)
    return parsed


def require_known(given: Iterable[str], known: Iterable[str], url: str, aliases: Mapping[str, str] = {}) -> None:
    """Refuse an option that the store does not take. `aliases` are other tools' names for those that it does."""
    known = sorted(known)
    for name in given:
        if name in known:
            continue
        near = nearest_option(name, [*known, *aliases], least=0.6)
        remedy = f"The nearest is {aliases.get(near, near)}." if near else f"It takes {', '.join(known)}."
        raise InputError(f"{url.partition('://')[0]}:// has no option {name!r}. {remedy}")


def wrong_kind(name: str, wanted: str) -> InputError:
    """The refusal of an option's value. It does not quote the value, which may be a secret."""
    return InputError(f"The storage option {name} must be {wanted}.")


def nearest_option(name: str, known: Iterable[str], least: float) -> str | None:
    """The known name that is most like this one. Of dotted names, the last parts are compared."""
    by_last_part = {option.rpartition(".")[2]: option for option in known}
    near = difflib.get_close_matches(name.rpartition(".")[2].lower().replace("-", "_"), by_last_part, 1, least)
    return by_last_part[near[0]] if near else None


def checked_secret(secret: str, named: str, in_header: bool = True) -> str:
    """A secret without the line end that a file leaves. One that no store could take is refused, without quoting it."""
    secret = secret.strip() if in_header else secret.strip("\r\n")
    if not secret.isprintable():
        raise InputError(f"{named} holds a line break or another control character. Copy it again.")
    if in_header and not secret.isascii():
        raise InputError(f"{named} holds a character that is not ASCII. Copy it again.")
    return secret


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
    if SECRET.search(name):
        return text.strip("\r\n")  # as a file saved on Windows leaves it
    if _TEXT.search(name):
        return text
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return float(text) if "." in text else int(text)
    return _WORDS.get(text.lower(), text)
