"""Reads and writes of objects that botocore only signs, and that go straight to a kept socket.

Its whole pipeline takes 2 ms a request and copies every byte read. A route repeats one that it has found to work.
"""

import contextlib
import http.client
import re
import socket
import ssl
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, Self
from urllib.parse import quote, urlsplit

from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.exceptions import ClientError
from botocore.httpsession import get_cert_path
from botocore.parsers import create_parser
from botocore.utils import get_environ_proxies
from urllib3.util.wait import wait_for_read

SLICE = 1 << 20
VERBS = {"get_object": "GET", "put_object": "PUT", "upload_part": "PUT"}
_QUERY = {"PartNumber": "partNumber", "UploadId": "uploadId"}
_HEADERS = {
    "Range": "Range",
    "IfMatch": "If-Match",
    "IfNoneMatch": "If-None-Match",
    "ChecksumCRC32": "x-amz-checksum-crc32",
    "RequestPayer": "x-amz-request-payer",
}
FIELDS = {"Bucket", "Key", "Body", *_QUERY, *_HEADERS}
_SCOPE = re.compile(r"AWS4-HMAC-SHA256 Credential=.*/\d{8}/([^/]+)/s3/aws4_request,.*")


class Body:
    """The caller's buffer, uncopied. `check` raises once it must not be sent any more."""

    def __init__(self, data: memoryview, check: Callable[[], None]) -> None:
        self._data = data
        self._check = check
        self._at = 0

    def __len__(self) -> int:
        return len(self._data)

    def send(self, link: socket.socket) -> None:
        while self._at < len(self._data):  # sendall's timeout would be for the whole
            self._check()
            self._at += link.send(self._data[self._at :])

    def read(self, size: int = -1) -> memoryview:
        """For botocore, it is a file that gives more than was asked for."""
        self._check()
        self._at += SLICE
        return self._data[self._at - SLICE : self._at]

    def seek(self, position: int) -> None:
        self._at = position


class Route:
    def __init__(self, base: str, region: str | None, credentials: Any, config: Any, verify: Any) -> None:
        self._base = urlsplit(base)
        self._region = region
        self._credentials = credentials
        self._config = config
        self._idle: list[http.client.HTTPConnection] = []
        self._tls = None
        if self._base.scheme == "https":
            self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            if verify:
                self._tls.load_verify_locations(get_cert_path(verify))
            else:
                self._tls.check_hostname = False
                self._tls.verify_mode = ssl.CERT_NONE

    @classmethod
    def of(cls, sent: Any, key: str, credentials: Any, config: Any, verify: Any) -> Self | None:
        """The route of a request that botocore sent. None if it needed more than SigV4 and a socket."""
        url = sent.url.partition("?")[0]
        signed = sent.headers.get("Authorization", "")
        scope = _SCOPE.fullmatch(signed.decode() if isinstance(signed, bytes) else signed)
        special = config.proxies or config.client_cert or get_environ_proxies(url) or (signed and not scope)
        if special or not url.endswith(f"/{quote(key)}"):
            return None
        return cls(url.removesuffix(quote(key)), scope and scope[1], credentials, config, verify)

    def request(self, method: str, fields: Mapping[str, Any]) -> dict[str, Any]:
        """As botocore would answer. A body must be read to its end, or closed."""
        query = "&".join(f"{name}={quote(str(fields[f]), '')}" for f, name in _QUERY.items() if f in fields)
        path = self._base.path + quote(fields["Key"]) + (query and f"?{query}")
        body = fields.get("Body")
        headers = {"Host": self._base.netloc} | {name: fields[f] for f, name in _HEADERS.items() if f in fields}
        request = AWSRequest(VERBS[method], f"{self._base.scheme}://{self._base.netloc}{path}", headers)
        if self._region:
            request.context["client_config"] = self._config  # which leaves the body unsigned
            S3SigV4Auth(self._credentials.get_frozen_credentials(), "s3", self._region).add_auth(request)
        headers = dict(request.headers) | ({} if body is None else {"Content-Length": str(len(body))})
        link = self._link()
        try:
            link.request(VERBS[method], path, None if isinstance(body, Body) else body, headers)
            if isinstance(body, Body):
                with contextlib.suppress(ConnectionError, ssl.SSLEOFError):  # a refusal may come before the body's end
                    body.send(link.sock)
            answer = link.getresponse()
            if answer.status >= 300:
                response = {"status_code": answer.status, "headers": answer.headers, "body": answer.read()}
                raise ClientError(create_parser("rest-xml").parse(response, None), method)
        except BaseException:
            link.close()
            raise

        def release() -> None:
            if answer.isclosed():
                self._idle.append(link)
            else:
                answer.close()
                link.close()

        found = {"ETag": answer.getheader("ETag"), "ContentRange": answer.getheader("Content-Range")}
        reply = {name: value for name, value in (found | {"ContentLength": answer.length}).items() if value is not None}
        return reply | {"Body": SimpleNamespace(read=answer.read, readinto=answer.readinto, close=release)}

    def _link(self) -> http.client.HTTPConnection:
        while True:
            try:
                link = self._idle.pop()
            except IndexError:
                break
            if link.sock and not wait_for_read(link.sock, 0):  # or the store has hung up
                return link
            link.close()
        if self._tls:
            return http.client.HTTPSConnection(self._base.netloc, timeout=self._config.read_timeout, context=self._tls)
        return http.client.HTTPConnection(self._base.netloc, timeout=self._config.read_timeout)
