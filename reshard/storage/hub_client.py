"""Requests to the Hugging Face Hub: its connections, its rate limit, and the signed links that it gives for files."""

import contextlib
import functools
import http.client
import math
import os
import re
import threading
import time
import urllib.request
from collections.abc import Iterator, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from reshard.errors import InputError, StorageError
from reshard.storage.locations import redact
from reshard.storage.retry import TransientError, may_pass, untrusted

Reply = Any  # urllib3 1 and 2 name its class differently
MOST_REDIRECTS = 10
USED_FOR = 0.8  # of a link's life. The rest allows for clocks that differ


class Link(NamedTuple):
    url: str
    renew_at: float  # by the wall clock, since it travels to other machines


class HubClient:
    """One for each process, endpoint and token: see `client_for`. Each method makes one attempt."""

    def __init__(self, endpoint: str, token: str | None) -> None:
        self.endpoint, self._token = endpoint, token
        self._links: dict[str, Link] = {}
        self._resolving: dict[str, threading.Lock] = {}
        self._pools: dict[tuple[int, str | None], urllib3.PoolManager] = {}
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        """The Hub limits how often files are resolved, so a worker inherits the links that its driver has."""
        links = {url: link for url, link in self._links.copy().items() if link.renew_at > time.time()}
        return client_for, (self.endpoint, self._token), links

    def __setstate__(self, links: Mapping[str, Link]) -> None:
        for url, link in links.items():
            self._links[url] = max(self._links.get(url, link), link, key=lambda known: known.renew_at)

    @contextlib.contextmanager
    def get(self, doing: str, url: str, timeout: float) -> Iterator[Reply]:
        with self._following(doing, url, {}, timeout) as reply:
            self._check(doing, reply)
            yield reply

    @contextlib.contextmanager
    def get_range(self, doing: str, url: str, span: str, timeout: float) -> Iterator[Reply]:
        """Bytes of the file that a /resolve/ URL names."""
        with self._resolving.setdefault(url, threading.Lock()):
            if (link := self._links.get(url)) is None or link.renew_at <= time.time():
                link = self._links[url] = self._resolve(doing, url, timeout)
        try:
            with self._following(doing, link.url, {"Range": span}, timeout) as reply:
                if reply.status in (400, 401, 403, 404, 410):
                    self._forget(url, link)
                    raise TransientError(f"HTTP {reply.status} from {urlsplit(link.url).hostname} for the Hub's link")
                self._check(doing, reply)
                yield reply
        except TransientError as error:
            if isinstance(error.__context__, urllib3.exceptions.NewConnectionError):  # the Hub may know another host
                self._forget(url, link)
            raise

    def _forget(self, url: str, link: Link) -> None:
        with self._resolving[url]:
            if self._links.get(url) is link:  # otherwise another thread has renewed it
                del self._links[url]

    def _resolve(self, doing: str, url: str, timeout: float) -> Link:
        """Sends no Range: the Hub would sign the link for that range alone."""
        for _ in range(MOST_REDIRECTS):
            with self._request(doing, "HEAD", url, {}, timeout) as reply:
                if not (location := reply.get_redirect_location()):
                    self._check(doing, reply)
                    return Link(url, math.inf)
            url = urljoin(url, location)
            if not self._is_hub(url) and "/resolve/" not in urlsplit(url).path:  # a mirror may pass us on to the Hub
                return Link(url, time.time() + USED_FOR * _life(url, reply.headers.get("Date", "")))
        raise _endless(doing)

    @contextlib.contextmanager
    def _following(self, doing: str, url: str, headers: Mapping[str, str], timeout: float) -> Iterator[Reply]:
        for _ in range(MOST_REDIRECTS):
            with self._request(doing, "GET", url, headers, timeout) as reply:
                if not (location := reply.get_redirect_location()):
                    yield reply
                    return
            url = urljoin(url, location)
        raise _endless(doing)

    @contextlib.contextmanager
    def _request(self, doing: str, method: str, url: str, extra: Mapping[str, str], timeout: float) -> Iterator[Reply]:
        headers = {"User-Agent": "reshard", "Accept-Encoding": "identity", **extra}
        if self._token and self._is_hub(url):
            headers["Authorization"] = f"Bearer {self._token}"
        raw: dict[str, Any] = dict.fromkeys(("retries", "redirect", "preload_content", "decode_content"), False)
        try:
            reply: Reply = self._pool(url).urlopen(method, url, headers=headers, timeout=timeout, **raw)
            try:
                yield reply
            finally:
                if reply.length_remaining is not None and reply.length_remaining < 1 << 16:
                    reply.drain_conn()  # so that the connection can be used again
                reply.close()
                reply.release_conn()
        except (urllib3.exceptions.HTTPError, OSError, http.client.HTTPException) as error:
            text = redact(str(error), {"token": self._token, "endpoint": self.endpoint}).rstrip(".")
            if isinstance(error, urllib3.exceptions.LocationValueError):
                raise InputError(f"Cannot {doing}: {text}. Check HF_ENDPOINT and the proxy's address.") from None
            raise untrusted(doing, text, "set SSL_CERT_FILE on every node") or TransientError(text) from None

    def _is_hub(self, url: str) -> bool:
        return urlsplit(url)[:2] == urlsplit(self.endpoint)[:2]

    def _pool(self, url: str) -> urllib3.PoolManager:
        parts = urlsplit(url)
        proxy = None if urllib.request.proxy_bypass(parts.netloc) else urllib.request.getproxies().get(parts.scheme)
        with self._lock:
            if (key := (os.getpid(), proxy)) not in self._pools:  # a forked child must not share sockets
                self._pools[key] = _new_pool(proxy)
            return self._pools[key]

    def _check(self, doing: str, reply: Reply) -> None:
        if reply.status == 429:
            remedy = "Lower --workers, or set HF_TOKEN to" if self._token else "Set HF_TOKEN to"
            raise TransientError(
                "HTTP 429, the Hub's rate limit", f"{remedy} a token with a higher limit", _reset(reply.headers)
            )
        if may_pass(reply.status):
            raise TransientError(f"HTTP {reply.status}")
        if reply.status >= 300:
            raise InputError(
                f"Cannot {doing}: HTTP {reply.status}. Check the name and the revision; "
                "a private or gated model needs HF_TOKEN."
            )


@functools.cache
def client_for(endpoint: str, token: str | None) -> HubClient:
    return HubClient(endpoint, token)


def _new_pool(proxy: str | None) -> urllib3.PoolManager:
    context = urllib3.util.ssl_.create_urllib3_context()  # one for all connections: loading the CAs is slow
    context.load_default_certs()
    settings: dict[str, Any] = {"maxsize": 64, "ssl_context": context}
    if proxy is None:
        return urllib3.PoolManager(**settings)
    address = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    login = urllib3.make_headers(proxy_basic_auth=address.auth and unquote(address.auth))
    return urllib3.ProxyManager(address._replace(auth=None).url, proxy_headers=login, **settings)


def _life(url: str, date: str) -> float:
    """Seconds for which a link is good, by the clock of the server that signed it."""
    if not (expires := re.search(r"[?&]Expires=(\d+)", url)):
        return math.inf
    return int(expires[1]) - (mktime_tz(now) if (now := parsedate_tz(date)) else time.time())


def _reset(headers: Mapping[str, str]) -> float | None:
    """Seconds until a rate limit's window ends. `RateLimit: "resolvers";r=0;t=55` has 0 requests and 55 s left."""
    found = re.findall(r"\br *= *0 *; *t *= *(\d+)", headers.get("RateLimit", ""))
    found = found or re.findall(r"^\d+$", headers.get("Retry-After", ""))
    return max(map(float, found)) + 1 if found else None  # it is rounded down


def _endless(doing: str) -> StorageError:
    return StorageError(f"Cannot {doing}: the server redirects without end. Check HF_ENDPOINT.")
