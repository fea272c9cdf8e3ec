"""A checkpoint that holds a tower and nothing else. Its "logits" are the last hidden states."""

from collections.abc import Mapping
from typing import Any, NoReturn

from reshard.dtypes import Values
from reshard.errors import InputError
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.hf.views import open_weights
from reshard.forward.rank.runner import Runner
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor, to_numpy
from reshard.forward.rank.vision.hf import HfTower
from reshard.forward.rank.vision.mcore import MegatronTower
from reshard.forward.rank.vision.native import InternVitAlone
from reshard.forward.records import NO_LANGUAGE_MODEL, Logits, RankSurvey, RunSpec
from reshard.forward.request import Side


class _TowerRunner(Runner):
    def _no_language(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise InputError(f"{self.side.store.url} is a vision tower, and reads no text. Give a language model.")

    embedding = layer = output = loss = _no_language


class HfTowerRunner(_TowerRunner):
    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self._model = hf.build_empty(side, self.dtype)
        self._weights = open_weights(side, run)
        self._tower = HfTower(self, self._model, self._weights)

    def survey(self) -> RankSurvey:
        survey = RankSurvey(NO_LANGUAGE_MODEL, [], "transformers", self._weights.precision, whole_bytes=0)
        survey.unclaimed = set(self._weights.shapes)
        return self._tower.survey(survey)

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        self._tower.step(step, hidden, tap)

    def load_whole(self) -> None:
        model = hf.load_pretrained(self._model, self._weights, set(), self.dtype, self.device)
        self._whole = InternVitAlone(model, self.device)

    def logits(self, ids: Tensor, routing: Mapping[int, Values]) -> Logits:
        return Logits(to_numpy(self._whole.see()[0]), {}, {})


class MegatronTowerRunner(_TowerRunner):
    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self._tower = MegatronTower(self, hf.read_config(side))

    def survey(self) -> RankSurvey:
        precision = self._tower.source.precision
        return self._tower.survey(
            RankSurvey(NO_LANGUAGE_MODEL, [], "CLIPViTModel, local spec", precision, whole_bytes=0)
        )

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        self._tower.step(step, hidden, tap)

    def load_whole(self) -> None:
        self._tower.load_whole()

    def logits(self, ids: Tensor, routing: Mapping[int, Values]) -> Logits:
        tower = self._tower
        if not tower.here:
            return Logits(None, {}, {})
        return Logits(to_numpy(tower.network.see()[0]), {}, {})
