"""One S3 request: its credentials, its body, its time limit and its retries."""

import os
import re
import threading
from collections.abc import Callable
from http.client import HTTPException
from typing import Any

import botocore.exceptions as boto
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from reshard.errors import InputError, StorageError, memory_explained
from reshard.storage.certificates import CaBundle
from reshard.storage.options import merged
from reshard.storage.redaction import redact, remember
from reshard.storage.retry import RetryPolicy, ThrottledError, TransientError, certificate_error, is_retryable
from reshard.storage.s3_connection import CONFIG, Connection, with_environment

Reply = dict[str, Any]
SLICE = 1 << 20  # of a body, in one read or write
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
    HTTPError,
    HTTPException,
    OSError,
)


class RefusedError(StorageError):
    """The store answered, and would answer the same again."""

    code = ""


class S3Client:
    """Sends requests, tries them again, and turns their failures into reshard's errors."""

    def __init__(self, options: dict[str, Any], retry: RetryPolicy) -> None:
        self._retry = retry
        timeouts = dict.fromkeys(("connect_timeout", "read_timeout"), self._retry.stall_timeout)
        self._options = merged({"config_kwargs": CONFIG | timeouts}, with_environment(options))
        self._lock = threading.Lock()
        self._live: Connection | None = None
        self._has_succeeded = False
        verify = self._options.get("client_kwargs", {}).get("verify")
        self._ca = CaBundle(verify) if isinstance(verify, str | os.PathLike) else None

    def __getstate__(self) -> dict[str, Any]:
        return {"_retry": self._retry, "_options": self._options, "_ca": self._ca}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.Lock(), _live=None, _has_succeeded=True)  # on the driver

    @property
    def endpoint(self) -> str:
        return str(self._options.get("endpoint_url") or self._options.get("client_kwargs", {}).get("endpoint_url", ""))

    def call(self, doing: str, method: str, into: memoryview | None = None, **fields: Any) -> Reply:
        """The reply. Its body fills `into`, or else comes back as bytes. `doing` completes "Cannot ..."."""

        def attempt() -> Reply:
            try:
                connection = self._connection()
            except boto.CredentialRetrievalError as error:
                raise TransientError(redact(str(error))) from None
            except (TypeError, ValueError, KeyError, boto.BotoCoreError) as error:
                text = redact(str(error))
                raise InputError(f"Cannot {doing}: {text}. Check the storage options.") from None
            request = _Attempt(connection, method, fields, into)
            try:
                reply = request.wait(self._retry.stopped)
                self._has_succeeded = True
                return reply
            except (TransientError, MemoryError):
                raise
            except Exception as error:
                raise self._explain(error, doing, connection) from None

        with memory_explained(f"trying to {doing}"):
            return self._retry.run(doing, attempt)

    def _connection(self) -> Connection:
        with self._lock:
            if self._live is None:
                remember(self._options)
                trust = {"client_kwargs": {"verify": self._ca.path()}} if self._ca else {}
                self._live = Connection(merged(self._options, trust))
            return self._live

    def _explain(self, error: Exception, doing: str, connection: Connection) -> Exception:
        """The error to raise in place of botocore's."""
        if isinstance(error, boto.ClientError):
            return self._explain_refusal(error.response, doing, connection)
        if isinstance(error, TimeoutError | boto.ReadTimeoutError):
            return TransientError(f"no answer for {self._retry.stall_timeout:g} s")
        text = redact(str(error)).rstrip(".") or type(error).__name__
        if isinstance(error, boto.SSLError):
            refusal = certificate_error(doing, error, "name its file in AWS_CA_BUNDLE or the storage option verify")
            if refusal:
                return refusal
            if self._has_succeeded:  # so the endpoint speaks HTTPS, and only this connection has broken
                return TransientError(text)
            return StorageError(f"Cannot {doing}: {text}. Check that the endpoint speaks HTTPS.")
        if isinstance(error, boto.NoCredentialsError):
            self._forget(connection)
            if self._has_succeeded:
                return TransientError(text, "Give every node the role or the profile that the driver has")
        if isinstance(error, _CONNECTION_ERRORS):
            return TransientError(text)
        if isinstance(error, TypeError | ValueError | boto.ParamValidationError | boto.ProfileNotFound):
            return InputError(f"Cannot {doing}: {text}. Check the URL and its storage options.")
        return StorageError(f"Cannot {doing}: {text}. Check the credentials; a public bucket needs anon=true.")

    def _explain_refusal(self, response: Reply, doing: str, connection: Connection) -> Exception:
        details = response.get("Error", {})
        code = str(details.get("Code"))
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        text = redact(f"{code}, {details.get('Message')}").rstrip(".")
        if code in _EXPIRED:
            self._forget(connection)
            return TransientError(f"the credentials have expired and no newer ones were found: {text}")
        if code not in _FULL:
            if _THROTTLED.search(code) or status == 429 or (status == 503 and self._retry.has_served):
                return ThrottledError(text)
            if code in _RETRYABLE or code in _DAMAGED or is_retryable(status):
                return TransientError(text)
        refused = RefusedError(f"Cannot {doing}: {text}. {_remedy(code, status)}.")
        refused.code = code
        return refused

    def _forget(self, connection: Connection) -> None:
        """A new session looks for credentials afresh."""
        with self._lock:
            if self._live is connection:
                self._live = None


class _Body:
    """The caller's buffer as a file for botocore, uncopied. `check` raises once it must not be sent any more."""

    def __init__(self, data: memoryview, check: Callable[[], None]) -> None:
        self._data = data
        self._check = check
        self._at = 0

    def __len__(self) -> int:
        return len(self._data)

    def read(self, size: int = -1) -> memoryview:
        """Gives more than the few kilobytes that are asked for, which saves most of the calls."""
        self._check()
        start = self._at
        self._at += SLICE
        return self._data[start : self._at]

    def seek(self, position: int) -> None:
        self._at = position


class _Attempt:
    """It runs on a thread of its own, so that a job which is stopping need not wait for a silent socket."""

    def __init__(self, connection: Connection, method: str, fields: Reply, into: memoryview | None) -> None:
        self._outcome: Reply | BaseException = {}
        self._abandoned = False
        body = fields.get("Body")
        if body is not None:
            fields = fields | {"Body": _Body(body, self._check) if len(body) > SLICE else bytes(body)}
        self._thread = threading.Thread(target=self._run, args=(connection, method, fields, into), daemon=True)

    def wait(self, stopped: threading.Event) -> Reply:
        try:
            self._thread.start()
            while self._thread.is_alive():
                if stopped.is_set():
                    raise TransientError("the job is stopping")
                self._thread.join(0.2)
        finally:
            self._abandoned = True
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    def _check(self) -> None:
        if self._abandoned:
            raise TransientError("the job is stopping")

    def _run(self, connection: Connection, method: str, fields: Reply, into: memoryview | None) -> None:
        try:
            reply = connection.request(method, fields)
            stream = reply.get("Body")
            if stream is not None:
                try:
                    self._take_body(reply, stream, into)
                finally:
                    stream.close()
            self._outcome = reply
        except BaseException as error:
            self._outcome = error

    def _take_body(self, reply: Reply, stream: Any, into: memoryview | None) -> None:
        if into is None:
            reply["Body"] = stream.read()
            return
        span = re.match(r"bytes (\d+)-(\d+)", reply.get("ContentRange", ""))  # a proxy may leave out the length
        size = reply.setdefault("ContentLength", int(span[2]) - int(span[1]) + 1 if span else len(into))
        if size != len(into):  # the caller finds that the object is too short
            return
        done = 0
        while done < size:
            chunk = stream.read(min(size - done, SLICE))
            if not chunk:
                raise TransientError(f"the reply ended after {done} of {size} bytes")
            into[done : done + len(chunk)] = chunk
            done += len(chunk)
        if stream.read(1):
            raise TransientError(f"the reply is longer than the {size} bytes asked for")


def _remedy(code: str, status: int) -> str:
    if code == "NoSuchBucket":
        return "Check the name and the endpoint, or create the bucket: reshard never does"
    if code in _FULL:
        return "Free some space, then run the same command again"
    if status in (401, 403):
        return "Check this side's keys and the bucket's policy"
    return "Check the URL and its storage options"
