"""An HTTP proxy on loopback that stands between reshard and an object store, and breaks things on request."""

import contextlib
import ctypes
import http.client
import random
import socket
import struct
import threading
import time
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
    "not_implemented": (400, "NotImplemented"),
    "error_in_200": (200, "InternalError"),
    "redirect": (307, "TemporaryRedirect"),
}
# reset: the store never sees the request. lost_reply: it acts, and the client never hears. flipped: one bit of a body.
PASSING = ("internal", "gateway", "slow_down", "expired", "reset", "lost_reply", "short_body", "hang", "flipped")
# Not faults, but other stores' ways. unconditional: If-None-Match is ignored. chunked, unsized: the reply has no
# Content-Length, and comes in chunks or ends with the connection. blanks: they precede the reply, for BLANK_SECONDS.
BLANK_SECONDS = 2.5
# Bad connections. trickle: after half of the reply, a byte every TRICKLE_SECONDS. dead: no packet is acknowledged.
# empty_200: the store never sees the request.
TRICKLE_SECONDS = 0.05
BURST_SECONDS = 0.25  # between the pieces of a reply whose rate is limited


@dataclass
class Request:
    method: str
    key: str
    query: dict
    headers: dict
    size: int
    connection: int = 0  # the client's port

    @property
    def writes(self):
        return self.method not in ("GET", "HEAD")

    @property
    def upload(self):
        return self.query.get("uploadId", [None])[0]


class FaultProxy(ThreadingHTTPServer):
    """`rule(request)` gives a fault's name, a status and an error code, an Event to hold the request for, or None.

    `after(request)` runs once the store has acted, before the client hears of it. `before_body(request)` may give an
    Event, until which the request's body is left unread. `reply_rate` limits each reply to so many bytes a second.
    """

    request_queue_size = 128

    def __init__(self, server=None, port=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = port or server.port
        self.options = server and server.options | {"endpoint_url": f"http://127.0.0.1:{self.server_port}"}
        self.lock = threading.Lock()
        self.closing = threading.Event()
        self.reset()

    def reset(self):
        self.rule = self.after = self.before_body = lambda request: None
        self.requests, self.injected = [], Counter()
        self.reply_rate = None

    def error(self, status, code):
        """The headers and text of an injected error."""
        return {}, f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>" if code else "Bad gateway"

    def forward(self, method, path, body, headers):
        """The store's status, headers and content."""
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream)) as store:
            store.request(method, path, body, headers)
            answer = store.getresponse()
            return answer.status, answer.getheaders(), answer.read()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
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


def conditional(fault):
    """A rule: "unconditional" is GCS's S3 API, and "not_implemented" is Alibaba OSS."""
    return lambda request: fault if request.writes and "If-None-Match" in request.headers else None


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


def signed_without(names, method, path, body, headers, keys):
    """The other headers, signed again, since the client's signature covers them all."""
    from botocore.auth import S3SigV4Auth
    from botocore.awsrequest import AWSRequest
    from botocore.credentials import Credentials

    request = AWSRequest(method, f"http://{headers['Host']}{path}", headers, body)
    for name in names:
        del request.headers[name]
    S3SigV4Auth(Credentials(keys["key"], keys["secret"]), "s3", "us-east-1").add_auth(request)
    return dict(request.headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        proxy, url, size = self.server, urlsplit(self.path), int(self.headers.get("Content-Length", 0))
        key = unquote(url.path)[1:].partition("/")[2]
        query = parse_qs(url.query, keep_blank_values=True)
        request = Request(self.command, key, query, dict(self.headers), size, self.client_address[1])
        if gate := proxy.before_body(request):
            gate.wait()
        if len(body := self.rfile.read(size)) < size:
            return self.hang_up()
        with proxy.lock:
            proxy.requests.append(request)
            fault = proxy.rule(request)
            if fault == "flipped" and not (body and (self.command == "PUT" or "uploadType" in request.query)):
                fault = None
            if isinstance(fault, str | tuple):
                proxy.injected[fault] += 1
        if isinstance(fault, threading.Event):
            fault.wait()
        if fault in REPLIES or isinstance(fault, tuple):
            status, code = REPLIES.get(fault, fault)
            headers, text = proxy.error(status, code)
            return self.reply(status, [*headers.items(), ("Content-Length", len(text))], text.encode())
        if fault == "empty_200":
            return self.reply(200, [("Content-Length", 0)], b"")
        if fault == "dead":
            return self.drop_every_packet()
        if fault == "hang":
            with contextlib.suppress(OSError):
                self.rfile.read(1)  # until the client gives up
        if fault in ("reset", "hang"):
            return self.hang_up()
        if fault == "flipped":
            body = body[: size // 2] + bytes([body[size // 2] ^ 1]) + body[size // 2 + 1 :]
        sent = {name: value for name, value in self.headers.items() if name != "Expect"}
        if fault == "unconditional":
            sent = signed_without(["If-None-Match"], self.command, self.path, body, sent, proxy.options)
        status, headers, content = proxy.forward(self.command, self.path, body, sent)
        with proxy.lock:
            proxy.after(request)
        size = next((value for name, value in headers if name.lower() == "content-length"), len(content))
        headers = [item for item in headers if item[0].lower() not in ("transfer-encoding", "content-length")]
        if fault == "lost_reply":
            return self.hang_up()
        if fault == "chunked":
            chunks = b"%x\r\n%s\r\n0\r\n\r\n" % (len(content), content)
            return self.reply(status, [*headers, ("Transfer-Encoding", "chunked")], chunks)
        if fault == "unsized":
            return self.reply(status, [*headers, ("Connection", "close")], content)
        if fault == "blanks":
            self.reply(status, [*headers, ("Connection", "close")], b"")
            for _ in range(50):
                time.sleep(BLANK_SECONDS / 50)
                self.wfile.write(b" ")
            return self.wfile.write(content.partition(b"?>")[2])
        if fault == "trickle":
            self.reply(status, [*headers, ("Content-Length", size)], content[: len(content) // 2])
            for at in range(len(content) // 2, len(content)):
                time.sleep(TRICKLE_SECONDS)
                self.wfile.write(content[at : at + 1])
            return None
        if fault == "short_body":
            content, self.close_connection = content[: len(content) // 2], True
        return self.reply(status, [*headers, ("Content-Length", size)], content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def reply(self, status, headers, content):
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        if self.command == "HEAD":
            return
        if self.server.reply_rate:
            self.write_at(self.server.reply_rate, memoryview(content))
        else:
            self.wfile.write(content)

    def write_at(self, rate, content):
        started = time.monotonic()
        step = int(rate * BURST_SECONDS)
        for start in range(0, len(content), step):
            burst = content[start : start + step]
            time.sleep(max(started + (start + len(burst)) / rate - time.monotonic(), 0))
            self.wfile.write(burst)

    def drop_every_packet(self):
        """As if this machine had lost its power. It attaches a filter to the socket, which only Linux can."""
        so_attach_filter = 26
        keep_nothing = ctypes.create_string_buffer(struct.pack("HBBI", 6, 0, 0, 0))  # BPF's "return 0"
        self.connection.setsockopt(
            socket.SOL_SOCKET, so_attach_filter, struct.pack("HP", 1, ctypes.addressof(keep_nothing))
        )
        self.server.closing.wait()
        self.hang_up()

    def hang_up(self):
        self.close_connection = True
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()

    def log_message(self, *arguments):
        pass
