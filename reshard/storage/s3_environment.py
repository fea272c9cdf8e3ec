"""The driver's own S3 settings, as options: workers elsewhere have neither its variables nor its files."""

import os
from collections.abc import Mapping
from typing import Any

import botocore.session
from botocore.exceptions import BotoCoreError
from fsspec.config import conf

from reshard.storage.options import checked_secret, merged, parse
from reshard.storage.s3_connection import KEYS, NAMES

_CREDENTIALS = {"key", "username", "anon", "profile", "session", "aws_access_key_id"}
_KEY_VARIABLES = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}


def with_environment(options: Mapping[str, Any]) -> dict[str, Any]:
    """Fold in fsspec's settings, the AWS_* variables and the profile in AWS's config file, in that order of rank."""
    options = merged(parse(conf.get("s3", {}) | conf.get("s3a", {})), options)
    for name in ("client_kwargs", "config_kwargs"):
        if options.get(name) is None:  # which is s3fs's default
            options.pop(name, None)
    given = {*options, *options.get("client_kwargs", ())}
    profile = _profile(options)
    implied = dict[str, Any]()
    endpoint = _variable("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL") or profile.get("endpoint_url")
    if endpoint and "endpoint_url" not in given:
        implied["endpoint_url"] = endpoint
    if style := profile.get("addressing_style"):
        implied["config_kwargs"] = {"s3": {"addressing_style": style}}
    region = options.get("region_name") or _variable("AWS_DEFAULT_REGION", "AWS_REGION") or profile.get("region")
    if region:
        implied["client_kwargs"] = {"region_name": region}
    verify = options.get("verify", _variable("AWS_CA_BUNDLE") or profile.get("ca_bundle"))
    if verify is not None:
        implied = merged(implied, {"client_kwargs": {"verify": verify}})
    if _variable("AWS_ACCESS_KEY_ID") and not given & _CREDENTIALS:
        for option, name in _KEY_VARIABLES.items():
            if value := _variable(name):
                implied[option] = checked_secret(value, name, in_header=option != "secret")
    options = _with_checked_keys(options)
    if isinstance(options.get("client_kwargs"), Mapping):
        options["client_kwargs"] = _with_checked_keys(options["client_kwargs"])
    return merged(implied, {name: value for name, value in options.items() if name not in ("region_name", "verify")})


def _variable(*names: str) -> str | None:
    """The first of these environment variables that is set."""
    return next(filter(None, map(os.environ.get, names)), None)


def _profile(options: Mapping[str, Any]) -> dict[str, Any]:
    """What the profile in AWS's config file says of the way to the store. It looks for no credentials."""
    session = options.get("session") or botocore.session.Session(profile=options.get("profile"))
    try:
        section = session.get_scoped_config()
        services = session.full_config.get("services", {}).get(section.get("services"), {})
        endpoint = _subsection(services, "s3").get("endpoint_url") or section.get("endpoint_url")
        return {
            "endpoint_url": None if session.get_config_variable("ignore_configured_endpoint_urls") else endpoint,
            "addressing_style": _subsection(section, "s3").get("addressing_style"),
            "region": session.get_config_variable("region"),
            "ca_bundle": section.get("ca_bundle") or None,
        }
    except BotoCoreError:  # such as an unknown profile, which the first request reports
        return {}


def _subsection(section: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    found = section.get(name)
    return found if isinstance(found, Mapping) else {}


def _with_checked_keys(options: Mapping[str, Any]) -> dict[str, Any]:
    checked = dict(options)
    for name, value in options.items():
        argument = NAMES.get(name, name)
        if argument in KEYS.values() and isinstance(value, str):
            checked[name] = checked_secret(value, f"The storage option {name}", in_header=argument != KEYS["secret"])
    return checked
