"""Google Cloud Storage and Azure Blob Storage emulators on loopback. Each yields a bucket's URL and its options."""

import base64
import contextlib
import os

import pytest

from tests.support.servers import find, free_port, listening, serving


def _program(path):
    if program := find(path):
        return program
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No {path}. Run scripts/install-servers.")


@contextlib.contextmanager
def gcs(folder):
    port = free_port()
    command = [_program("gcs/bin/gcp-storage-emulator"), "start", "--host", "127.0.0.1", "--port", str(port)]
    with serving([*command, "--no-store-on-disk", "--default-bucket", "models"], lambda: listening(port), cwd=folder):
        yield "gs://models", {"endpoint_url": f"http://127.0.0.1:{port}", "token": "anon", "project": "test"}


@contextlib.contextmanager
def azure(folder):
    from azure.storage.blob import BlobServiceClient

    port, key = free_port(), base64.b64encode(os.urandom(32)).decode()
    command = [_program("azurite/node_modules/.bin/azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port)]
    command += ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    connection = (
        f"DefaultEndpointsProtocol=http;AccountName=test;AccountKey={key};BlobEndpoint=http://127.0.0.1:{port}/test;"
    )
    with serving(command, lambda: listening(port), cwd=folder, env={**os.environ, "AZURITE_ACCOUNTS": f"test:{key}"}):
        BlobServiceClient.from_connection_string(connection).create_container("models")
        yield "az://models", {"connection_string": connection}
