"""Google Cloud Storage and Azure Blob Storage emulators on loopback, each behind a proxy that can inject faults."""

import base64
import contextlib
import json
import os
import threading
from urllib.parse import parse_qs, quote, urlsplit

import pytest

from tests.support.proxy import FaultProxy
from tests.support.servers import find, free_port, listening, serving


def _program(path):
    if program := find(path):
        return program
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No {path}. Run scripts/install-servers.")


class Gcs(FaultProxy):
    """Adds what GCS does and the emulator does not: preconditions, generations, and the rules of a compose."""

    url = "gs://models"

    def __init__(self, port):
        super().__init__(port=port)
        self.options = {"endpoint_url": f"http://127.0.0.1:{self.server_port}", "token": "anon", "project": "test"}
        self.bare_options = self.options | {"endpoint_url": f"http://127.0.0.1:{port}"}
        self._atomic = threading.Lock()

    def error(self, status, code):
        return {}, json.dumps({"error": {"code": status, "message": code or "Injected."}})

    def forward(self, method, path, body, headers):
        url = urlsplit(path)
        query = {name: values[0] for name, values in parse_qs(url.query).items()}
        with self._atomic:
            if query.get("ifGenerationMatch") == "0":
                name = json.JSONDecoder().raw_decode(body[body.index(b"{") :].decode("latin-1"))[0]["name"]
                if self._about(quote(name, safe="")):
                    return self._refusal(412)
            generation = query.get("alt") == "media" and self._about(url.path.rpartition("/o/")[2]).get("generation")
            if generation and query.get("generation", generation) != generation:
                return self._refusal(404)
            compose = json.loads(body) if url.path.endswith("/compose") else {}
            if len(compose.get("sourceObjects", ())) > 32:
                return self._refusal(400)
            status, about, content = super().forward(method, path, body, headers)
            if status == 200 and compose.get("deleteSourceObjects"):
                for source in compose["sourceObjects"]:
                    super().forward("DELETE", f"/storage/v1/b/models/o/{quote(source['name'], safe='')}", b"", {})
        return status, about + [("X-Goog-Generation", generation)] * bool(generation), content

    def _about(self, quoted):
        status, _, content = super().forward("GET", f"/storage/v1/b/models/o/{quoted}", b"", {})
        return json.loads(content) if status == 200 else {}

    def _refusal(self, status):
        return status, [], self.error(status, None)[1].encode()


class Azure(FaultProxy):
    url = "az://models"

    def __init__(self, port, key):
        super().__init__(port=port)
        account = f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={key}"
        self.options = {"connection_string": f"{account};BlobEndpoint=http://127.0.0.1:{self.server_port}/test;"}

    def error(self, status, code):
        return {"x-ms-error-code": code, "Content-Type": "application/xml"}, super().error(status, code)[1]


@contextlib.contextmanager
def gcs(folder):
    port = free_port()
    command = [_program("gcs/bin/gcp-storage-emulator"), "start", "--host", "127.0.0.1", "--port", str(port)]
    command += ["--no-store-on-disk", "--default-bucket", "models"]
    with serving(command, lambda: listening(port), cwd=folder), Gcs(port) as proxy:
        yield proxy


@contextlib.contextmanager
def azure(folder):
    from azure.storage.blob import BlobServiceClient

    port, key = free_port(), base64.b64encode(os.urandom(32)).decode()
    command = [_program("azurite/node_modules/.bin/azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    environment = {**os.environ, "AZURITE_ACCOUNTS": f"test:{key}"}
    with serving(command, lambda: listening(port), cwd=folder, env=environment), Azure(port, key) as proxy:
        BlobServiceClient.from_connection_string(proxy.options["connection_string"]).create_container("models")
        yield proxy
