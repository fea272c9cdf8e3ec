"""A Hugging Face checkpoint with a vision tower."""

from typing import Any

import torch

from reshard.forward import configs
from reshard.forward.rank.hf.runner import HfRunner
from reshard.forward.rank.hf.weights import Tensors
from reshard.forward.rank.runner import Runner
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.image import with_image
from reshard.forward.rank.vision.table import native_network
from reshard.forward.rank.vision.tower import TowerSteps
from reshard.forward.records import RankSurvey, RunSpec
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
        ranks = self._runner.run.ranks
        rank = torch.distributed.get_rank() if ranks > 1 else 0
        return steps[rank::ranks]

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

    def _whole_logits(self, ids: Tensor) -> Tensor:
        """transformers itself places the image and numbers the positions."""
        image = self._tower.network.image
        config = self._whole.config
        # OpenGVLab's configs name no token for the image. Its embedding is overwritten, so any will do.
        marker = config.text_config.vocab_size - 1
        config.image_token_id = marker
        ids = with_image(ids, image, marker)
        config.video_token_id = config.video_start_token_id = -1  # no token of the prompt is to stand for a video
        layout = image.layout
        if configs.model_type(self.side.config).mrope_sections:
            layout["mm_token_type_ids"] = (ids == marker).int()
        return self._whole(ids, pixel_values=image.pixels, **layout).logits
