"""A real S3 server on loopback, and a view of its buckets that does not go through reshard."""

import contextlib
import functools
import os
import ssl
import sys
import tempfile
import urllib.request
import uuid
import warnings
from pathlib import Path

from tests.support.servers import PrivateCa, find, free_port, listening, serving


class S3Server:
    def __init__(self, port, key, secret, is_minio, ca=None):
        self.port, self.is_minio, self.ca = port, is_minio, ca
        self.endpoint = f"http{'s' if ca else ''}://127.0.0.1:{port}"
        self.options = {"endpoint_url": self.endpoint, "key": key, "secret": secret} | ({"verify": ca} if ca else {})

    @functools.cached_property
    def client(self):
        import botocore.session

        keys = {"aws_access_key_id": self.options["key"], "aws_secret_access_key": self.options["secret"]}
        session = botocore.session.Session()
        return session.create_client("s3", "us-east-1", endpoint_url=self.endpoint, verify=self.ca, **keys)

    def new_bucket(self):
        bucket = Bucket(self, f"test-{uuid.uuid4().hex[:12]}")
        self.client.create_bucket(Bucket=bucket.name)
        return bucket


class Bucket:
    def __init__(self, server, name):
        self.server, self.client, self.name = server, server.client, name
        self.url, self.options = f"s3://{name}", dict(server.options)

    def flags(self, side):
        """The command line's options for this bucket as "src" or "dst"."""
        return [word for key, value in self.options.items() for word in (f"--{side}-option", f"{key}={value}")]

    def upload(self, folder, prefix):
        """Copy a local folder in, and return its URL."""
        for path in Path(folder).rglob("*"):
            if path.is_file():
                with path.open("rb") as file:
                    self.client.put_object(Bucket=self.name, Key=f"{prefix}/{path.relative_to(folder)}", Body=file)
        return f"{self.url}/{prefix}"

    def download(self, prefix, folder):
        for name in self.names(prefix):
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_bytes(self.read(f"{prefix}/{name}"))
        return Path(folder)

    def names(self, prefix=""):
        prefix = prefix and f"{prefix}/"
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=prefix)
        return [item["Key"].removeprefix(prefix) for page in pages for item in page.get("Contents", ())]

    def read(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def contents(self, prefix):
        return {name: self.read(f"{prefix}/{name}") for name in self.names(prefix)}

    def open_uploads(self):
        return [
            (u["Key"], u["UploadId"]) for u in self.client.list_multipart_uploads(Bucket=self.name).get("Uploads", ())
        ]

    def empty(self, prefix=""):
        for key, upload in self.open_uploads():
            self.client.abort_multipart_upload(Bucket=self.name, Key=key, UploadId=upload)
        for name in self.names(prefix):
            self.client.delete_object(Bucket=self.name, Key=f"{prefix}/{name}".lstrip("/"))


@contextlib.contextmanager
def s3_server(folder, key="minioadmin", secret="minioadmin", tls=False):
    """MinIO, keeping its data in the folder. Outside CI, moto's server stands in where there is no MinIO.

    With `tls` it speaks HTTPS, and `server.ca` is the file of the private CA that signed its certificate.
    """
    port, program = free_port(), find("minio/bin/minio")
    with tempfile.TemporaryDirectory() as certificates:
        ca = PrivateCa(certificates) if tls else None
        server = S3Server(port, key, secret, bool(program), ca and ca.bundle)
        if program:
            command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", "--certs-dir", certificates]
            environment = {**os.environ, "MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
            running = serving([*command, str(folder)], lambda: _healthy(server), env=environment)
        elif os.environ.get("CI"):
            raise RuntimeError("CI needs a real MinIO. Run scripts/install-servers.")
        else:
            warnings.warn("No MinIO (see scripts/install-servers): the S3 tests use moto's server.", stacklevel=1)
            command = [sys.executable, "-m", "moto.server", "--host", "127.0.0.1", "--port", str(port)]
            command += ["--ssl-cert", ca.certificate, "--ssl-key", ca.key] if ca else []
            running = serving(command, lambda: listening(port))
        with running:
            yield server


def _healthy(server):
    context = server.ca and ssl.create_default_context(cafile=server.ca)
    try:
        with urllib.request.urlopen(f"{server.endpoint}/minio/health/cluster", timeout=5, context=context):
            return True
    except OSError:
        return False
