"""As much of the Hugging Face Hub as reshard uses, on loopback, and as strict.

Weights redirect to a CDN, by a link that expires and is good only for the Range, if any, that was sent to /resolve/.
Small files redirect within the Hub. Resolves are counted, and can be limited.
"""

import contextlib
import hashlib
import io
import json
import ssl
import threading
import time
import uuid
from collections import Counter
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlencode, urlsplit

LARGE = (".safetensors", ".bin", ".pt", ".model")  # and any file above 10 MB


class Hub:
    def __init__(self, model):
        self.model, self.commits, self.branches = model, {}, {}
        self.token = None  # that the Hub demands
        self.signature = uuid.uuid4().hex  # change it to revoke every link
        self.life = 3600  # of a link, in seconds
        self.limit, self.window = 3000, 300  # resolves, and the seconds in which they are allowed
        self.faults = []  # for the next ranges served: a status, or "short"
        self.clock = time.time
        self.requests = []  # paths and headers
        self.resolves = Counter()  # by file, without those that were limited
        self.forbidden = self.limited = self.connections = 0  # 403s, 429s, and sockets accepted
        self.lock, self._used = threading.Lock(), Counter()

    def commit(self, files, branch="main"):
        """Files by name, each as bytes or as a Path to stream from."""
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def commit_folder(self, folder, branch="main"):
        paths = sorted(path for path in Path(folder).rglob("*") if path.is_file())
        return self.commit({path.relative_to(folder).as_posix(): path for path in paths}, branch)

    def answer(self, path, query, headers):
        """Status, headers and body."""
        if path[0] == "cdn":
            bound, expires = query.get("Range", ""), query.get("Expires", "0")
            signed = query.get("Signature") == self._sign(path[1:], expires, bound)
            if not signed or int(expires) < self.clock() or bound not in ("", headers["Range"]):
                self.forbidden += 1
                return 403, {}, b"Auth failed"
            return self._file(path[1], path[2:], headers)
        if self.token and headers["Authorization"] != f"Bearer {self.token}":
            return 401, {}, b""
        match path:
            case ["api", "models", org, model, "revision", name] if self._has(org, model, name):
                return 200, {}, json.dumps({"sha": self.branches.get(name, name)}).encode()
            case ["api", "models", org, model, "tree", sha] if self._has(org, model, sha):
                files, at = list(self.commits[sha].items()), int(query.get("cursor", 0))
                page = [
                    {"type": "file", "path": name, "size": _size(content), "oid": _oid(content)}
                    for name, content in files[at : at + 2]
                ]
                more = {"Link": f'<{self.endpoint}/{"/".join(path)}?cursor={at + 2}>; rel="next"'}
                return 200, more if files[at + 2 :] else {}, json.dumps(page).encode()
            case ["api", "resolve-cache", "models", org, model, sha, *name] if self._has(org, model, sha):
                return self._file(sha, name, headers)
            case [org, model, "resolve", revision, *name] if self._has(org, model, revision):
                return self._resolve(self.branches.get(revision, revision), name, headers)
        return 404, {}, b""

    def _has(self, org, model, revision):
        return f"{org}/{model}" == self.model and revision in self.branches | self.commits

    def _resolve(self, sha, words, headers):
        name, (window, passed) = "/".join(words), divmod(self.clock(), self.window)
        self._used[window] += 1
        state = {"RateLimit": f'"resolvers";r={max(self.limit - self._used[window], 0)};t={int(self.window - passed)}'}
        if self._used[window] > self.limit:
            self.limited += 1
            return 429, state, b"Too many requests"
        if (content := self.commits[sha].get(name)) is None:
            return 404, state, b""
        self.resolves[name] += 1
        if not name.endswith(LARGE) and _size(content) <= 10e6:
            cached = f"/api/resolve-cache/models/{self.model}/{sha}/{quote(name)}?etag=%22{_oid(content)}%22"
            return 307, state | {"Location": cached}, b"Temporary Redirect"
        bound, expires = headers["Range"] or "", str(int(self.clock() + self.life))
        grant = {"Expires": expires, "Range": bound, "Signature": self._sign([sha, *words], expires, bound)}
        return 302, state | {"Location": f"{self.cdn}/cdn/{sha}/{quote(name)}?{urlencode(grant)}"}, b"Found"

    def _sign(self, *terms):
        return hashlib.sha1(repr((self.signature, terms)).encode()).hexdigest()

    def _file(self, sha, words, headers):
        content = self.commits[sha]["/".join(words)]
        if not headers["Range"]:
            return 200, {}, (content, 0, _size(content))
        start, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
        if start > (last := min(last, _size(content) - 1)):
            return 416, {}, b""
        fault = self.faults.pop(0) if self.faults else None
        if isinstance(fault, int):
            return fault, {}, (content, 0, _size(content)) if fault == 200 else b""
        about = {"Content-Range": f"bytes {start}-{last}/{_size(content)}", "Content-Length": last + 1 - start}
        return 206, about, (content, start, last + 1 - start - (fault == "short"))


def _size(content):
    return content.stat().st_size if isinstance(content, Path) else len(content)


def _oid(content):
    """Hashing gigabytes would delay every listing, and the cache's links are named for their content."""
    named = f"{content.resolve().name} {_size(content)}".encode() if isinstance(content, Path) else content
    return hashlib.sha1(named).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def setup(self):
        with self.server.hub.lock:
            self.server.hub.connections += 1
        super().setup()

    def do_GET(self):
        hub, url = self.server.hub, urlsplit(self.path)
        path = [unquote(word) for word in url.path[1:].split("/")]
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        with hub.lock:
            hub.requests.append((url.path, dict(self.headers)))
            status, headers, body = hub.answer(path, query, self.headers)
        content, start, size = body if isinstance(body, tuple) else (body, 0, len(body))
        headers = {"Date": formatdate(hub.clock(), usegmt=True), "Content-Length": size} | headers
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.close_connection |= size < headers["Content-Length"]
        if self.command == "GET" and size:
            with content.open("rb") if isinstance(content, Path) else io.BytesIO(content) as file:
                self.connection.sendfile(file, start, size)

    do_HEAD = do_GET


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """Clients hang up, and are killed."""


@contextlib.contextmanager
def mock_hub(model="org/model", ca=None):
    """A Hub at `hub.endpoint`. With a tests.support.servers.PrivateCa, it and its CDN speak HTTPS."""
    hub = Hub(model)
    with contextlib.ExitStack() as stack:
        for name in ("endpoint", "cdn"):
            server = stack.enter_context(_Server(("127.0.0.1", 0), _Handler))
            server.hub = hub
            if ca:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(ca.certificate, ca.key)
                server.socket = context.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            setattr(hub, name, f"http{'s' if ca else ''}://127.0.0.1:{server.server_port}")
        yield hub
