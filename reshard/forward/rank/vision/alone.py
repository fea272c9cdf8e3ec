"""A checkpoint that holds a tower and nothing else. Its "logits" are the last hidden states."""

from collections.abc import Iterable
from typing import Any, NoReturn

from reshard.errors import InputError
from reshard.forward.rank.ahead import Extents
from reshard.forward.rank.runner import Runner


class TowerRunner(Runner):
    def planned(self, step: int) -> Iterable[Extents]:
        return ()

    def _no_language(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"{self.side.store.url} is a vision tower, and reads no text. Give a language model.")

    layer = serve = slabs = embedding = final_norm = head = load_whole = loss = _no_language
