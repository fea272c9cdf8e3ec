"""Refuse a location that is a damaged URL, holds a secret, or will not last."""

import os
import re
from urllib.parse import unquote

from reshard.errors import InputError

_SCHEME = r"[A-Za-z][A-Za-z0-9+._-]+"
_NEXT_LINK = re.compile(rf"::(?={_SCHEME}:[:/])")  # fsspec chains URLs: zip://folder::https://host/file.zip
# Where NAME@ is a user, a container or part of a path. Anywhere else it can only be a token.
_NAMED = re.compile(r"abfss?|az|wasbs?|oci(lake)?|s?ftp|ssh|smb|(arrow_|web)?hdfs|git|file|local|memory|zip|tar")
_SIGNED = re.compile(r"[?#].*(sig|signature|token|key|secret|password|credential|auth)=", re.IGNORECASE)
_OF_A_RAY_JOB = "/runtime_resources/working_dir_files/"  # where Ray unpacks a job's --working-dir


def check_location(location: str) -> None:
    """Refuse a damaged or secret location, without repeating it. Call this before one is printed or recorded."""
    if "://" not in location:
        _refuse_collapsed(location)
        return
    for link in _NEXT_LINK.split(location):
        parts = re.search(r"([\w+.-]*):(?:///?|/)(.*)", link, re.DOTALL)
        if not parts or link.startswith("file:///"):
            continue
        scheme = parts[1].lower()
        rest = parts[2]
        password = re.match(r"[^/@]*:[^@]*@", unquote(rest))
        token = re.match(r"[^/]*@", rest) and not _NAMED.fullmatch(scheme)
        query = ("?" in rest and scheme != "file") or _SIGNED.search(rest)
        if password or token or query:
            raise _holds_a_secret(scheme)


def check_name(url: str, name: str) -> None:
    """Refuse a file's name that holds a query, as when its URL was cut at the last slash."""
    if _SIGNED.search(name) or ("?" in name and url.startswith("http")):
        raise _holds_a_secret(url.partition(":")[0])


def refuse_temporary(path: str) -> None:
    """Refuse to write to a relative path that leads into a Ray job's working folder."""
    if os.path.isabs(os.path.expanduser(path)) or _OF_A_RAY_JOB not in os.path.realpath(path):
        return
    raise InputError(
        f"The relative path {path!r} lies in this Ray job's temporary folder, {os.getcwd()}, which each node has by "
        "itself and Ray deletes. Give a bucket's URL, or an absolute path on a disk that all nodes share."
    )


def _holds_a_secret(scheme: str) -> InputError:
    return InputError(
        f"The {scheme}:// URL holds a password, a token or a query, which would end up in logs. "
        "Give those with --src-option or --dst-option."
    )


def _refuse_collapsed(path: str) -> None:
    match = re.match(rf"(?:{_SCHEME}::)*({_SCHEME}):(?:/|$)", path)
    if not match:  # it may have been made absolute as well
        match = re.search(r"/(s3a?|gs|gcs|az|abfss?|hf|https?):(?:/|$)", path)
        if not match or os.path.isdir(os.path.expanduser(path[: match.end()])):
            return
    scheme = match[1]
    raise InputError(
        f"A location has {scheme}:/ with one slash, which is what pathlib and os.path make of a URL. Give it as a "
        f"string that starts with {scheme}://. For a local folder named '{scheme}:', make it and give its full path."
    )
