"""Tell a passing fault from a refusal, in the errors of any fsspec filesystem."""

import re

from reshard.storage.redaction import redact
from reshard.storage.retry import ThrottledError, TransientError, certificate_error, is_retryable, is_throttle

_CONNECTION_ERRORS = {  # by name, since the clients are optional
    *("ConnectionError", "TimeoutError", "ClientConnectionError", "ClientPayloadError", "IncompleteReadError"),
    *("ServiceRequestError", "ServiceResponseError", "TransportError", "ChecksumError"),
}
_DAMAGED = re.compile(r"match calculated MD5|Md5Mismatch")  # GCS's words and Azure's, with status 400
_AZURE_OVERLOADED = "OperationTimedOut"  # with status 500, from a partition that is past its limit


def network_error(error: BaseException | None, doing: str) -> Exception | None:
    """What to raise if the fault is not in the request. Some clients report any such fault as a missing file."""
    while error is not None:
        text = summary(error)
        codes = (getattr(error, name, None) for name in ("status_code", "status", "code"))
        status = next((code for code in codes if isinstance(code, int)), 0)
        if refusal := certificate_error(doing, error, "set SSL_CERT_FILE on every node"):
            return refusal
        if is_throttle(status) or getattr(error, "error_code", None) == _AZURE_OVERLOADED:
            return ThrottledError(text)
        if is_retryable(status):
            return TransientError(text)
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if _CONNECTION_ERRORS & kinds or _DAMAGED.search(str(error)):
            return TransientError(text)
        error = error.__cause__
    return None


def summary(error: BaseException) -> str:
    """The first line of a client's error, with no secret in it."""
    return redact(f"{type(error).__name__}: {error}").splitlines()[0].rstrip(".")
