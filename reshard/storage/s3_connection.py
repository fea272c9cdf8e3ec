"""The way to one bucket, from a store's options, which are spelt as s3fs spells them."""

import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any

import botocore.session
from botocore.config import Config
from botocore.exceptions import IncompleteReadError
from botocore.loaders import create_loader
from fsspec.config import conf

from reshard.storage.options import checked_secret, merged, parse
from reshard.storage.redaction import remember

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
    """A botocore client, and the fields that the options add to each request."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        left = {name: value for name, value in options.items() if name not in _IDLE and value is not None}
        arguments = {argument: left.pop(option) for option, argument in _NAMES.items() if option in left}
        arguments |= left.pop("client_kwargs", {})
        config = {name: value for name, value in left.pop("config_kwargs").items() if name not in _IDLE}
        if left.pop("anon", False):
            config["signature_version"] = botocore.UNSIGNED
        self._always = dict(left.pop("s3_additional_kwargs", {}))
        if left.pop("requester_pays", False):
            self._always["RequestPayer"] = "requester"
        arguments = _of_session(left.pop("session", None)) | arguments
        key, secret, token = (arguments.pop(name, None) for name in _KEYS.values())
        session = _new_session(left)
        if key and secret:
            session.set_credentials(key, secret, token)
        elif key or secret or token:
            raise ValueError("key and secret go together")
        self._client = session.create_client("s3", config=Config(**config), **arguments)
        self._client.meta.events.register("before-send.s3", _remember_token)
        self._client.meta.events.register("after-call.s3", _require_whole_error)
        self._defaults = functools.cache(self._accepted)

    def request(self, method: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        reply: dict[str, Any] = getattr(self._client, method)(**self._defaults(method) | dict(fields))
        return reply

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
        implied |= zip(_KEYS.values(), result(credentials.get_frozen_credentials()), strict=False)
    return implied


def with_environment(options: Mapping[str, Any]) -> dict[str, Any]:
    """Fold in fsspec's settings and the AWS_* variables, since workers elsewhere do not inherit the driver's."""
    options = merged(parse(conf.get("s3", {}) | conf.get("s3a", {})), options)
    given = {*options, *options.get("client_kwargs", ())}
    implied = dict[str, Any]()
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and "endpoint_url" not in given:
        implied["endpoint_url"] = endpoint
    if region := options.get("region_name") or os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION"):
        implied["client_kwargs"] = {"region_name": region}
    verify = options.get("verify", os.environ.get("AWS_CA_BUNDLE") or None)
    if verify is not None:
        implied = merged(implied, {"client_kwargs": {"verify": verify}})
    has_credentials = given & {"key", "username", "anon", "profile", "session", "aws_access_key_id"}
    if os.environ.get("AWS_ACCESS_KEY_ID") and not has_credentials:
        names = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
        for option, name in names.items():
            if value := os.environ.get(name):
                implied[option] = checked_secret(value, name, in_header=option != "secret")
    options = _with_checked_keys(options)
    if isinstance(options.get("client_kwargs"), Mapping):
        options["client_kwargs"] = _with_checked_keys(options["client_kwargs"])
    return merged(implied, {name: value for name, value in options.items() if name not in ("region_name", "verify")})


def _with_checked_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    checked = dict(options)
    for name, value in options.items():
        argument = _NAMES.get(name, name)
        if argument in _KEYS.values() and isinstance(value, str):
            checked[name] = checked_secret(value, f"The storage option {name}", in_header=argument != _KEYS["secret"])
    return checked
