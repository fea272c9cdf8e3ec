"""The way to one bucket, from a store's options, which are spelt as s3fs spells them."""

import functools
import inspect
import os
import threading
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import ClientError, IncompleteReadError
from botocore.loaders import create_loader
from fsspec.config import conf

from reshard.storage.options import checked_secret, merged, parse
from reshard.storage.redaction import remember
from reshard.storage.s3_route import FIELDS, SLICE, VERBS, Route

MODELS = create_loader()  # shared, since parsing the description of S3 is most of the cost of a client
CONFIG = {
    # Signing a body means a SHA-256 of it, which costs more than the rest of a conversion. We send a CRC instead.
    "s3": {"payload_signing_enabled": False},
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "retries": {"total_max_attempts": 1},
    "max_pool_connections": 64,
}
# botocore asks for a node's role once, for a second. EC2 throttles that, and all of a node's movers ask together.
_METADATA = {"metadata_service_num_attempts": 3, "metadata_service_timeout": 2}
_ABOUT_THE_OBJECT = ("NoSuchKey", "PreconditionFailed")  # after any other fault, botocore finds the route again
_KEYS = {"key": "aws_access_key_id", "secret": "aws_secret_access_key", "token": "aws_session_token"}
_NAMES = _KEYS | {"username": _KEYS["key"], "password": _KEYS["secret"]}
_NAMES |= {name: name for name in ("endpoint_url", "use_ssl")}
# These set up s3fs's caches and event loop, and reshard has neither.
_IDLE = {
    *("default_block_size", "default_fill_cache", "default_cache_type", "version_aware", "cache_regions"),
    *("asynchronous", "loop", "max_concurrency", "fixed_upload_size", "local_expiry_check", "use_listings_cache"),
    *("listings_expiry_time", "max_paths", "skip_instance_cache"),
    *("connector_args", "http_session_cls", "warm_up_loader_caches"),
}


class Connection:
    def __init__(self, options: Mapping[str, Any]) -> None:
        left = {name: value for name, value in options.items() if name not in _IDLE and value is not None}
        arguments = {theirs: left.pop(ours) for ours, theirs in _NAMES.items() if ours in left}
        arguments |= left.pop("client_kwargs", {})
        config = {name: value for name, value in left.pop("config_kwargs").items() if name not in _IDLE}
        if left.pop("anon", False):
            config["signature_version"] = botocore.UNSIGNED
        self._always = dict(left.pop("s3_additional_kwargs", {}))
        self._always |= {"RequestPayer": "requester"} if left.pop("requester_pays", False) else {}
        given = left.pop("session", None)
        session = botocore.session.Session(**left)
        session.register_component("data_loader", MODELS)
        for name, least in _METADATA.items():
            session.set_config_variable(name, max(session.get_config_variable(name), least))
        arguments = _of_session(given) | arguments
        if any(keys := [arguments.pop(name, None) for name in _KEYS.values()]):
            if not all(keys[:2]):
                raise ValueError("key and secret go together")
            session.set_credentials(*keys)
        usual = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE", True)
        self._session = session
        self._verify = arguments.get("verify", usual)
        self._client = session.create_client("s3", config=Config(**config), **arguments)
        self._defaults = functools.cache(self._accepted)
        self._route: Route | None = None
        self._last = threading.local()
        self._client.meta.events.register("before-send.s3", self._note_request)
        self._client.meta.events.register("after-call.s3", _require_whole_error)

    def request(self, method: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        fields = self._defaults(method) | dict(fields)
        plain = method in VERBS and fields.keys() <= FIELDS
        if plain and (route := self._route):
            try:
                return route.request(method, fields)
            except Exception as error:
                if not isinstance(error, ClientError) or error.response["Error"]["Code"] not in _ABOUT_THE_OBJECT:
                    self._route = None
                raise
        reply: dict[str, Any] = getattr(self._client, method)(**fields)
        if plain and not self._route:
            sent = self._last.sent
            credentials = self._session.get_credentials() if "Authorization" in sent.headers else None
            self._route = Route.of(sent, fields["Key"], credentials, self._client.meta.config, self._verify)
        if stream := reply.get("Body"):
            reply["Body"] = SimpleNamespace(
                read=stream.read, readinto=functools.partial(_copy, stream), close=stream.close
            )
        return reply

    def _note_request(self, request: Any, **_: Any) -> None:
        self._last.sent = request
        remember({"token": request.headers.get("X-Amz-Security-Token")})  # it may be a profile's, or a role's

    def _accepted(self, method: str) -> dict[str, Any]:
        """Those of the fields for every request that this operation has."""
        meta = self._client.meta
        members = meta.service_model.operation_model(meta.method_to_api_mapping[method]).input_shape.members
        return {name: value for name, value in self._always.items() if name in members}


def _require_whole_error(http_response: Any, model: Any, **_: Any) -> None:
    """botocore reads an error that was cut short as its bare status, and 404 does not say what is missing."""
    if http_response.status_code >= 300 and model.http["method"] != "HEAD":
        size = len(http_response.content)
        expected = int(http_response.headers.get("content-length", 0))
        if size < expected:
            raise IncompleteReadError(actual_bytes=size, expected_bytes=expected)


def _copy(stream: Any, buffer: memoryview) -> int:
    chunk = stream.read(min(len(buffer), SLICE))
    buffer[: len(chunk)] = chunk
    return len(chunk)


def _of_session(session: Any) -> dict[str, Any]:
    """The keys and region of the caller's own session. When the keys expire, it is asked again."""
    if session is None:
        return {}

    def result(value: Any) -> Any:
        import asyncio  # for aiobotocore's

        return asyncio.run(value) if inspect.iscoroutine(value) else value

    found = {"region_name": session.get_config_variable("region")}
    if credentials := result(session.get_credentials()):
        found |= zip(_KEYS.values(), result(credentials.get_frozen_credentials()), strict=False)
    return found


def with_environment(options: Mapping[str, Any]) -> dict[str, Any]:
    """Fold in fsspec's settings and the AWS_* variables, since workers elsewhere do not inherit the driver's."""
    options = merged(parse(conf.get("s3", {}) | conf.get("s3a", {})), options)
    given = {*options, *options.get("client_kwargs", ())}
    found = dict[str, Any]()
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and "endpoint_url" not in given:
        found["endpoint_url"] = endpoint
    if region := options.get("region_name") or os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION"):
        found["client_kwargs"] = {"region_name": region}
    if (verify := options.get("verify", os.environ.get("AWS_CA_BUNDLE") or None)) is not None:
        found = merged(found, {"client_kwargs": {"verify": verify}})
    chosen = given & {"key", "username", "anon", "profile", "session", "aws_access_key_id"}
    if os.environ.get("AWS_ACCESS_KEY_ID") and not chosen:
        names = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
        for option, name in names.items():
            if value := os.environ.get(name):
                found[option] = checked_secret(value, name, in_header=option != "secret")
    options = _with_checked_keys(options)
    if isinstance(options.get("client_kwargs"), Mapping):
        options["client_kwargs"] = _with_checked_keys(options["client_kwargs"])
    return merged(found, {name: value for name, value in options.items() if name not in ("region_name", "verify")})


def _with_checked_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    checked = dict(options)
    for name, value in options.items():
        theirs = _NAMES.get(name, name)
        if theirs in _KEYS.values() and isinstance(value, str):
            checked[name] = checked_secret(value, f"The storage option {name}", in_header=theirs != _KEYS["secret"])
    return checked
