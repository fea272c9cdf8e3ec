"""Keep secrets out of the messages and logs of the stores' clients, however those have escaped or cut them."""

import contextlib
import json
import logging
import os
import re
import traceback
from collections.abc import Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

from reshard.storage.options import SECRET

LEAST = 5  # characters of a secret. A shorter one would hide parts of ordinary words
RUN = 8  # characters in a row, that a message may not share with a secret
MAX_KEY_FILE = 1 << 16
_CLIENT_VARIABLE = re.compile(r"(AWS|AZURE|FSSPEC|GCSFS|GOOGLE|HF|HUGGING_FACE|STORAGE_EMULATOR)_.*|.*_proxy", re.I)
# Fields of a key file, and of an Azure connection string, that an error may well need to name.
_PUBLIC_FIELDS = ("type", "project_id", "client_email", "universe_domain")
_PUBLIC_SETTING = re.compile(r"\s*(AccountName|\w*Endpoint\w*)=", re.IGNORECASE)
_SECRET_SETTING = re.compile(r"\s*(AccountKey|SharedAccessSignature)=", re.IGNORECASE)
# The group of each is a secret, even one that a client has found by itself.
_TELLTALES = (
    re.compile(r"://([^/\s]*|[^/\s@:]*:(?!\d+/)\S*)@"),
    re.compile(r"://[^\s?]*\?([^\s'\"]+)"),
    re.compile(r"(?:Invalid header value|in header value:) (.+)"),
    re.compile(r"\bBearer ([\w.~+/=-]{16,})"),
    re.compile(r"can't encode character ('.+?')"),
)
# These log a failure's text or a URL, and Python prints a warning that nobody handles.
_CLIENT_LOGGERS = (
    "azure.identity._credentials.chained",
    "azure.identity._internal.decorators",
    "azure.identity._internal.get_token_mixin",
    "azure.identity.aio._credentials.chained",
    "azure.identity.aio._internal.decorators",
    "azure.identity.aio._internal.get_token_mixin",
    "botocore.credentials",
    "gcsfs",
    "urllib3.connection",
    "urllib3.connectionpool",
)
_remembered: set[str] = set()  # of every store that this process has used


def remember(options: Mapping[str, object]) -> None:
    """From now on, `redact` hides these options' secrets, and the clients' logs do too."""
    _remembered.update(_secrets_in(options))
    for name in _CLIENT_LOGGERS:
        logging.getLogger(name).addFilter(_redact_record)


def redact(text: str) -> str:
    """Someone else's message, with stars for the secrets of the stores and of the environment."""
    hidden = [False] * len(text)
    for start, end in _secret_spans(text):
        hidden[start:end] = [True] * (end - start)
    kept = "".join("\0" if hide else character for character, hide in zip(text, hidden, strict=True))
    return re.sub("\0+", "***", kept)


def _secret_spans(text: str) -> Iterator[tuple[int, int]]:
    for pattern in _TELLTALES:
        for match in pattern.finditer(text):
            yield match.span(1)
    environment = {name: value for name, value in os.environ.items() if _CLIENT_VARIABLE.fullmatch(name)}
    given = _remembered.union(_secrets_in(environment))
    runs: set[str] = set()
    for value in given:
        for secret in _or_its_file(value):
            runs.update(_runs(secret))
    for length in {len(run) for run in runs}:
        for start in range(len(text) - length + 1):
            if text[start : start + length] in runs:
                yield start, start + length


def _secrets_in(value: object, is_secret: bool = False) -> Iterator[str]:
    if isinstance(value, Mapping):
        for name, item in value.items():
            if name not in _PUBLIC_FIELDS:
                yield from _secrets_in(item, is_secret or bool(SECRET.search(str(name))))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _secrets_in(item, is_secret)
    elif isinstance(value, bytes):
        yield from _secrets_in(value.decode(errors="surrogateescape"), is_secret)
    elif isinstance(value, str):
        yield from re.findall(r"://(?:[^/@:]*:)?(.+)@", value, re.DOTALL)
        yield from re.findall(r"://[^?]*\?(.+)", value, re.DOTALL)
        if is_secret and not re.match(r"https?://", value):
            settings = [setting for setting in value.split(";") if not _PUBLIC_SETTING.match(setting)]
            yield ";".join(_SECRET_SETTING.sub("", setting) for setting in settings if setting)


def _or_its_file(secret: str) -> Iterator[str]:
    """What is given as a token or as credentials may be the path of a key file."""
    if not os.path.isfile(secret):
        yield secret
        return
    with contextlib.suppress(OSError), open(secret, errors="surrogateescape") as file:
        content = file.read(MAX_KEY_FILE)
        try:
            yield from _secrets_in(json.loads(content), is_secret=True)
        except ValueError:  # a bare token, or lines of NAME = VALUE
            yield from (re.sub(r"^\w{1,40} *=", "", line) for line in content.splitlines())


def _runs(secret: str) -> Iterator[str]:
    """Every run of the secret's characters, as Python, JSON or a URL would spell them."""
    if len(secret.strip()) < LEAST:
        return
    for form in {secret, secret.strip(), unquote(secret)}:
        data = form.encode(errors="backslashreplace")
        escaped = [repr(form), ascii(form), json.dumps(form), repr(data).removeprefix("b")]
        spellings = {form, data.decode("latin-1"), quote(data), quote(data, safe=""), quote_plus(data)}
        for spelling in spellings.union(quoted[1:-1] for quoted in escaped):
            for start in range(max(len(spelling) - RUN, 0) + 1):
                yield spelling[start : start + RUN]


def _redact_record(record: logging.LogRecord) -> bool:
    if record.levelno >= logging.WARNING:  # the rest is shown only to those who ask for the client's own details
        record.msg = redact(record.getMessage())
        record.args = None
        if record.exc_info:
            record.exc_text = redact("".join(traceback.format_exception(*record.exc_info)).rstrip())
            record.exc_info = None
    return True
