"""What an S3 store's error codes mean: whether to try again, and what the user can do."""

import re
from typing import Any, NamedTuple, Self

from reshard.errors import StorageError
from reshard.storage.redaction import redact
from reshard.storage.retry import ThrottledError, TransientError, is_retryable

DAMAGED = {"BadDigest", "XAmzContentChecksumMismatch", "XAmzContentSHA256Mismatch"}
EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidTokenId"}
NEEDS_VIRTUAL_HOST = {"PathStyleRequestNotAllowed", "SecondLevelDomainForbidden"}  # CoreWeave's, and Alibaba OSS's
_RETRYABLE = {
    *("RequestTimeout", "RequestTimeoutException", "IncompleteBody", "InternalError", "ClientDisconnect"),
    *("ConditionalRequestConflict", "OperationAborted", "PriorRequestNotComplete", "TransactionInProgressException"),
}
_THROTTLED = re.compile(r"SlowDown|Throttl|TooManyRequests|(Request|Bandwidth|^)LimitExceeded|ThroughputExceeded")
_FULL = {"XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded", "507"}
_TEMPORARY_REDIRECT = 307  # S3 sends it while a new bucket's name spreads through DNS


class RefusedError(StorageError):
    """The store answered, and would answer the same again."""

    code = ""
    status = 0


class Refusal(NamedTuple):
    """A reply that is an error."""

    code: str
    status: int
    text: str

    @classmethod
    def of(cls, response: dict[str, Any]) -> Self:
        details = response.get("Error", {})
        code = str(details.get("Code"))
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return cls(code, status, redact(f"{code}, {details.get('Message')}").rstrip("."))

    def passing(self, has_served: bool) -> TransientError | None:
        """The error to raise if another attempt may fare better."""
        if self.code in _FULL:
            return None
        if _THROTTLED.search(self.code) or self.status == 429:
            return ThrottledError(self.text)
        # A bare 503 is also how a proxy says that it cannot reach a wrong endpoint.
        if self.status == 503 and (has_served or self.code == "ServiceUnavailable"):
            return ThrottledError(self.text)
        if self.code in _RETRYABLE | DAMAGED or is_retryable(self.status) or self.status == _TEMPORARY_REDIRECT:
            return TransientError(self.text)
        return None

    def final(self, doing: str) -> RefusedError:
        error = RefusedError(f"Cannot {doing}: {self.text}. {self._remedy()}.")
        error.code = self.code
        error.status = self.status
        return error

    def _remedy(self) -> str:
        if self.code == "NoSuchBucket":
            return "Check the name and the endpoint, or create the bucket: reshard never does"
        if self.code in _FULL:
            return "Free some space, then run the same command again"
        if self.code in NEEDS_VIRTUAL_HOST:
            return "Give the storage option config_kwargs.s3.addressing_style=virtual, and an endpoint with a name"
        if self.status in (401, 403):
            return "Check this side's keys and the bucket's policy"
        return "Check the URL and its storage options"
