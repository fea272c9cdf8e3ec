"""A store's options, as they are typed on a command line, and the secrets among them."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from reshard.errors import InputError

_SECRET = re.compile(r"key$|key_id|secret|token|password|credential|connection_string|authorization", re.IGNORECASE)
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
            if not _SECRET.search(name):
                raise InputError(f"The storage option {name!r} is not valid JSON. Check its quotes.") from None
    if _SECRET.search(name) or _TEXT.search(name):
        return text
    if re.fullmatch(r"-?\d+(\.\d+)?", text):
        return float(text) if "." in text else int(text)
    return _WORDS.get(text.lower(), text)


def redact(text: str, options: Mapping[str, Any]) -> str:
    """Someone else's message, without the options' secrets, URL passwords or URL signatures."""
    for secret in sorted(_secrets(options, inside=False), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = re.sub(r"://[^/\s]*:[^/\s]*@", "://***@", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


def _secrets(options: Mapping[str, Any], inside: bool) -> Iterator[str]:
    for name, value in options.items():
        secret = inside or bool(_SECRET.search(name))
        if isinstance(value, Mapping):
            yield from _secrets(value, secret)
        elif secret and isinstance(value, str) and len(value) > 4:
            yield value
            yield from re.findall(r"(?:AccountKey|SharedAccessSignature)=([^;]+)", value)


def refuse_secrets_in(url: str) -> None:
    """A URL is printed and recorded, so it must not hold a password or a signature."""
    protocol, _, rest = url.partition("://")
    if "?" in rest or re.match(r"[^/@]*:[^@]*@", rest):
        raise InputError(
            f"The {protocol}:// URL holds a password or a query, which would end up in logs. "
            "Give those with --src-option or --dst-option."
        )
