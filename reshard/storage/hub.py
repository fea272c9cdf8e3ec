"""A model on the Hugging Face Hub, read by ranges at one commit, with no local copy.

huggingface_hub gives only the token and the endpoint. Its listing has no time limit, retries on its own terms, and
refuses a mirror on this machine under HF_HUB_OFFLINE.
"""

import contextlib
import functools
import math
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote, unquote, urljoin, urlsplit

import requests
from urllib3.exceptions import HTTPError, NewConnectionError

from reshard.errors import InputError, StorageError
from reshard.storage.base import FileInfo, PrefixReader
from reshard.storage.hub_http import fill, process_session, require_range, retry_after
from reshard.storage.hub_links import Link, links_for, signed_link
from reshard.storage.locations import check_name
from reshard.storage.options import checked_secret, parse, require_known, wrong_kind
from reshard.storage.redaction import redact, remember
from reshard.storage.retry import (
    RETRY_OPTIONS,
    RetryPolicy,
    ThrottledError,
    TransientError,
    certificate_error,
    is_retryable,
)

_URL = re.compile(r"hf://(?P<model>[\w.-]+/[\w.-]+)(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<folder>.*))?")
_NO_MODELS = {"buckets": "a storage bucket", "datasets": "a dataset", "spaces": "a Space"}  # in an owner's place


class HubStore(PrefixReader):
    copies_bodies = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        parts = _URL.fullmatch(url)
        if not parts:
            raise InputError(f"{url} names no model. Write hf://org/model, or hf://org/model@revision.")
        if kind := _NO_MODELS.get(parts["model"].partition("/")[0]):
            raise InputError(f"{url} names {kind} on the Hub, and reshard reads only its models. Download it first.")
        self._configure(url, parse(options))
        self._model = parts["model"]
        self._links = links_for(self._token)
        revision = quote(unquote(parts["revision"] or "main"), safe="")
        try:
            self._commit = str(next(self._pages(url, f"revision/{revision}"))["sha"])
            self._files = self._list(url)
        except (ValueError, KeyError, TypeError):
            raise StorageError(f"The Hub's reply for {url} is not a list of files. Check HF_ENDPOINT.") from None
        self._root = f"hf://{self._model}@{self._commit}"
        self._enter(parts["folder"] or "")

    def _configure(self, url: str, settings: dict[str, Any]) -> None:
        """Settle the endpoint, the token and the retries."""
        from huggingface_hub import constants

        self._retry: RetryPolicy = RetryPolicy.take_from(settings)
        endpoint = settings.pop("endpoint", None) or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        if not isinstance(endpoint, str):
            raise wrong_kind("endpoint", "a URL")
        self._endpoint = endpoint.rstrip("/")
        given = settings.pop("token", None)
        self._token = _chosen_token(given)
        self._may_renew = self._token is not None and not isinstance(given, str)
        self._remember_secrets()
        require_known(settings, ("token", "endpoint", *RETRY_OPTIONS), url)
        try:
            host = urlsplit(endpoint).hostname
        except ValueError:  # its text would quote a password
            raise InputError("The Hub's endpoint is not a URL. Check HF_ENDPOINT and the option endpoint.") from None
        if constants.HF_HUB_OFFLINE and host not in ("127.0.0.1", "localhost", "::1"):
            raise InputError(f"HF_HUB_OFFLINE is set, so {url} cannot be read. Unset it, or give a local folder.")

    def _list(self, url: str) -> dict[str, FileInfo]:
        files = {}
        for page in self._pages(url, f"tree/{self._commit}?recursive=true"):
            for entry in page:
                if entry["type"] == "file":
                    files[entry["path"]] = FileInfo(int(entry["size"]), entry.get("oid") or self._commit)
        return files

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._remember_secrets()  # in a worker's process too

    def _remember_secrets(self) -> None:
        remember({"token": self._token, "endpoint": self._endpoint})

    def _pages(self, about: str, question: str) -> Iterator[Any]:
        doing = f"read {about}"
        url = f"{self._endpoint}/api/models/{self._model}/{question}"
        while url:
            reply = self._retry.run(doing, functools.partial(self._ask, doing, "GET", url))
            yield reply.json()
            url = reply.links.get("next", {}).get("url", "")

    def files(self) -> dict[str, FileInfo]:
        return {path[len(self._prefix) :]: info for path, info in self._files.items() if path.startswith(self._prefix)}

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        """The commit pins the version."""
        size = self._files.get(self._prefix + path, FileInfo(0, "")).size
        end = offset + len(buffer)
        if end > size:
            raise self.cut_short(path, size)
        url = f"{self._endpoint}/{self._model}/resolve/{self._commit}/{quote(self._prefix + path)}"
        doing = f"read the {self.side} {self.name(path)}"
        span = {"Range": f"bytes={offset}-{end - 1}"}

        def attempt() -> None:
            link = self._links.get(url, lambda: self._resolve(doing, url))
            try:
                with self._request(doing, "GET", link.url, headers=span, stream=True) as reply:
                    if reply.status_code in (400, 401, 403, 404, 410):
                        self._links.forget(url, link)
                        host = urlsplit(link.url).hostname
                        raise TransientError(f"HTTP {reply.status_code} from {host} for the Hub's link")
                    self._check(doing, reply)
                    require_range(reply, self.name(path), offset, size)
                    done = fill(buffer, reply)
            except _UnreachableError:  # the Hub may know another host
                self._links.forget(url, link)
                raise
            if done < len(buffer):
                raise TransientError(f"the reply ended after {done} of {len(buffer)} bytes")

        if buffer:
            self._retry.run(doing, attempt)

    def close(self) -> None:
        process_session().close()

    def get(self, path: str) -> bytes | None:
        return self.first_bytes(path, sys.maxsize)

    def first_bytes(self, path: str, size: int) -> bytes | None:
        check_name(self.url, path)
        info = self._files.get(self._prefix + path)
        return None if info is None else bytes(self.read(path, 0, min(info.size, size)))

    def _resolve(self, doing: str, url: str) -> Link:
        """Follow a file's redirects. It sends no Range: the Hub would sign the link for that range alone."""
        for _ in range(requests.models.DEFAULT_REDIRECT_LIMIT):
            reply = self._ask(doing, "HEAD", url, allow_redirects=False)
            if not reply.is_redirect:
                return Link(url, math.inf)
            url = urljoin(url, reply.headers["Location"])
            if not self._is_hub(url) and "/resolve/" not in urlsplit(url).path:  # a mirror may pass us on to the Hub
                return signed_link(url, reply.headers.get("Date", ""))
        raise _redirect_loop(doing)

    def _ask(self, doing: str, method: str, url: str, **options: Any) -> requests.Response:
        with self._request(doing, method, url, **options) as reply:
            self._check(doing, reply)
            return reply

    @contextlib.contextmanager
    def _request(self, doing: str, method: str, url: str, **options: Any) -> Iterator[requests.Response]:
        """One attempt. requests drops the token when a redirect leaves the Hub."""
        session = process_session()
        timeout = self._retry.stall_timeout
        try:
            with session.request(method, url, auth=self._authorised, timeout=timeout, **options) as reply:
                yield reply
        except requests.TooManyRedirects:
            raise _redirect_loop(doing) from None
        except (OSError, HTTPError, UnicodeError) as error:
            wrapped = error.args[0] if error.args else None
            cause = getattr(wrapped, "reason", error)  # its wrapper would quote a signed link
            text = redact(str(cause)).rstrip(".")
            if isinstance(error, ValueError):
                raise InputError(f"Cannot {doing}: {text}. Check HF_ENDPOINT and the proxy's address.") from None
            transient = _UnreachableError if isinstance(cause, NewConnectionError) else TransientError
            raise certificate_error(doing, error, "set SSL_CERT_FILE on every node") or transient(text) from None

    def _authorised(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        if self._token and self._is_hub(str(request.url)):
            request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url.lower())[:2] == urlsplit(self._endpoint.lower())[:2]

    def _check(self, doing: str, reply: requests.Response) -> None:
        if reply.status_code == 429:
            remedy = "Lower --workers, or set HF_TOKEN to" if self._token else "Set HF_TOKEN to"
            raise ThrottledError(
                "HTTP 429, the Hub's rate limit", f"{remedy} a token with a higher limit", retry_after(reply.headers)
            )
        if reply.status_code == 503:
            raise ThrottledError("HTTP 503")
        if is_retryable(reply.status_code):
            raise TransientError(f"HTTP {reply.status_code}")
        if reply.status_code == 401 and self._has_newer_token(reply.request):
            raise TransientError("HTTP 401 for a token that has been renewed since")
        if reply.status_code >= 300 and not reply.is_redirect:
            raise InputError(
                f"Cannot {doing}: HTTP {reply.status_code}. Check the name and the revision; "
                "a private or gated model needs HF_TOKEN, which must not have expired."
            )

    def _has_newer_token(self, refused: requests.PreparedRequest) -> bool:
        """Ask for the token again. One from OIDC or a browser's login lasts a while, and huggingface_hub renews it."""
        if not self._may_renew or "Authorization" not in refused.headers:
            return False
        self._token = _chosen_token(None) or self._token
        self._remember_secrets()
        return refused.headers["Authorization"] != f"Bearer {self._token}"


class _UnreachableError(TransientError):
    """No connection could be made to the host."""


def _chosen_token(option: object) -> str | None:
    from huggingface_hub import get_token

    if str(option).lower() == "false":  # as in huggingface_hub, this keeps the user's own token from being sent
        return None
    if option and isinstance(option, str):
        return checked_secret(option, "The storage option token")
    try:
        token = get_token()
    except Exception as error:  # an OIDC exchange has failed, in any of its client's ways
        raise StorageError(f"Cannot get a token for the Hub: {redact(str(error)).rstrip('.')}.") from None
    return token and checked_secret(token, "HF_TOKEN, or the token of `hf auth login`,")


def _redirect_loop(doing: str) -> StorageError:
    return StorageError(f"Cannot {doing}: the server redirects without end. Check HF_ENDPOINT.")
