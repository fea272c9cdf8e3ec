"""A Hugging Face checkpoint with a vision tower."""

from typing import Any

import torch

from reshard.forward.rank.hf.runner import HfRunner
from reshard.forward.rank.hf.weights import Tensors
from reshard.forward.rank.runner import Runner
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.image import with_image
from reshard.forward.rank.vision.network import NativeInternViT, Network, QwenTower
from reshard.forward.rank.vision.tower import Tower
from reshard.forward.records import Finding, Run, Survey
from reshard.forward.request import Side


class HfTower(Tower):
    def __init__(self, runner: Runner, model: Any, weights: Tensors) -> None:
        network: Network
        if visual := getattr(getattr(model, "model", None), "visual", None):
            network = QwenTower(visual, torch.nn.ModuleDict({"visual": visual}), runner.device)
        else:
            network = NativeInternViT(model)
        super().__init__(runner, model.config, network)
        self._weights = weights

    def _find(self, survey: Survey, steps: list[int]) -> list[int]:
        for name, empty in self._empty.items():
            shape = self._weights.shapes.get(stored := self._stored(name))
            if shape != tuple(empty.shape):
                fault = "is missing" if shape is None else f"has the shape {list(shape)}, not {list(empty.shape)}"
                survey.problems.append(Finding(None, "load", None, f"{stored!r} {fault}."))
            survey.unclaimed.discard(stored)
        ranks = self._runner.run.ranks
        return steps[torch.distributed.get_rank() if ranks > 1 else 0 :: ranks]

    def _read(self, name: str, out: Tensor) -> None:
        self._weights.read(self._stored(name), out)

    def _stored(self, name: str) -> str:
        return f"model.{name}" if f"model.{name}" in self._weights.shapes else name


class HfVisionRunner(HfRunner):
    def __init__(self, side: Side, run: Run, device: Any) -> None:
        super().__init__(side, run, device)
        self._tower = HfTower(self, self._outer, self._weights)

    def survey(self) -> Survey:
        return self._tower.survey(super().survey())

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        self._tower.step(step, hidden, tap)

    def _whole_logits(self, ids: Tensor) -> Tensor:
        """transformers itself places the image and numbers the positions."""
        image = self._tower.image
        config = self._whole.config
        # OpenGVLab's configs name no token for the image. Its embedding is overwritten, so any will do.
        config.image_token_id = marker = config.text_config.vocab_size - 1
        ids = with_image(ids, image, marker)
        grid = {} if image.grid is None else {"image_grid_thw": image.grid, "mm_token_type_ids": (ids == marker).int()}
        return self._whole(ids, pixel_values=image.pixels, **grid).logits
