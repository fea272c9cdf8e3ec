"""The S3 store, against a server on loopback whose TLS connections break."""

import contextlib
import os
import pickle
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from reshard.errors import StorageError
from reshard.storage import open_store
from tests.support.servers import PrivateCa

BAD_RECORD = b"\x17\x03\x03\x00\x20" + bytes(32)  # application data that no key decrypts


class Uploads(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.server.faults:
            self.server.faults -= 1
            self.close_connection = True
            os.write(self.connection.fileno(), BAD_RECORD)
            return
        self.server.bodies.append(body)
        self.send_response(200)
        self.send_header("ETag", '"etag"')
        self.send_header("Content-Length", 0)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def store_and_server(folder, tls):
    ca = PrivateCa(folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), Uploads) as server:
        server.faults = 0
        server.bodies = []
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(ca.certificate, ca.key)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        options = {"endpoint_url": f"https://127.0.0.1:{server.server_port}", "verify": ca.bundle}
        options |= {"key": "test-key", "secret": "test-secret", "backoff": "0.001", "stall_timeout": "5"}
        try:
            yield open_store("s3://bucket/out", options), server
        finally:
            server.shutdown()


@pytest.mark.parametrize("on_a_mover", [False, True])
def test_a_request_outlives_a_broken_connection(on_a_mover, tmp_path):
    with store_and_server(tmp_path, tls=True) as (store, server):
        store.put("first", b"1")
        if on_a_mover:
            store = pickle.loads(pickle.dumps(store))
        server.faults = 2
        store.put("second", b"2")
    assert (server.bodies, server.faults) == ([b"1", b"2"], 0)


def test_an_endpoint_that_has_never_spoken_tls_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(Uploads, "handle", lambda handler: handler.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n"))
    with store_and_server(tmp_path, tls=False) as (store, _), pytest.raises(StorageError, match="speaks HTTPS"):
        store.put("first", b"1")
