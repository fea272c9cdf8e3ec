"""As much of the Hugging Face Hub as reshard uses, on loopback: revisions, paged trees, and redirects to a CDN."""

import contextlib
import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit


class Hub:
    """Serves org/model."""

    def __init__(self):
        self.commits, self.branches, self.requests = {}, {}, []
        self.token, self.signature, self.faults = None, "first", []

    def commit(self, files, branch="main"):
        sha = hashlib.sha1(str(len(self.commits)).encode()).hexdigest()
        self.commits[sha], self.branches[branch] = files, sha
        return sha

    def answer(self, path, query, headers):
        """Status, headers and body."""
        if path[0] == "cdn":
            if query["signature"] != [self.signature]:
                return 403, {}, b""
            data = self.commits[path[1]]["/".join(path[2:])]
            start, last = map(int, headers["Range"].removeprefix("bytes=").split("-"))
            return 206, {"Content-Range": f"bytes {start}-{last}/{len(data)}"}, data[start : last + 1]
        if self.token and headers["Authorization"] != f"Bearer {self.token}":
            return 401, {}, b""
        match path:
            case ["api", "models", "org", "model", "revision", name] if name in self.branches | self.commits:
                return 200, {}, json.dumps({"sha": self.branches.get(name, name)}).encode()
            case ["api", "models", "org", "model", "tree", sha]:
                files, at = list(self.commits[sha].items()), int(query.get("cursor", [0])[0])
                page = [
                    {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                    for name, data in files[at : at + 2]
                ]
                more = {"Link": f'<{self.endpoint}/{"/".join(path)}?cursor={at + 2}>; rel="next"'}
                return 200, more if files[at + 2 :] else {}, json.dumps(page).encode()
            case ["org", "model", "resolve", revision, *name]:
                sha = self.branches.get(revision, revision)
                return 302, {"Location": f"{self.cdn}/cdn/{sha}/{'/'.join(name)}?signature={self.signature}"}, b""
        return 404, {}, b""


@contextlib.contextmanager
def mock_hub():
    hub = Hub()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            hub.requests.append((url.path, dict(self.headers)))
            path = [unquote(word) for word in url.path[1:].split("/")]
            status, headers, body = hub.answer(path, parse_qs(url.query), self.headers)
            fault = hub.faults.pop(0) if hub.faults and status == 206 else None
            self.send_response_only(fault if isinstance(fault, int) else status)
            for name, value in ({} if fault == 200 else headers).items():
                self.send_header(name, value)
            self.send_header("Content-Length", len(body))
            self.end_headers()
            self.wfile.write(body[:-1] if fault == "short" else body)

    with contextlib.ExitStack() as stack:
        for name in ("endpoint", "cdn"):
            server = stack.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
            setattr(hub, name, f"http://127.0.0.1:{server.server_port}")
        yield hub
