"""A Megatron checkpoint with a vision tower: the LLaVA layout, or ms-swift's with transformers' tower kept whole."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.transformer.module import MegatronModule

from reshard.dtypes import Values
from reshard.forward import configs, modules
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.mcore import model as mcore
from reshard.forward.rank.mcore.config import build_refused
from reshard.forward.rank.mcore.runner import MegatronRunner
from reshard.forward.rank.mcore.source import Source, WantedWeight, load_chunks
from reshard.forward.rank.runner import Runner, place
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor, first_output
from reshard.forward.rank.vision.image import BEFORE, positions, with_image
from reshard.forward.rank.vision.internvit import MegatronInternViT
from reshard.forward.rank.vision.network import Network, QwenTower
from reshard.forward.rank.vision.sources import DistTowerSource, RankTowerSource
from reshard.forward.rank.vision.tower import TowerSteps
from reshard.forward.records import Logits, RankSurvey, RunSpec
from reshard.forward.request import Side


class MegatronTower(TowerSteps):
    """A Megatron checkpoint's tower. Every rank builds it, and those of the first stage load it."""

    def __init__(self, runner: Runner, config: Any) -> None:
        side = runner.side
        layout = runner.run.layout
        network = build_network(side, config, runner.dtype, runner.device)
        for name, tensor in mcore.weights(network.module).items():
            place(network.module, name, torch.empty(tensor.shape, dtype=runner.dtype, device="meta"))
        super().__init__(runner, config, network)
        self.source: Source = DistTowerSource(side) if side.format == "megatron" else RankTowerSource(side, layout)
        self.here = mpu.get_pipeline_model_parallel_rank() == 0
        self._chunks = []
        self._wanted = {}
        if self.here:
            self._chunks.append(network.module)
            for name, empty in self._empty.items():
                self._wanted[name] = WantedWeight(0, name, name, None, None, empty, modules.tower_sharding(name))

    def load_whole(self) -> None:
        self.release()
        load_chunks(self.source, self._chunks, list(self._wanted.values()), self._runner.device)

    def _find(self, survey: RankSurvey, steps: list[int]) -> list[int]:
        of_tower = RankSurvey(survey.shape, [], "", survey.precision, 0)
        self.source.survey(self._chunks, list(self._wanted.values()), of_tower)
        survey.problems += of_tower.problems
        survey.claimed |= of_tower.claimed
        if not self._has_language_model:
            survey.unclaimed = of_tower.unclaimed
        elif self._runner.side.format == "megatron":  # each part has seen every key
            survey.unclaimed &= of_tower.unclaimed
        return steps if self.here else []

    def _read(self, name: str, out: Tensor) -> None:
        self.source.fill(self._wanted[name], out, self._runner.problem)


class MegatronVisionRunner(MegatronRunner):
    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self._config = hf.read_config(side)
        self._tower = MegatronTower(self, self._config)

    def survey(self) -> RankSurvey:
        return self._tower.survey(super().survey())

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        self._tower.step(step, hidden, tap)

    def load_whole(self) -> None:
        with contextlib.ExitStack() as later:  # loading is collective, so a rank with a fault still does both
            later.callback(self._tower.load_whole)
            super().load_whole()

    def logits(self, ids: Tensor, routing: Mapping[int, Values]) -> Logits:
        image = self._tower.image
        features, *deep = self._features()
        ids = with_image(ids, image, self._vocabulary - 1)
        with contextlib.ExitStack() as hooks:
            for chunk in self._chunks:
                if chunk.pre_process:
                    hooks.enter_context(chunk.embedding.register_forward_hook(partial(_place_image, features)))
                if image.grid is not None:
                    hooks.enter_context(chunk.rotary_pos_emb.register_forward_hook(self._three_axes))
            for number, (layer,) in self._layers.items():
                if number < len(deep):
                    hooks.enter_context(layer.register_forward_hook(partial(_add_features, deep[number])))
            return super().logits(ids, routing)

    def _features(self) -> list[Tensor]:
        """The image's features, on every stage: a layer that takes deepstack features may be on a later one."""
        tower = self._tower
        group = mpu.get_pipeline_model_parallel_group()
        shape = 1 + len(tower.network.deepstack), tower.image.tokens, self._args["hidden_size"]
        features = torch.empty(shape, device=self.device)
        if tower.here:
            features.copy_(torch.stack(tower.network.see(tower.image)))
        dist.broadcast(features, mpu.get_pipeline_model_parallel_first_rank(), group)
        return list(features.to(self.dtype))

    def _three_axes(self, module: Any, args: Any, output: Any) -> Any:
        """M-RoPE: each frequency takes its angle from Megatron's table at the token's time, row or column."""
        table = first_output(output)
        axes = self._axes(table.shape[-1] // 2)
        rows = positions(len(table))[axes + axes].T.to(table.device)  # the table has each frequency twice
        angles = table[:, 0, 0].gather(0, rows)[:, None, None]
        return (angles, *output[1:]) if isinstance(output, tuple) else angles

    def _axes(self, frequencies: int) -> list[int]:
        """The axis that each frequency follows: 0 for time, 1 for the row and 2 for the column."""
        sections = self._args.get("mrope_section") or self._config.text_config.rope_parameters.get("mrope_section")
        axes = []
        if configs.model_type(self.side.config).interleaved_mrope:  # in turn, while each one's share lasts
            sections = sections or [24, 20, 20]
            for frequency in range(frequencies):
                turn, axis = divmod(frequency, 3)
                axes.append(axis if turn < sections[axis] else 0)
        else:
            for axis, size in enumerate(sections or [16, 24, 24]):
                axes += [axis] * size
        return axes


def build_network(side: Side, config: Any, dtype: Any, device: Any) -> Network:
    """The tower as Megatron's side runs it. `config` is transformers' object."""
    if configs.model_type(side.config).tower is configs.TowerKind.WHOLE:
        visual = hf.build_empty(side, dtype).model.visual
        module = MegatronModule(None)
        module.visual = torch.nn.ModuleDict({"visual": visual})
        return QwenTower(visual, module, device)
    width = None if configs.is_tower(side.config) else side.megatron_args["hidden_size"]
    try:
        return MegatronInternViT(getattr(config, "vision_config", config), width, side.layout.tp, dtype)
    except (AssertionError, ValueError) as error:
        raise build_refused(error, side.layout) from error


def _place_image(features: Tensor, module: Any, args: Any, embedded: Tensor) -> Tensor:
    return torch.cat([embedded[:BEFORE], features[:, None], embedded[BEFORE + len(features) :]])


def _add_features(features: Tensor, module: Any, args: Any, output: Any) -> Any:
    hidden = output[0].clone()
    hidden[BEFORE : BEFORE + len(features), 0] += features
    return hidden, *output[1:]
