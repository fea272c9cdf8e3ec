"""One S3 request: its credentials, its body, its time limit and its retries."""

import asyncio
import concurrent.futures
import os
import re
import threading
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import aiohttp
import botocore.exceptions as boto
import s3fs
from aiobotocore.session import AioSession
from botocore.loaders import create_loader
from botocore.parsers import ResponseParserError

from reshard.errors import InputError, StorageError, memory_explained
from reshard.storage.certificates import CaBundle
from reshard.storage.locations import redact
from reshard.storage.options import merged
from reshard.storage.retry import SLOW_DOWN, RetryPolicy, TransientError, certificate_error, is_retryable

Reply = dict[str, Any]
SLICE = 1 << 20
COMPLETE_TIMEOUT = 3600.0  # seconds
MODELS = create_loader()  # shared, since parsing the description of S3 is most of the cost of a client
_CONFIG = {
    # Signing a body means a SHA-256 of it, which costs more than the rest of a conversion. We send a CRC instead.
    "s3": {"payload_signing_enabled": False},
    "request_checksum_calculation": "when_required",
    "response_checksum_validation": "when_required",
    "retries": {"total_max_attempts": 1},
    "max_pool_connections": 64,
}
# botocore asks for a node's role once, for a second. EC2 throttles that, and all of a node's movers ask together.
_METADATA = {"metadata_service_num_attempts": 3, "metadata_service_timeout": 2}
_RETRYABLE = {
    *("RequestTimeout", "RequestTimeoutException", "IncompleteBody", "InternalError", "ClientDisconnect"),
    *("ConditionalRequestConflict", "OperationAborted", "PriorRequestNotComplete", "TransactionInProgressException"),
}
_THROTTLED = re.compile(r"SlowDown|Throttl|TooManyRequests|(Request|Bandwidth|^)LimitExceeded|ThroughputExceeded")
_DAMAGED = {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"}
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidTokenId"}
_FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "507"}
_CONNECTION_ERRORS = (
    boto.HTTPClientError,
    boto.ConnectionError,
    boto.IncompleteReadError,
    boto.CredentialRetrievalError,
    ResponseParserError,
    aiohttp.ClientError,
    ConnectionError,
)


class RefusedError(StorageError):
    """The store answered, and would answer the same again."""

    code = ""


class S3Client:
    def __init__(self, options: dict[str, Any], retry: RetryPolicy) -> None:
        self._retry = retry
        timeouts = dict.fromkeys(("connect_timeout", "read_timeout"), self._retry.stall_timeout)
        self._options = merged({"config_kwargs": _CONFIG | timeouts}, _with_environment(options))
        self._lock = threading.Lock()
        self._live: Any = None
        self._had_credentials = False
        verify = self._options.get("client_kwargs", {}).get("verify")
        self._ca = CaBundle(verify) if isinstance(verify, str | os.PathLike) else None

    def __getstate__(self) -> dict[str, Any]:
        return {"_retry": self._retry, "_options": self._options, "_ca": self._ca}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock(), _live=None, _had_credentials=True)  # the driver had

    @property
    def endpoint(self) -> str:
        return str(self._options.get("endpoint_url") or self._options.get("client_kwargs", {}).get("endpoint_url", ""))

    def call(self, doing: str, method: str, into: memoryview | None = None, **fields: Any) -> Reply:
        """The reply. Its body fills `into`, or else comes back as bytes. `doing` completes "Cannot ..."."""

        def attempt() -> Reply:
            try:
                filesystem = self._filesystem()
            except (TypeError, ValueError, KeyError, boto.BotoCoreError) as error:
                text = redact(str(error), self._options)
                raise InputError(f"Cannot {doing}: {text}. Check the storage options.") from None
            request = asyncio.run_coroutine_threadsafe(self._request(filesystem, method, fields, into), filesystem.loop)
            try:
                while not self._retry.stopped.is_set():
                    if concurrent.futures.wait([request], timeout=0.2).done:
                        reply, self._had_credentials = request.result(), True
                        return reply
                raise TransientError("the job is stopping")
            except (TransientError, MemoryError):
                raise
            except Exception as error:
                raise self._explain(error, doing, filesystem) from None
            finally:
                request.cancel()

        with memory_explained(f"trying to {doing}"):
            return self._retry.run(doing, attempt)

    def _filesystem(self) -> Any:
        with self._lock:
            if self._live is None:
                trust = {"client_kwargs": {"verify": self._ca.path()}} if self._ca else {}
                filesystem = s3fs.S3FileSystem(**merged(self._options, trust), skip_instance_cache=True)
                filesystem.retries = 1
                if filesystem.session is None:
                    session = filesystem.session = AioSession(**filesystem.kwargs)
                    session.register_component("data_loader", MODELS)
                    for name, least in _METADATA.items():
                        session.set_config_variable(name, max(session.get_config_variable(name), least))
                self._live = filesystem
            return self._live

    async def _request(self, filesystem: Any, method: str, fields: Reply, into: memoryview | None) -> Reply:
        seconds, clock = self._retry.stall_timeout, asyncio.get_running_loop().time
        if method == "complete_multipart_upload":  # S3 sends blanks meanwhile, which only the socket's timeout sees
            seconds = max(seconds, COMPLETE_TIMEOUT)
        await filesystem.set_session()
        async with asyncio.timeout(seconds) as limit:
            active = True

            def moved() -> None:
                if active and not limit.expired():
                    limit.reschedule(clock() + seconds)

            if (body := fields.get("Body")) is not None:
                fields = fields | {"Body": _Body(body, moved) if len(body) > SLICE else bytearray(body)}
            try:
                reply: Reply = await filesystem._call_s3(method, filesystem.req_kw, **fields)
                if (stream := reply.get("Body")) is not None:
                    try:
                        await _take_body(reply, stream, into, moved)
                    finally:
                        stream.close()
            finally:
                active = False
        return reply

    def _explain(self, error: Exception, doing: str, filesystem: Any) -> Exception:
        if isinstance(error, TimeoutError | boto.ReadTimeoutError):
            return TransientError(f"no answer for {self._retry.stall_timeout:g} s")
        if isinstance(error.__cause__, boto.ClientError):  # s3fs folds many codes into one errno
            error = error.__cause__
        if not isinstance(error, boto.ClientError):
            text = redact(str(error), self._options).rstrip(".") or type(error).__name__
            if isinstance(error, boto.SSLError):
                refusal = certificate_error(doing, text, "name its file in AWS_CA_BUNDLE or the storage option verify")
                return refusal or StorageError(f"Cannot {doing}: {text}. Check that the endpoint speaks HTTPS.")
            if isinstance(error, boto.NoCredentialsError):
                self._forget(filesystem)
                if self._had_credentials:
                    return TransientError(text, "Give every node the role or the profile that the driver has")
            if isinstance(error, _CONNECTION_ERRORS):
                return TransientError(text)
            if isinstance(error, TypeError | ValueError | boto.ParamValidationError | boto.ProfileNotFound):
                return InputError(f"Cannot {doing}: {text}. Check the URL and its storage options.")
            return StorageError(f"Cannot {doing}: {text}. Check the credentials; a public bucket needs anon=true.")
        code = str(error.response.get("Error", {}).get("Code"))
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        text = redact(f"{code}, {error.response.get('Error', {}).get('Message')}", self._options).rstrip(".")
        if code in _EXPIRED:
            self._forget(filesystem)
            return TransientError(f"the credentials have expired and no newer ones were found: {text}")
        if code not in _FULL and (_THROTTLED.search(code) or status == 429):
            return TransientError(text, SLOW_DOWN)
        if code not in _FULL and (code in _RETRYABLE | _DAMAGED or is_retryable(status)):
            return TransientError(text)
        refused = RefusedError(f"Cannot {doing}: {text}. {_remedy(code, status)}.")
        refused.code = code
        return refused

    def _forget(self, filesystem: Any) -> None:
        """A new session looks for credentials afresh."""
        with self._lock:
            self._live = None if self._live is filesystem else self._live


class _Body:
    """Passes for a file with botocore, and hands aiohttp slices of the caller's buffer, uncopied."""

    def __init__(self, data: memoryview, moved: Callable[[], None]) -> None:
        self._data, self._moved = data, moved

    def __len__(self) -> int:
        return len(self._data)

    def read(self, size: int = -1) -> bytes:
        raise ValueError("payload signing and botocore's own checksums must stay off")

    def seek(self, position: int) -> None:
        """Every pass starts from the first byte."""

    async def __aiter__(self) -> AsyncIterator[memoryview]:
        for start in range(0, len(self._data), SLICE):
            self._moved()
            yield self._data[start : start + SLICE]


async def _take_body(reply: Reply, stream: Any, into: memoryview | None, moved: Callable[[], None]) -> None:
    """A proxy may leave out the Content-Length."""
    if into is None:
        reply["Body"] = body = bytearray()
        while chunk := await stream.read(SLICE):
            body += chunk
            moved()
        return
    span = re.match(r"bytes (\d+)-(\d+)", reply.get("ContentRange", ""))
    size = reply.setdefault("ContentLength", int(span[2]) - int(span[1]) + 1 if span else len(into))
    if size == len(into):  # otherwise the caller finds that the object is too short
        await _receive(stream, into, moved)


async def _receive(stream: Any, buffer: memoryview, moved: Callable[[], None]) -> None:
    done = 0
    while chunk := await stream.read(SLICE):
        if done + len(chunk) > len(buffer):
            raise TransientError(f"the reply is longer than the {len(buffer)} bytes asked for")
        buffer[done : done + len(chunk)] = chunk
        done += len(chunk)
        moved()
    if done < len(buffer):
        raise TransientError(f"the reply ended after {done} of {len(buffer)} bytes")


def _remedy(code: str, status: int) -> str:
    if code == "NoSuchBucket":
        return "Check the name and the endpoint, or create the bucket: reshard never does"
    if code in _FULL:
        return "Free some space, then run the same command again"
    if status in (401, 403):
        return "Check this side's keys and the bucket's policy"
    return "Check the URL and its storage options"


def _with_environment(options: Mapping[str, Any]) -> dict[str, Any]:
    """Fold in the AWS_* variables, since workers on other machines do not inherit the driver's."""
    given, found = {*options, *options.get("client_kwargs", ())}, dict[str, Any]()
    endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
    if endpoint and "endpoint_url" not in given:
        found["endpoint_url"] = endpoint
    if region := options.get("region_name") or os.environ.get("AWS_DEFAULT_REGION") or os.environ.get("AWS_REGION"):
        found["client_kwargs"] = {"region_name": region}
    if (verify := options.get("verify", os.environ.get("AWS_CA_BUNDLE") or None)) is not None:
        found = merged(found, {"client_kwargs": {"verify": verify}})
    chosen = given & {"key", "username", "anon", "profile", "session", "aws_access_key_id"}
    if os.environ.get("AWS_ACCESS_KEY_ID") and not chosen:
        names = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
        found |= {option: os.environ[name] for option, name in names.items() if os.environ.get(name)}
    return merged(found, {name: value for name, value in options.items() if name not in ("region_name", "verify")})
