"""An HTTP proxy on loopback that stands between reshard and an S3 server, and breaks things on request."""

import contextlib
import http.client
import random
import socket
import struct
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

REPLIES = {
    "internal": (500, "InternalError"),
    "gateway": (502, None),
    "slow_down": (503, "SlowDown"),
    "expired": (400, "ExpiredToken"),
    "denied": (403, "AccessDenied"),
    "full": (507, "XMinioStorageFull"),
    "unequal": (400, "InvalidPart"),
}
# reset: the store never sees the request. lost_reply: it acts, and the client never hears. flipped: one bit of a body.
PASSING = ("internal", "gateway", "slow_down", "expired", "reset", "lost_reply", "short_body", "hang", "flipped")


@dataclass
class Request:
    method: str
    key: str
    query: dict
    headers: dict
    size: int

    @property
    def writes(self):
        return self.method not in ("GET", "HEAD")

    @property
    def upload(self):
        return self.query.get("uploadId", [None])[0]


class FaultProxy(ThreadingHTTPServer):
    """`rule(request)` gives a fault's name, an Event to hold the request for, or None.

    `after(request)` runs once the store has acted, before the client hears of it.
    """

    request_queue_size = 128

    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = server.port
        self.options = server.options | {"endpoint_url": f"http://127.0.0.1:{self.server_port}"}
        self.lock = threading.Lock()
        self.reset()

    def reset(self):
        self.rule = self.after = lambda request: None
        self.requests, self.injected = [], Counter()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, client_address):
        """Clients are killed on purpose."""


def first(count, fault, when=lambda request: True):
    """A rule: the fault, for the first few requests that match."""
    faults = iter([fault] * count)
    return lambda request: next(faults, None) if when(request) else None


def at_random(seed, rate, faults=PASSING):
    chance = random.Random(seed)
    return lambda request: chance.choice(faults) if chance.random() < rate else None


def equal_parts_only():
    """A rule: Cloudflare R2's, that the parts of an upload are one size, but for a last one that may be smaller."""
    sizes = defaultdict(dict)

    def rule(request):
        if request.upload and request.method == "PUT":
            sizes[request.upload][int(request.query["partNumber"][0])] = request.size
        elif request.upload and request.method == "POST":
            *most, last = (size for _, size in sorted(sizes[request.upload].items()))
            return "unequal" if len(set(most)) > 1 or (most and last > most[0]) else None
        return None

    return rule


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, url, size = self.server, urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        if len(body := self.rfile.read(size)) < size:
            return self.hang_up()
        key = unquote(url.path)[1:].partition("/")[2]
        request = Request(self.command, key, parse_qs(url.query, keep_blank_values=True), dict(self.headers), size)
        with proxy.lock:
            proxy.requests.append(request)
            fault = proxy.rule(request)
            if fault == "flipped" and not (body and self.command == "PUT"):
                fault = None
            if isinstance(fault, str):
                proxy.injected[fault] += 1
        if isinstance(fault, threading.Event):
            fault.wait()
        if fault in REPLIES:
            status, code = REPLIES[fault]
            text = f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>" if code else "Bad gateway"
            return self.reply(status, [("Content-Length", len(text))], text.encode())
        if fault == "hang":
            with contextlib.suppress(OSError):
                self.rfile.read(1)  # until the client gives up
        if fault in ("reset", "hang"):
            return self.hang_up()
        if fault == "flipped":
            body = bytes([body[0] ^ 1]) + body[1:]
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", proxy.upstream)) as store:
            store.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = store.getresponse()
            content = answer.read()
        with proxy.lock:
            proxy.after(request)
        headers = [(name, value) for name, value in answer.getheaders() if name != "Transfer-Encoding"]
        if answer.getheader("Content-Length") is None:
            headers.append(("Content-Length", len(content)))
        if fault == "lost_reply":
            return self.hang_up()
        if fault == "short_body":
            content, self.close_connection = content[: len(content) // 2], True
        return self.reply(answer.status, headers, content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def hang_up(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()

    def log_message(self, *arguments):
        pass
