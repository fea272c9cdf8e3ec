"""The HTTP session that reaches the Hub and its CDN, and what their replies say."""

import functools
import os
import re
import ssl
from collections.abc import Mapping
from http.cookiejar import DefaultCookiePolicy
from typing import Any

import requests

from reshard.errors import StorageError

SLICE = 1 << 18  # urllib3 reads into bytes of its own, which stay in the CPU's cache at this size
_CONTENT_RANGE = re.compile(r"bytes (?P<start>\d+)-\d*(/(?P<total>\d+))?")


class _SystemCas(requests.adapters.HTTPAdapter):
    """requests alone would trust certifi's CAs, and neither the system's nor SSL_CERT_FILE's."""

    def cert_verify(self, conn: Any, url: str, verify: Any, cert: Any) -> None:
        paths = ssl.get_default_verify_paths()
        super().cert_verify(conn, url, paths.cafile or verify, cert)
        conn.ca_cert_dir = paths.capath


def process_session() -> requests.Session:
    """This process's own session: a forked child must not share sockets."""
    return _session_of(os.getpid())


@functools.cache
def _session_of(pid: int) -> requests.Session:
    session = requests.Session()
    session.headers.update({"User-Agent": "reshard", "Accept-Encoding": "identity"})
    session.cookies.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # threads and tokens share the session
    for scheme in ("http://", "https://"):
        session.mount(scheme, _SystemCas(pool_maxsize=64))
    return session


def require_range(reply: requests.Response, name: str, offset: int, size: int) -> None:
    """Refuse a reply that does not start at this offset of a file of this size, such as a proxy's own page."""
    if sent := _CONTENT_RANGE.match(reply.headers.get("Content-Range", "")):
        start = int(sent["start"])
        total = sent["total"] or ""
    else:  # it is the whole file
        start = 0
        total = reply.headers.get("Content-Length", "")
    if start != offset:
        raise StorageError(f"The server of {name} ignores byte ranges. Download the model first.")
    if total.isdecimal() and int(total) != size:
        raise StorageError(
            f"The server of {name} sends a file of {total} bytes, where the Hub lists {size}. "
            "Check HF_ENDPOINT and the proxy."
        )


def fill(buffer: memoryview, reply: requests.Response) -> int:
    """Read a reply into the buffer. Returns how many bytes there were."""
    done = 0
    while done < len(buffer):
        count = reply.raw.readinto(buffer[done : done + SLICE])
        if not count:
            break
        done += count
    return done


def retry_after(headers: Mapping[str, str]) -> float | None:
    """Seconds until a rate limit's window ends. `RateLimit: "resolvers";r=0;t=55` has 0 requests and 55 s left."""
    waits = re.findall(r"\br *= *0 *; *t *= *(\d+)", headers.get("RateLimit", ""))
    waits = waits or re.findall(r"^\d+$", headers.get("Retry-After", ""))
    return max(map(float, waits)) + 1 if waits else None  # it is rounded down
