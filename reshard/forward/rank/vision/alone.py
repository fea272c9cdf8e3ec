"""A checkpoint that holds a tower and nothing else. Its "logits" are the last hidden states."""

from collections.abc import Iterable, Iterator
from typing import Any, NoReturn

from reshard.errors import InputError
from reshard.forward.rank.ahead import Extents
from reshard.forward.rank.runner import Runner
from reshard.forward.records import NO_LANGUAGE_MODEL, Precision, RankSurvey


class NoLanguageModel(Runner):
    """Stands for the language model, so that a tower is added to it as to any other."""

    _spec: str
    _precision: Precision
    _stored: Iterable[str] = ()  # the names that the tower must claim, unless it lists them itself

    def survey(self) -> RankSurvey:
        return RankSurvey(NO_LANGUAGE_MODEL, [], self._spec, self._precision, 0, unclaimed=set(self._stored))

    def planned(self, step: int) -> Iterator[Extents]:
        return iter(())

    def _no_language(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"{self.side.store.url} is a vision tower, and reads no text. Give a language model.")

    layer = serve = slabs = embedding = final_norm = head = load_whole = loss = _no_language
