"""An S3 request from start to end: its credentials, its retries, and its failures as reshard's errors."""

import os
import threading
import time
from http.client import HTTPException
from typing import Any

import botocore.exceptions as boto
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from reshard.errors import InputError, StorageError, memory_explained
from reshard.storage.certificates import CaBundle
from reshard.storage.options import merged
from reshard.storage.redaction import redact, remember
from reshard.storage.retry import CredentialsError, RetryPolicy, TransientError, certificate_error
from reshard.storage.s3_attempt import Reply, S3Request
from reshard.storage.s3_connection import CONFIG, Connection
from reshard.storage.s3_environment import with_environment
from reshard.storage.s3_errors import DAMAGED, EXPIRED, NEEDS_VIRTUAL_HOST, Refusal
from reshard.storage.s3_stragglers import Stragglers

_CONNECTION_ERRORS = (
    boto.HTTPClientError,
    boto.ConnectionError,
    boto.IncompleteReadError,
    ResponseParserError,
    HTTPError,
    HTTPException,
    OSError,
)
_NO_CREDENTIALS = "Give every node the role or the profile that the driver has"


class S3Client:
    """Sends requests, from any number of threads. A store shares it with the stores of its folders."""

    def __init__(self, options: dict[str, Any], retry: RetryPolicy) -> None:
        self.sends_md5 = False  # beside the CRC32, for a store that ignores that
        self.checks_writes = True  # False for one that ignores both
        self._retry = retry
        self._options = merged({"config_kwargs": CONFIG}, with_environment(options))
        verify = self._options.get("client_kwargs", {}).get("verify")
        self._ca = CaBundle(verify) if isinstance(verify, str | os.PathLike) else None
        self._start_in_this_process()

    def _start_in_this_process(self) -> None:
        self._lock = threading.Lock()
        self._live: Connection | None = None
        self._stragglers = Stragglers(self._retry)

    def __getstate__(self) -> dict[str, Any]:
        return {name: vars(self)[name] for name in ("sends_md5", "checks_writes", "_retry", "_options", "_ca")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start_in_this_process()

    @property
    def endpoint(self) -> str:
        return str(self._options.get("endpoint_url") or self._options.get("client_kwargs", {}).get("endpoint_url", ""))

    def call(
        self, doing: str, method: str, into: memoryview | None = None, is_damaged: bool = False, **fields: Any
    ) -> Reply:
        """The reply. Its body fills `into`, or else comes back as bytes. `doing` completes "Cannot ...".

        A request that `is_damaged` has a wrong checksum on purpose, and is not tried again for that.
        """
        request = S3Request(method, fields, into)

        def attempt() -> Reply:
            connection = self._connection(doing)
            started = time.monotonic()
            try:
                return self._stragglers.send(connection, request)
            except (TransientError, MemoryError):
                raise
            except boto.ClientError as error:
                refusal = Refusal.of(error.response)
                if is_damaged and refusal.code in DAMAGED:
                    raise refusal.final(doing) from None
                raise self._explain_refusal(refusal, doing, connection) from None
            except (TimeoutError, boto.ReadTimeoutError):
                seconds = min(round(time.monotonic() - started, 1), self._retry.stall_timeout)
                raise TransientError(f"no answer for {seconds:g} s") from None
            except Exception as error:
                raise self._explain(error, doing, connection) from None

        with memory_explained(f"trying to {doing}"):
            return self._retry.run(doing, attempt)

    def close(self) -> None:
        with self._lock:
            if self._live is not None:
                self._live.close()
                self._live = None

    def _connection(self, doing: str) -> Connection:
        with self._lock:
            if self._live is None:
                remember(self._options)
                trust = {"client_kwargs": {"verify": self._ca.path()}} if self._ca else {}
                try:
                    self._live = Connection(merged(self._options, trust), self._retry.stall_timeout)
                except boto.CredentialRetrievalError as error:
                    raise CredentialsError(redact(str(error)), "Check the credentials") from None
                except (TypeError, ValueError, KeyError, boto.BotoCoreError) as error:
                    raise InputError(f"Cannot {doing}: {redact(str(error))}. Check the storage options.") from None
            return self._live

    def _explain(self, error: Exception, doing: str, connection: Connection) -> Exception:
        """The error to raise in place of botocore's."""
        text = redact(str(error)).rstrip(".") or type(error).__name__
        if isinstance(error, boto.SSLError):
            refusal = certificate_error(doing, error, "name its file in AWS_CA_BUNDLE or the storage option verify")
            if refusal:
                return refusal
            if self._retry.has_served:  # so the endpoint speaks HTTPS, and only this connection has broken
                return TransientError(text)
            return StorageError(f"Cannot {doing}: {text}. Check that the endpoint speaks HTTPS.")
        if isinstance(error, boto.NoCredentialsError):
            self._forget(connection)
            if self._retry.has_served:
                return CredentialsError(text, _NO_CREDENTIALS)
        if isinstance(error, boto.CredentialRetrievalError):
            return CredentialsError(text, "Check the credentials")
        if isinstance(error, _CONNECTION_ERRORS):
            return TransientError(text)
        if isinstance(error, TypeError | ValueError | boto.ParamValidationError | boto.ProfileNotFound):
            return InputError(f"Cannot {doing}: {text}. Check the URL and its storage options.")
        return StorageError(f"Cannot {doing}: {text}. Check the credentials; a public bucket needs anon=true.")

    def _explain_refusal(self, refusal: Refusal, doing: str, connection: Connection) -> Exception:
        if refusal.code in EXPIRED:
            self._forget(connection)
            text = f"the credentials have expired and no newer ones were found: {refusal.text}"
            return CredentialsError(text, "Renew them")
        if refusal.code in NEEDS_VIRTUAL_HOST and connection.addressing_style in (None, "auto"):
            # Workers get these options, and so start with the bucket in the host's name.
            self._options = merged(self._options, {"config_kwargs": {"s3": {"addressing_style": "virtual"}}})
            self._forget(connection)
            return TransientError(refusal.text, "Give the storage option config_kwargs.s3.addressing_style=virtual")
        return refusal.passing(self._retry.has_served) or refusal.final(doing)

    def _forget(self, connection: Connection) -> None:
        """Have the next request make a new session, which looks for credentials afresh."""
        with self._lock:
            if self._live is connection:
                self._live = None
