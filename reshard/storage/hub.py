"""A model on the Hugging Face Hub, read by ranges at one commit, with no local copy."""

import copy
import json
import os
import posixpath
import re
from collections.abc import Mapping
from typing import Any, NoReturn
from urllib.parse import quote, unquote, urlsplit

from reshard.errors import InputError, StorageError
from reshard.storage.base import FileInfo, Store
from reshard.storage.hub_client import client_for
from reshard.storage.locations import check_name
from reshard.storage.options import parse
from reshard.storage.retry import RetryPolicy, TransientError

SLICE = 1 << 18  # urllib3 reads into bytes of its own, which stay in the CPU's cache at this size
_URL = re.compile(r"hf://(?P<model>[\w.-]+/[\w.-]+)(@(?P<revision>refs/(pr|convert)/[^/]+|[^/]+))?(/(?P<folder>.*))?")


class HubStore(Store):
    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        from huggingface_hub import constants, get_token

        if not (parts := _URL.fullmatch(url)):
            raise InputError(f"{url} names no model. Write hf://org/model, or hf://org/model@revision.")
        settings = parse(options)
        self._patience: RetryPolicy = RetryPolicy.take_from(settings)
        endpoint = settings.pop("endpoint", None) or os.environ.get("HF_ENDPOINT") or constants.ENDPOINT
        self._client = client_for(endpoint.rstrip("/"), settings.pop("token", None) or get_token())
        if settings:
            raise InputError(f"hf:// has no option {next(iter(settings))!r}. It takes token and endpoint.")
        if constants.HF_HUB_OFFLINE and urlsplit(endpoint).hostname not in ("127.0.0.1", "localhost", "::1"):
            raise InputError(f"HF_HUB_OFFLINE is set, so {url} cannot be read. Unset it, or give a local folder.")
        self._model = parts["model"]
        revision = quote(unquote(parts["revision"] or "main"), safe="")
        try:
            self._commit = str(self._ask(url, f"revision/{revision}")[0]["sha"])
            self._files = {
                entry["path"]: FileInfo(int(entry["size"]), entry.get("oid") or self._commit)
                for page in self._ask(url, f"tree/{self._commit}?recursive=true")
                for entry in page
                if entry["type"] == "file"
            }
        except (ValueError, KeyError, TypeError):
            raise StorageError(f"The Hub's reply for {url} is not a list of files. Check HF_ENDPOINT.") from None
        self._enter(parts["folder"] or "")

    def _ask(self, about: str, question: str) -> list[Any]:
        """Every page of an answer from the Hub's API."""
        pages, url = [], f"{self._client.endpoint}/api/models/{self._model}/{question}"
        doing = f"read {about}"

        def attempt() -> tuple[bytes, str]:
            with self._client.get(doing, url, self._patience.stall_timeout) as reply:
                return reply.read(), reply.headers.get("Link", "")

        while True:
            page, links = self._patience.run(doing, attempt)
            pages.append(json.loads(page))
            if not (following := re.search(r'<(https?://[^>]+)>; *rel="next"', links)):
                return pages
            url = following[1]

    def _enter(self, folder: str) -> None:
        folder = posixpath.normpath(f"/{folder}").strip("/")
        self._prefix = folder and f"{folder}/"
        self.url = f"hf://{self._model}@{self._commit}/{folder}".rstrip("/")

    def child(self, folder: str) -> "HubStore":
        child = copy.copy(self)
        child._enter(self._prefix + folder)
        return child

    def files(self) -> dict[str, FileInfo]:
        return {path[len(self._prefix) :]: info for path, info in self._files.items() if path.startswith(self._prefix)}

    def read_into(self, path: str, offset: int, buffer: memoryview, version: str | None = None) -> None:
        """The commit pins the version."""
        size, end = self._files.get(self._prefix + path, FileInfo(0, "")).size, offset + len(buffer)
        if end > size:
            raise self.cut_short(path, size)
        url = f"{self._client.endpoint}/{self._model}/resolve/{self._commit}/{quote(self._prefix + path)}"
        doing = f"read the {self.side} {self.name(path)}"

        def attempt() -> None:
            with self._client.get_range(doing, url, f"bytes={offset}-{end - 1}", self._patience.stall_timeout) as reply:
                if not reply.headers.get("Content-Range", "").startswith(f"bytes {offset}-") and offset:
                    raise StorageError(
                        f"The server of {self.name(path)} ignores byte ranges. Download the model first."
                    )
                done = 0
                while done < len(buffer) and (count := reply.readinto(buffer[done : done + SLICE])):
                    done += count
                if done < len(buffer):
                    raise TransientError(f"the reply ended after {done} of {len(buffer)} bytes")

        if buffer:
            self._patience.run(doing, attempt)

    def get(self, path: str) -> bytes | None:
        check_name(self.url, path)
        info = self._files.get(self._prefix + path)
        return None if info is None else bytes(self.read(path, 0, info.size))

    def _read_only(self, *arguments: object, **named: object) -> NoReturn:
        raise InputError(f"{self.url} is read only. Convert to a folder or a bucket, then use `hf upload`.")

    put = create = delete = begin = write_part = finish = abort = _read_only
