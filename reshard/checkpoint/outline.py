"""A checkpoint that does not record its architecture, and what can be said of it all the same."""

from collections.abc import Callable
from typing import NamedTuple

from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.layout import Layout


class Unidentified(NamedTuple):
    """What is stored in a checkpoint whose model is unknown."""

    format: str
    arrays: list[list[Blob]]  # the chunks of each stored key, with any padding and copies
    layout: Layout | None = None
    iteration: int | None = None


class NoArchitectureError(InputError):
    """The checkpoint needs --like. `outline` lists what it stores, which only `inspect` asks for."""

    def __init__(self, url: str, outline: Callable[[], Unidentified], more: str = "") -> None:
        super().__init__(
            f"{url} does not record its architecture. Give the Hugging Face model that it came from with "
            f"--like HF_DIR.{more}"
        )
        self.url = url
        self.outline = outline

    def __reduce__(self) -> tuple[type[InputError], tuple[str]]:
        return InputError, (str(self),)  # a store holds credentials
