"""A folder in an S3 bucket, or in a store that speaks S3."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from reshard.errors import InputError, StorageError
from reshard.storage.base import FileInfo, PrefixReader, UploadGoneError, Writer
from reshard.storage.checksums import crc32_base64, md5_base64, md5_hex
from reshard.storage.options import parse
from reshard.storage.retry import RetryPolicy
from reshard.storage.s3_attempt import Reply
from reshard.storage.s3_client import S3Client
from reshard.storage.s3_connection import require_s3_options
from reshard.storage.s3_errors import RefusedError

COMPARED = 2 << 20  # bytes at a time, of a file that is read back as it is written


class S3Store(PrefixReader, Writer):
    copies_bodies = False

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._bucket, _, folder = url.partition("://")[2].partition("/")
        if not self._bucket:
            raise InputError(f"{url} names no bucket. Write s3://bucket/folder.")
        self._root = f"s3://{self._bucket}"
        self._enter(folder)
        settings = parse(options)
        require_s3_options(settings, url)
        equal_parts = settings.pop("equal_parts", None)
        self._retry: RetryPolicy = RetryPolicy.take_from(settings)
        self._client = S3Client(settings, self._retry)
        is_r2 = ".r2.cloudflarestorage.com" in self._client.endpoint
        self._lists_folders_only = self._bucket.endswith(("--x-s3", "--xa-s3"))  # a directory bucket
        self.equal_parts = is_r2 if equal_parts is None else bool(equal_parts)

    def files(self) -> dict[str, FileInfo]:
        files = {}
        page = dict[str, Any]()
        while True:
            doing = f"list the {self.side} {self.url}"
            reply = self._client.call(doing, "list_objects_v2", Bucket=self._bucket, Prefix=self._prefix, **page)
            for item in reply.get("Contents", ()):
                if not item["Key"].endswith("/"):  # consoles make folders as empty objects
                    files[item["Key"].removeprefix(self._prefix)] = FileInfo(item["Size"], item["ETag"].strip('"'))
            if not reply.get("IsTruncated"):
                return files
            page = {"ContinuationToken": reply["NextContinuationToken"]}

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        if not buffer.nbytes:
            return
        span = f"bytes={offset}-{offset + buffer.nbytes - 1}"
        pin = {"IfMatch": f'"{version}"'} if version else {}
        try:
            reply = self._get(path, into=buffer.cast("B"), Range=span, **pin)
        except RefusedError as error:
            if error.code == "PreconditionFailed" or (version and error.code == "NoSuchKey"):
                raise self.changed(path) from None
            if error.code == "InvalidRange":
                raise self.cut_short(path, offset) from None
            raise
        if version and reply.get("ETag", version).strip('"') != version:  # a store that ignores If-Match
            raise self.changed(path)
        if reply["ContentLength"] != buffer.nbytes:
            raise self.cut_short(path, offset + reply["ContentLength"])

    def version(self, path: str) -> str | None:
        try:
            return str(self._get(path, Range="bytes=0-0")["ETag"].strip('"'))
        except RefusedError as error:  # a HEAD would not say why
            if error.code in ("NoSuchKey", "InvalidRange"):
                return None
            raise

    def get(self, path: str) -> bytes | None:
        try:
            return bytes(self._get(path)["Body"])
        except RefusedError as error:
            if error.code == "NoSuchKey":
                return None
            raise

    def first_bytes(self, path: str, size: int) -> bytes | None:
        try:
            return bytes(self._get(path, Range=f"bytes=0-{size - 1}")["Body"][:size])
        except RefusedError as error:
            if error.code == "NoSuchKey":
                return None
            if error.code == "InvalidRange":  # it is empty
                return b""
            raise

    def close(self) -> None:
        self._client.close()

    def _get(self, path: str, **fields: Any) -> Reply:
        """GET an object. One that is missing is NoSuchKey, even where the store calls it forbidden."""
        try:
            return self._call("read", "get_object", path, **fields)
        except RefusedError as error:
            # Where listing is limited to a prefix, Ceph answers so for a missing key.
            if error.code != "AccessDenied":
                raise
            is_listed = self._is_listed(path)
            if is_listed is None:
                raise
            if not is_listed:
                error.code = "NoSuchKey"
                raise
        return self._call("read", "get_object", path, **fields)  # it may have been made between those two requests

    def _is_listed(self, path: str) -> bool | None:
        """Whether a listing shows the file. None if that is refused too."""
        key = self._prefix + path
        doing = f"list the {self.side} {self.name(path)}"
        try:
            reply = self._client.call(doing, "list_objects_v2", Bucket=self._bucket, Prefix=key, MaxKeys=1)
        except RefusedError:
            return None
        return any(item["Key"] == key for item in reply.get("Contents", ()))

    def put(self, path: str, data: bytes | memoryview) -> None:
        body = self._checked(data)
        for _ in range(self._retry.attempts):
            self._call("write", "put_object", path, **body)
            if self.checks_writes or self._has_bytes(path, memoryview(data).cast("B")):
                return
        raise StorageError(f"{self.name(path)} was damaged each time that it was written. Check the store's network.")

    def _has_bytes(self, path: str, data: memoryview) -> bool:
        for at in range(0, len(data), COMPARED):
            expected = data[at : at + COMPARED]
            if self.read(path, at, len(expected)) != expected:
                return False
        return True

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._call("write", "put_object", path, IfNoneMatch="*", **self._checked(data))
        except RefusedError as error:
            if error.code == "PreconditionFailed":
                return self.get(path) == data  # our own first attempt, if its reply was lost
            if error.code in ("NotImplemented", "501"):
                raise InputError(
                    f"The store of {self.url} does not implement a PUT with If-None-Match and a CRC32, by which a job "
                    "claims its target. Convert to a disk or another store, and copy the result there."
                ) from None
            raise
        return True

    @property
    def checks_writes(self) -> bool:
        return self._client.checks_writes

    def choose_checksum(self, probe: str) -> None:
        right = {"Body": b"probe", "ChecksumCRC32": crc32_base64(b"probe")}
        if self._refuses(probe, right | {"ChecksumCRC32": crc32_base64(b"other")}):
            return
        self._client.sends_md5 = self._refuses(probe, right | {"ContentMD5": md5_base64(b"other")})
        self._client.checks_writes = self._client.sends_md5
        self.delete(probe)

    def _refuses(self, path: str, damaged: dict[str, Any]) -> bool:
        """Whether the store refuses a PUT with a wrong checksum. Stores have many codes for that."""
        try:
            self._call("write", "put_object", path, is_damaged=True, **damaged)
        except RefusedError as error:
            if error.status != 400:
                raise
            return True
        return False

    def delete(self, path: str) -> None:
        self._call("delete", "delete_object", path)

    def begin(self, path: str, size: int) -> str:
        return str(self._call("write", "create_multipart_upload", path, ChecksumAlgorithm="CRC32")["UploadId"])

    def write_part(self, path: str, upload: str, number: int, offset: int, data: memoryview) -> str:
        body = self._checked(data)
        try:
            reply = self._call("write", "upload_part", path, UploadId=upload, PartNumber=number, **body)
        except RefusedError as error:
            if error.code == "NoSuchUpload":
                raise self.upload_gone(path) from None
            raise
        return " ".join((reply["ETag"].strip('"'), body["ChecksumCRC32"]))

    def finish(self, path: str, upload: str, tags: Sequence[str]) -> None:
        parts = []
        for number, tag in enumerate(tags, 1):
            etag, _, crc = tag.partition(" ")
            parts.append({"PartNumber": number, "ETag": f'"{etag}"', "ChecksumCRC32": crc})
        try:
            self._call("write", "complete_multipart_upload", path, UploadId=upload, MultipartUpload={"Parts": parts})
        except RefusedError as error:
            if error.code not in ("NoSuchUpload", "InvalidPart"):
                raise
            if self._is_made_of(path, tags):
                return
            if error.code == "InvalidPart" and not self.equal_parts:
                raise self._parts_rejected(path) from None
            raise self.upload_gone(path) from None

    def _parts_rejected(self, path: str) -> UploadGoneError:
        error = UploadGoneError(
            f"The store rejects the parts of {self.name(path)}. One that demands parts of one size needs "
            "equal_parts=true, after `reshard clean`. Otherwise a rerun writes that file again."
        )
        error.path = path
        return error

    def _is_made_of(self, path: str, tags: Sequence[str]) -> bool:
        """Whether these parts were joined already, by an attempt whose reply was lost."""
        try:
            head = self._call("read", "head_object", path, ChecksumMode="ENABLED")
            etags, crcs = zip(*(tag.split(" ") for tag in tags), strict=True)
            if whole := head.get("ChecksumCRC32"):
                stored, _, _ = whole.partition("-")  # the CRC of the parts' CRCs, and then their number
                return bool(stored == crc32_base64(b"".join(map(base64.b64decode, crcs))))
            joined = md5_hex(bytes.fromhex("".join(etags)))
        except (RefusedError, ValueError):
            return False
        return bool(head["ETag"].strip('"') == f"{joined}-{len(tags)}")

    def abort(self, path: str, upload: str) -> None:
        try:
            self._call("abort an upload to", "abort_multipart_upload", path, UploadId=upload)
        except RefusedError as error:
            if error.code != "NoSuchUpload":
                raise

    def open_uploads(self, path: str) -> list[str]:
        """MinIO lists uploads only by a whole key, and a directory bucket only by a folder."""
        key = self._prefix + path
        if not self._lists_folders_only:
            try:
                return self._uploads(path, key)
            except RefusedError as error:
                if error.code not in ("InvalidRequest", "InvalidArgument"):
                    raise
                self._lists_folders_only = True
        return self._uploads(path, key[: key.rfind("/") + 1])

    def _uploads(self, path: str, prefix: str) -> list[str]:
        doing = f"list the uploads to the {self.side} {self.name(path)}"
        key = self._prefix + path
        uploads = list[str]()
        page = dict[str, Any]()
        while True:
            reply = self._client.call(doing, "list_multipart_uploads", Bucket=self._bucket, Prefix=prefix, **page)
            uploads += [upload["UploadId"] for upload in reply.get("Uploads", ()) if upload["Key"] == key]
            page = {name: reply[f"Next{name}"] for name in ("KeyMarker", "UploadIdMarker") if reply.get(f"Next{name}")}
            if not (reply.get("IsTruncated") and page):
                return uploads

    def holds_part(self, path: str, upload: str, size: int, offset: int, tag: str, data: memoryview) -> bool:
        """An open upload cannot be read, but the store checked this CRC when it took the part."""
        return tag.partition(" ")[2] == crc32_base64(data)

    def _call(self, verb: str, method: str, path: str, **fields: Any) -> Reply:
        doing = f"{verb} the {self.side} {self.name(path)}"
        return self._client.call(doing, method, Bucket=self._bucket, Key=self._prefix + path, **fields)

    def _checked(self, data: bytes | memoryview) -> dict[str, Any]:
        """The fields of a body and its checksums."""
        fields = {"Body": memoryview(data).cast("B") if len(data) else b"", "ChecksumCRC32": crc32_base64(data)}
        if self._client.sends_md5:
            fields["ContentMD5"] = md5_base64(data)
        return fields
