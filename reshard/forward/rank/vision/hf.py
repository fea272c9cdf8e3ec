"""A Hugging Face checkpoint with a vision tower."""

from typing import Any

import torch

from reshard.forward.rank.hf import loader
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.hf.runner import HfRunner
from reshard.forward.rank.hf.views import open_weights
from reshard.forward.rank.hf.weights import Tensors
from reshard.forward.rank.peers import Peers
from reshard.forward.rank.runner import Runner
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.alone import TowerRunner
from reshard.forward.rank.vision.table import native_network
from reshard.forward.rank.vision.tower import TowerSteps
from reshard.forward.records import NO_LANGUAGE_MODEL, Mismatch, RankSurvey, RunSpec
from reshard.forward.request import Side


class HfTower(TowerSteps):
    def __init__(self, runner: Runner, model: Any, weights: Tensors) -> None:
        super().__init__(runner, model.config, native_network(runner.side, model, runner.device))
        self._weights = weights

    def _find(self, survey: RankSurvey, steps: list[int]) -> list[int]:
        for name, empty in self._empty.items():
            stored = self._stored(name)
            shape = self._weights.shapes.get(stored)
            if shape is None:
                survey.add_problem(f"{stored!r} is missing.")
            elif shape != tuple(empty.shape):
                survey.add_problem(f"{stored!r} has the shape {list(shape)}, not {list(empty.shape)}.")
            survey.unclaimed.discard(stored)
        return [step for step in steps if self._runner.leads(step)]

    def _read(self, name: str, out: Tensor) -> None:
        self._weights.read(self._stored(name), out)

    def _stored(self, name: str) -> str:
        return f"model.{name}" if f"model.{name}" in self._weights.shapes else name


class HfVisionRunner(HfRunner):
    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self._tower = HfTower(self, self._outer, self._weights)

    def survey(self) -> RankSurvey:
        return self._tower.survey(super().survey())

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        self._tower.step(step, hidden, tap)


class HfTowerRunner(TowerRunner):
    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        if run.ranks > 1:
            self.peers = Peers(size=run.ranks, replica=torch.distributed.get_rank(), replicas=run.ranks)
        self._model = hf.build_empty(side, self.dtype)
        self._weights = open_weights(side, run)
        self._tower = HfTower(self, self._model, self._weights)

    def survey(self) -> RankSurvey:
        survey = RankSurvey(NO_LANGUAGE_MODEL, [], "transformers", self._weights.precision, whole_bytes=0)
        survey.unclaimed = set(self._weights.shapes)
        return self._tower.survey(survey)

    def judge_index(self) -> list[Mismatch]:
        return loader.judge(hf.build_empty(self.side, self.dtype), self._weights.shapes, places={})

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        self._tower.step(step, hidden, tap)
