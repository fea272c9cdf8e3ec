"""A Megatron checkpoint with a vision tower: one of Megatron's layers, or transformers' own kept whole."""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.transformer.module import MegatronModule

from reshard.forward import configs
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.loads import WeightLoad
from reshard.forward.rank.mcore import groups
from reshard.forward.rank.mcore import model as mcore
from reshard.forward.rank.mcore.config import build_refused
from reshard.forward.rank.mcore.runner import MegatronRunner
from reshard.forward.rank.mcore.source import Filling, Source, WantedWeight
from reshard.forward.rank.runner import Runner, place
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision import mrope
from reshard.forward.rank.vision.alone import NoLanguageModel
from reshard.forward.rank.vision.image import BEFORE
from reshard.forward.rank.vision.network import Network
from reshard.forward.rank.vision.sources import tower_source
from reshard.forward.rank.vision.supply import TowerSupply
from reshard.forward.rank.vision.table import Whole, megatron_form, native_network
from reshard.forward.rank.vision.tower import WithTower
from reshard.forward.records import RankSurvey, RunSpec
from reshard.forward.request import Side


class MegatronTowerSupply(TowerSupply):
    """Every rank builds the tower, and those of the first stage load it."""

    def __init__(self, runner: Runner, language: Source | None = None) -> None:
        side = runner.side
        network = build_network(side, runner.dtype, runner.device)
        for name, tensor in mcore.weights(network.module).items():
            place(network.module, name, torch.empty(tensor.shape, dtype=runner.dtype, device="meta"))
        super().__init__(runner.intake, network)
        self._side = side
        self._validates = not runner.run.rounding  # the side has been validated before its noise is measured
        self.source = tower_source(side, runner.run.layout, language)
        self.is_here = mpu.get_pipeline_model_parallel_rank() == 0
        self._chunks: list[Any] = []
        self._wanted: dict[str, WantedWeight] = {}
        if not self.is_here:
            return
        form = megatron_form(side)
        prefix = form.prefix if isinstance(form, Whole) else ""
        for name, empty in self.empty.items():
            sharding = network.sharding(name)
            self._wanted[name] = WantedWeight(0, prefix + name, prefix + name, None, None, empty, sharding)
        self._chunks.append(_holder(self._wanted.values()) if isinstance(form, Whole) else network.module)

    def claim(self, survey: RankSurvey) -> None:
        wanted = list(self._wanted.values())
        of_tower = RankSurvey(survey.shape, [], "", survey.precision, 0)
        self.source.survey(self._chunks, wanted, of_tower)
        refusal = self.source.validate(wanted) if self._validates else None
        if refusal and not of_tower.problems:
            of_tower.add_problem(refusal)
        survey.problems += of_tower.problems
        survey.claimed |= of_tower.claimed
        if configs.is_tower(self._side.config):
            survey.unclaimed = of_tower.unclaimed
        elif self._side.format == "megatron":  # each part has seen every key
            survey.unclaimed &= of_tower.unclaimed

    def _extents(self, load: WeightLoad) -> Iterator[Extent]:
        for name in load.names:
            yield from self.source.extents(self._wanted[name])

    def _fill(self, load: WeightLoad, tensors: dict[str, Tensor]) -> None:
        self.source.fill_all([Filling(self._wanted[name], out, self.intake.problem) for name, out in tensors.items()])
        self._flag(tensors)


class MegatronVisionRunner(WithTower, MegatronRunner):
    """megatron-core has no model that takes an image as these loaders' do, so the image's way in is written here."""

    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        tower = MegatronTowerSupply(self, self._stored)
        self._tower = tower
        self._holds_tower = tower.is_here
        self._sections = mrope.sections(side)

    def with_image(self, text: Tensor, tap: Tap) -> Tensor:
        *_, projected = tap.image_features(text.to(self.dtype))
        return torch.cat([text[:BEFORE], projected.float().repeat(1, self._streams), text[BEFORE:]])

    def layer(self, number: int, hidden: Tensor, tap: Tap) -> Tensor:
        output = super().layer(number, hidden, tap)
        *deepstack, _ = tap.image_features(output)
        if number < min(len(deepstack), self._depth):
            output = output.clone()
            output[BEFORE : BEFORE + len(deepstack[number])] += deepstack[number]
        return output

    def _angles(self, length: int) -> Tensor:
        table = super()._angles(length)
        if not self._sections:
            return table
        return mrope.angles(table, self._sections, configs.model_type(self.side.config).interleaved_mrope)


class MegatronTowerRunner(WithTower, NoLanguageModel):
    _spec = "CLIPViTModel, local spec"

    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self.peers = groups.stage()
        tower = MegatronTowerSupply(self)
        self._tower = tower
        self._holds_tower = tower.is_here
        self._precision = tower.source.precision


def build_network(side: Side, dtype: Any, device: Any) -> Network:
    """The tower as Megatron's side runs it."""
    form = megatron_form(side)
    if isinstance(form, Whole):
        # The tower is the same under any head, and transformers lacks some classifiers.
        generating = dataclasses.replace(side, config=configs.without(side.config, "architectures"))
        return native_network(side, hf.build_empty(generating, dtype), device)
    try:
        return form(side, hf.read_config(side), dtype, device)
    except (AssertionError, ValueError) as error:
        raise build_refused(error, side.layout) from error


def _holder(weights: Iterable[WantedWeight]) -> Any:
    """A module that has these weights and nothing else, so that Megatron can say how it would ask for them."""
    holder = MegatronModule(None)
    for weight in weights:
        *path, leaf = weight.name.split(".")
        module = holder
        for name in path:
            if not hasattr(module, name):
                module.add_module(name, torch.nn.Module())
            module = getattr(module, name)
        module.register_parameter(leaf, torch.nn.Parameter(weight.empty))
    return holder
