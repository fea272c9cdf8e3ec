"""A folder in an Azure Blob Storage container, where parts are a blob's blocks."""

import uuid
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from fsspec.asyn import sync

from reshard.storage.generic import FsspecStore


class AzureStore(FsspecStore):
    extra = "reshard[azure]"
    copies_parts = False
    lists_its_options = True

    def _blob(self, verb: str, path: str, request: Callable[[Any], Awaitable[Any]], *allowed: str) -> Any:
        """The reply to a request on the blob, or None if it fails with one of the allowed error codes."""

        async def send(filesystem: Any, full: str) -> Any:
            container, _, name = full.partition("/")
            try:
                return await request(filesystem.service_client.get_blob_client(container, name))
            except Exception as error:
                if getattr(error, "error_code", None) in allowed:
                    return None
                raise

        return self._do(verb, path, lambda filesystem, full: sync(filesystem.loop, send, filesystem, full))

    def put(self, path: str, data: bytes | memoryview) -> None:
        self._blob("write", path, lambda blob: blob.upload_blob(bytes(data), overwrite=True, validate_content=True))

    def create(self, path: str, data: bytes) -> bool:
        made = self._blob("write", path, lambda blob: blob.upload_blob(data), "BlobAlreadyExists")
        return made is not None or self.get(path) == data

    def delete(self, path: str) -> None:
        self._blob("delete", path, lambda blob: blob.delete_blob(), "BlobNotFound")

    def begin(self, path: str, size: int) -> str:
        return uuid.uuid4().hex

    def write_part(self, path: str, upload: str, number: int, offset: int, data: memoryview) -> str:
        block = f"{upload}-{number:05}"  # a blob's block ids must be of one length
        self._blob("write", path, lambda blob: blob.stage_block(block, bytes(data), validate_content=True))
        return block

    def finish(self, path: str, upload: str, tags: Sequence[str]) -> None:
        if self._blob("write", path, lambda blob: blob.commit_block_list(list(tags)), "InvalidBlockList") is None:
            raise self.upload_gone(path)

    def abort(self, path: str, upload: str) -> None:
        # Azure has no such request, but a commit discards the blocks that it leaves out: every upload's.
        if upload in self.open_uploads(path) and self._size(path) is None:
            self._blob("write", path, lambda blob: blob.commit_block_list([]))
            self.delete(path)

    def open_uploads(self, path: str) -> list[str]:
        blocks = self._blob("list", path, lambda blob: blob.get_block_list("uncommitted"), "BlobNotFound")
        if not blocks:
            return []
        _, uncommitted = blocks
        return sorted({block.id.partition("-")[0] for block in uncommitted})
