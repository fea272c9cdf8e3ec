"""Checksums, as the stores' requests and replies spell them."""

import base64
import hashlib

from zlib_ng import zlib_ng


def crc32_base64(data: bytes | memoryview) -> str:
    return base64.b64encode(zlib_ng.crc32(data).to_bytes(4, "big")).decode()


def md5_base64(data: bytes | memoryview) -> str:
    return base64.b64encode(_md5(data)).decode()


def md5_hex(data: bytes | memoryview) -> str:
    """As in S3's ETag of an object that was written whole, and without KMS."""
    return _md5(data).hex()


def _md5(data: bytes | memoryview) -> bytes:
    return hashlib.md5(data, usedforsecurity=False).digest()
