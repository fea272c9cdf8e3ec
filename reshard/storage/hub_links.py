"""The signed links by which the Hub sends a reader to its CDN, kept until they are about to expire."""

import functools
import math
import re
import threading
import time
from collections.abc import Callable, Mapping
from email.utils import mktime_tz, parsedate_tz
from typing import Any, NamedTuple

RENEW_AFTER = 0.8  # of a link's life. The rest allows for clocks that differ


class Link(NamedTuple):
    url: str
    renew_at: float  # by the wall clock, since it travels to other machines


class Links:
    """Signed links by /resolve/ URL. The Hub limits resolves, so a process shares these, as do its workers."""

    def __init__(self, token: str | None) -> None:
        self._token = token
        self._known: dict[str, Link] = {}
        self._resolving: dict[str, threading.Lock] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        fresh = {url: link for url, link in self._known.copy().items() if link.renew_at > time.time()}
        return links_for, (self._token,), fresh

    def __setstate__(self, links: Mapping[str, Link]) -> None:
        for url, link in links.items():
            self._known[url] = max(self._known.get(url, link), link, key=lambda known: known.renew_at)

    def get(self, url: str, resolve: Callable[[], Link]) -> Link:
        with self._resolving.setdefault(url, threading.Lock()):
            if url not in self._known or self._known[url].renew_at <= time.time():
                self._known[url] = resolve()
            return self._known[url]

    def forget(self, url: str, link: Link) -> None:
        with self._resolving[url]:
            if self._known.get(url) is link:  # otherwise another thread has renewed it
                del self._known[url]


@functools.cache
def links_for(token: str | None) -> Links:
    return Links(token)


def signed_link(url: str, date: str) -> Link:
    """A link to the CDN. `date` is the Date header of the reply that gave it."""
    return Link(url, time.time() + RENEW_AFTER * _expires_in(url, date))


def _expires_in(url: str, date: str) -> float:
    """Seconds for which a link is good, by the clock of the server that signed it."""
    expires = re.search(r"[?&]Expires=(\d+)", url)
    if not expires:
        return math.inf
    server_time = parsedate_tz(date)
    now = mktime_tz(server_time) if server_time else time.time()
    return int(expires[1]) - now
