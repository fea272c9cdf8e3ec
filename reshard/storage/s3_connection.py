"""The way to one bucket, from a store's options, which are spelt as s3fs spells them."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import IncompleteReadError
from botocore.loaders import create_loader

from reshard.errors import InputError
from reshard.storage import s3_sockets
from reshard.storage.options import require_known, wrong_kind
from reshard.storage.redaction import remember
from reshard.storage.retry import RETRY_OPTIONS

MODELS = create_loader()  # shared, since parsing the description of S3 is most of the cost of a client
CONFIG = {
    # Signing a body means a SHA-256 of it, which costs more than the rest of a conversion. We send a CRC instead.
    "s3": {"payload_signing_enabled": False},
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "retries": {"total_max_attempts": 1},
    "max_pool_connections": 64,  # twice the most threads that use a store at once
}
CONNECT_TIMEOUT = 3.1  # seconds for each address, which allows for two lost packets
DEAD_TIMEOUT = 10.0  # seconds. A longer stall_timeout raises it, for a store that leaves uploads unread for longer
# botocore asks for a node's role once, for a second. EC2 throttles that, and all of a node's movers ask together.
_METADATA = {"metadata_service_num_attempts": 3, "metadata_service_timeout": 2}
KEYS = {"key": "aws_access_key_id", "secret": "aws_secret_access_key", "token": "aws_session_token"}
NAMES = KEYS | {"username": KEYS["key"], "password": KEYS["secret"]}
NAMES |= {name: name for name in ("endpoint_url", "use_ssl")}
# These set up s3fs's caches and event loop, and reshard has neither.
_IDLE = {
    *("default_block_size", "default_fill_cache", "default_cache_type", "version_aware", "cache_regions"),
    *("asynchronous", "loop", "max_concurrency", "fixed_upload_size", "local_expiry_check", "use_listings_cache"),
    *("listings_expiry_time", "max_paths", "skip_instance_cache"),
    *("connector_args", "http_session_cls", "warm_up_loader_caches"),
}

_SWITCHES = ("anon", "requester_pays", "equal_parts", "use_ssl")
_OBJECTS = ("client_kwargs", "config_kwargs", "s3_additional_kwargs")
_OTHERS = (*_SWITCHES, *_OBJECTS, "region_name", "verify", "session")
_ALIASES = {argument: option for option, argument in KEYS.items()} | {
    "access_key": "key",
    "secret_key": "secret",
    "anonymous": "anon",
    "addressing_style": "config_kwargs.s3.addressing_style",
}


def require_s3_options(options: Mapping[str, Any], url: str) -> None:
    """Refuse a name that neither reshard nor botocore takes, and a value of the wrong kind."""
    nested = {
        "client_kwargs": set(inspect.signature(botocore.session.Session.create_client).parameters) - {"self"},
        "config_kwargs": {*Config.OPTION_DEFAULTS, *_IDLE},
    }
    of_session = inspect.signature(botocore.session.Session).parameters
    require_known(options, {*NAMES, *_OTHERS, *RETRY_OPTIONS, *of_session, *_IDLE}, url, _ALIASES)
    given = {name: value for name, value in options.items() if value is not None}
    _require_kinds(given)
    for outer, known in nested.items():
        if outer in given:
            require_known([f"{outer}.{name}" for name in given[outer]], [f"{outer}.{name}" for name in known], url)


def _require_kinds(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        if name in _SWITCHES and value not in (True, False):  # any text, such as "no", would count as true
            raise wrong_kind(name, "true or false")
        if name in _OBJECTS and not isinstance(value, Mapping):
            raise _not_an_object(name)
        if name == "session" and not isinstance(value, botocore.session.Session):
            raise wrong_kind(name, "a botocore session, which only Python can give")
    if not isinstance(options.get("config_kwargs", {}).get("s3", {}), Mapping):
        raise _not_an_object("config_kwargs.s3")


def _not_an_object(name: str) -> InputError:
    return wrong_kind(name, f"a JSON object, or be given by its parts, as in {name}.NAME=VALUE")


class Connection:
    """A botocore client, and the fields that the options add to each request."""

    def __init__(self, options: Mapping[str, Any], stall_timeout: float) -> None:
        left = {name: value for name, value in options.items() if name not in _IDLE and value is not None}
        arguments = {argument: left.pop(option) for option, argument in NAMES.items() if option in left}
        arguments |= left.pop("client_kwargs", {})
        config = {name: value for name, value in left.pop("config_kwargs").items() if name not in _IDLE}
        self.addressing_style = config["s3"].get("addressing_style")
        connect = config.get("connect_timeout") or min(CONNECT_TIMEOUT, stall_timeout)
        self.limits = s3_sockets.Limits(connect, dead=max(DEAD_TIMEOUT, stall_timeout / 6))
        config["connect_timeout"] = stall_timeout  # botocore's limit on sending. Ours on connecting is in s3_sockets
        config.setdefault("read_timeout", stall_timeout)
        if left.pop("anon", False):
            config["signature_version"] = botocore.UNSIGNED
        self._always = dict(left.pop("s3_additional_kwargs", {}))
        if left.pop("requester_pays", False):
            self._always["RequestPayer"] = "requester"
        arguments = _of_session(left.pop("session", None)) | arguments
        key, secret, token = (arguments.pop(name, None) for name in KEYS.values())
        session = _new_session(left)
        if key and secret:
            session.set_credentials(key, secret, token)
        elif key or secret or token:
            raise ValueError("key and secret go together")
        self._client = session.create_client("s3", config=Config(**config), **arguments)
        s3_sockets.use_in(self._client)
        self._client.meta.events.register("before-send.s3", _remember_token)
        self._client.meta.events.register("after-call.s3", _require_whole_error)
        self._defaults = functools.cache(self._accepted)

    def request(self, method: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        reply: dict[str, Any] = getattr(self._client, method)(**self._defaults(method) | dict(fields))
        return reply

    def close(self) -> None:
        s3_sockets.close_in(self._client)

    def _accepted(self, method: str) -> dict[str, Any]:
        """Those of the fields for every request that this operation has."""
        meta = self._client.meta
        members = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        return {name: value for name, value in self._always.items() if name in members}


def _new_session(arguments: Mapping[str, Any]) -> Any:
    session = botocore.session.Session(**arguments)
    session.register_component("data_loader", MODELS)
    for name, least in _METADATA.items():
        session.set_config_variable(name, max(session.get_config_variable(name), least))
    return session


def _remember_token(request: Any, **_: Any) -> None:
    """A profile's or a role's token is in no option, and must stay out of messages too."""
    remember({"token": request.headers.get("X-Amz-Security-Token")})


def _require_whole_error(http_response: Any, model: Any, **_: Any) -> None:
    """botocore reads an error that was cut short as its bare status, and 404 does not say what is missing."""
    if http_response.status_code >= 300 and model.http["method"] != "HEAD":
        size = len(http_response.content)
        expected = int(http_response.headers.get("content-length", 0))
        if size < expected:
            raise IncompleteReadError(actual_bytes=size, expected_bytes=expected)


def _of_session(session: Any) -> dict[str, Any]:
    """The keys and region of the caller's own session. When the keys expire, it is asked again."""
    if session is None:
        return {}

    def result(value: Any) -> Any:
        import asyncio  # for aiobotocore's

        return asyncio.run(value) if inspect.iscoroutine(value) else value

    implied = {"region_name": session.get_config_variable("region")}
    if credentials := result(session.get_credentials()):
        implied |= zip(KEYS.values(), result(credentials.get_frozen_credentials()), strict=False)
    return implied
