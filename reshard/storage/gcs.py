"""A folder in a Google Cloud Storage bucket, where the server joins the parts."""

import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

from reshard.storage.base import FileInfo
from reshard.storage.checksums import md5_base64
from reshard.storage.generic import PARTS, Action, FsspecStore, StoredPart
from reshard.storage.parallel import overlapped
from reshard.storage.retry import CredentialsError

T = TypeVar("T")
COMPOSE = 32  # the most objects that one request can join
UPLOAD = "reshard-upload"  # in a joined object's metadata


class _ComposeSource(NamedTuple):
    """A part, or consecutive parts joined. Its name is below the file's folder of parts."""

    name: str
    size: int
    sources: Sequence["_ComposeSource"] = ()


class GcsStore(FsspecStore):
    """gcsfs signs and sends the requests. Its own calls cannot give a hash, delete sources or pin a read."""

    extra = "reshard[gcs]"
    copies_parts = False
    lists_its_options = True

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        super().__init__(url, options)
        filesystem, _ = self._open()
        self._expects_credentials = not _is_anonymous(filesystem)  # a worker is sent the driver's answer

    def _do(self, verb: str, path: str, action: Action[T], expect: type[OSError] | None = None) -> T | None:
        """gcsfs goes on without credentials if it misses them once, and fsspec would keep that client for good."""

        def with_credentials(filesystem: Any, full: str) -> T:
            try:
                return action(filesystem, full)
            except Exception as error:
                if self._expects_credentials and _is_anonymous(filesystem) and _is_denial(error):
                    filesystem.clear_instance_cache()
                    remedy = "Give every node the credentials that the driver has"
                    raise CredentialsError("this process found no Google credentials", remedy) from None
                raise

        return super()._do(verb, path, with_credentials, expect)

    def _filesystem_class(self) -> type:
        from gcsfs.core import GCSFileSystem  # the registered class also opens a gRPC channel, which we do not need

        kind: type = GCSFileSystem
        return kind

    def _open(self) -> tuple[Any, str]:
        # gcsfs limits a whole request, not a pause in it.
        defaults = {"requests_timeout": 10 * self._retry.stall_timeout}
        return self._filesystem_class()(**defaults | self._options), self.url.partition("://")[2]

    def _range(self, filesystem: Any, full: str, start: int, end: int, version: str | None) -> tuple[bytes, bool]:
        generation = version and version.partition("-")[2]
        span = {"Range": f"bytes={start}-{end - 1}"}
        headers, data = filesystem.call("GET", filesystem.url(full), headers=span, generation=generation)
        return data, headers.get("X-Goog-Generation") == generation

    def _pipe(self, filesystem: Any, full: str, data: bytes | memoryview, mode: str) -> None:
        """With the hash in the request, GCS stores nothing if the bytes arrive damaged."""
        bucket, _, name = full.partition("/")
        md5 = md5_base64(data)
        boundary = uuid.uuid4().hex
        head = (
            f"--{boundary}\r\nContent-Type: application/json\r\n\r\n{json.dumps({'name': name, 'md5Hash': md5})}\r\n"
            f"--{boundary}\r\nContent-Type: application/octet-stream\r\n\r\n"
        )
        filesystem.call(
            "POST",
            f"{filesystem._location}/upload/storage/v1/b/{quote(bucket)}/o",
            headers={"Content-Type": f'multipart/related; boundary="{boundary}"'},
            data=b"".join((head.encode(), data, f"\r\n--{boundary}--".encode())),
            uploadType="multipart",
            ifGenerationMatch="0" if mode == "create" else None,
        )

    def _join(self, path: str, upload: str, parts: Mapping[str, StoredPart], stored: Mapping[str, FileInfo]) -> bool:
        """Each compose consumes its sources, so an attempt goes on from whichever components the last one left."""
        components = [_ComposeSource(name, part.size) for name, part in parts.items()]
        while len(components) > COMPOSE:
            groups = [components[start : start + COMPOSE] for start in range(0, len(components), COMPOSE)]
            components = [
                _ComposeSource(f"{group[0].name}+", sum(item.size for item in group), group) for group in groups
            ]

        def ready(item: _ComposeSource) -> bool:
            if item.name in stored and stored[item.name].size == item.size:
                return True
            return bool(item.sources) and compose(f"{path}{PARTS}/{item.name}", item.sources)

        def compose(joined: str, sources: Sequence[_ComposeSource]) -> bool:
            at_once = 8 if sources[0].sources else 1
            names = [f"{path}{PARTS}/{item.name}" for item in sources]
            sources_ready = all(overlapped(ready, sources, at_once))
            if sources_ready and self._compose(joined, upload, names):
                return True
            return self._made_by(joined) == upload  # an attempt whose reply was lost

        return compose(path, components)

    def _compose(self, path: str, upload: str, sources: Sequence[str]) -> bool:
        """False if a source is missing."""

        def send(filesystem: Any, full: str) -> Any:
            bucket, _, name = full.partition("/")
            request = {
                "sourceObjects": [{"name": name.removesuffix(path) + source} for source in sources],
                "destination": {"contentType": "application/octet-stream", "metadata": {UPLOAD: upload}},
                "deleteSourceObjects": True,  # deleted in any other way, they are kept and billed for days
            }
            return filesystem.call("POST", "b/{}/o/{}/compose", bucket, name, json=request)

        return self._do("write", path, send, FileNotFoundError) is not None

    def _made_by(self, path: str) -> str | None:
        """The upload that joined this object, if any did."""

        def ask(filesystem: Any, full: str) -> Any:
            return filesystem.call("GET", "b/{}/o/{}", *full.split("/", 1), json_out=True).get("metadata", {})

        metadata: dict[str, str] = self._do("read", path, ask, FileNotFoundError) or {}
        return metadata.get(UPLOAD)

    def _rmdir(self, folder: str) -> None:
        """There are no folders, and gcsfs's rmdir is for buckets."""


def _is_anonymous(filesystem: Any) -> bool:
    return filesystem.credentials.credentials is None


def _is_denial(error: Exception) -> bool:
    """gcsfs gives the status of a 401, and raises a bare OSError for a 403."""
    return getattr(error, "code", None) == 401 or type(error) is OSError
