"""A Hugging Face checkpoint with a vision tower. transformers itself places the image and numbers the positions."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from reshard.forward import configs
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.hf import loader
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.hf.runner import HfRunner
from reshard.forward.rank.hf.views import open_weights
from reshard.forward.rank.hf.weights import Tensors
from reshard.forward.rank.loads import WeightLoad
from reshard.forward.rank.peers import all_as_replicas
from reshard.forward.rank.runner import Runner, replacing
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.alone import NoLanguageModel
from reshard.forward.rank.vision.image import image_rows
from reshard.forward.rank.vision.native import NativeTower
from reshard.forward.rank.vision.supply import TowerSupply
from reshard.forward.rank.vision.table import native_network
from reshard.forward.rank.vision.tower import WithTower
from reshard.forward.records import Mismatch, RankSurvey, RunSpec
from reshard.forward.request import Side

TEXT = -1  # stands for every id of the prompt, so that none is taken for the mark of an image or a video


class _DecoderReached(Exception):
    """Leaves the model's forward where it calls its decoder."""


class HfTowerSupply(TowerSupply):
    def __init__(self, runner: Runner, model: Any, weights: Tensors) -> None:
        network = native_network(runner.side, model, runner.device)
        super().__init__(runner.intake, network)
        self._weights = weights

    def claim(self, survey: RankSurvey) -> None:
        for name, empty in self.empty.items():
            stored = self._stored(name)
            shape = self._weights.shapes.get(stored)
            if shape is None:
                survey.add_problem(f"{stored!r} is missing.")
            elif shape != tuple(empty.shape):
                survey.add_problem(f"{stored!r} has the shape {list(shape)}, not {list(empty.shape)}.")
            survey.unclaimed.discard(stored)

    def _extents(self, load: WeightLoad) -> Iterator[Extent]:
        for name in load.names:
            yield from self._weights.extents(self._stored(name))

    def _fill(self, load: WeightLoad, tensors: dict[str, Tensor]) -> None:
        for name, out in tensors.items():
            self._weights.read(self._stored(name), out)
        self._flag(tensors)

    def _stored(self, name: str) -> str:
        return f"model.{name}" if f"model.{name}" in self._weights.shapes else name


class HfVisionRunner(WithTower, HfRunner):
    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self._tower = HfTowerSupply(self, self._outer, self._weights)

    def with_image(self, text: Tensor, tap: Tap) -> Tensor:
        is_image = image_rows(len(text), self._tower.network.image).to(self.device)
        first_layer, *_ = self._layer_inputs(**self._joined(is_image, tap))
        hidden = first_layer.hidden[0].flatten(1).float() / self.residual_multiplier
        hidden[~is_image] = text
        return hidden

    def layer(self, number: int, hidden: Tensor, tap: Tap) -> Tensor:
        output = super().layer(number, hidden, tap)
        if number >= self._depth or not self._tower.network.deepstack:
            return output
        handed_on = []  # what the decoder makes of that output, if it comes from each layer in turn

        def stand_in(states: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            handed_on.append(states)
            return output[None]

        with self._without_layers(stand_in), replacing(self._norm, "forward", stand_in):
            self._model.model(**self._decoder_inputs(hidden, tap))
        return handed_on[number + 1][0]

    def _decoder_inputs(self, hidden: Tensor, tap: Tap) -> dict[str, Any]:
        is_image = image_rows(len(tap.ids), self._tower.network.image).to(self.device)
        return self._joined(is_image, tap) | super()._decoder_inputs(hidden, tap)

    def _joined(self, is_image: Tensor, tap: Tap) -> dict[str, Any]:
        """What the model passes to its decoder for these features, with zeros for the embeddings of the text."""
        network = self._tower.network
        assert isinstance(network, NativeTower)
        ids = torch.where(is_image, self._outer.config.image_token_id, TEXT)[None]
        inputs = network.image.layout
        if configs.model_type(self.side.config).mrope_sections:
            inputs["mm_token_type_ids"] = is_image[None].int()
        zeros = torch.zeros(*ids.shape, self._model.config.hidden_size, dtype=self.dtype, device=self.device)
        output = network.as_output(tap.image_features(zeros))
        passed: dict[str, Any] = {}

        def decoder(**given: Any) -> None:
            passed.update(given)
            raise _DecoderReached

        with (
            replacing(network.joiner, "get_image_features", lambda *args, **kwargs: output),
            replacing(network.joiner.get_input_embeddings(), "forward", lambda ids: zeros),
            replacing(self._model.model, "forward", decoder),
            contextlib.suppress(_DecoderReached),
        ):
            network.joiner(input_ids=ids, pixel_values=network.image.pixels, **inputs)
        return passed


class HfTowerRunner(WithTower, NoLanguageModel):
    _spec = "transformers"

    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self.peers = all_as_replicas(run.ranks)
        self._weights = open_weights(side, run)
        self._precision = self._weights.precision
        self._stored = self._weights.shapes
        self._tower = HfTowerSupply(self, hf.build_empty(side, self.dtype), self._weights)

    def judge_index(self) -> list[Mismatch]:
        return loader.judge(hf.build_empty(self.side, self.dtype), self._weights.shapes, places={})
