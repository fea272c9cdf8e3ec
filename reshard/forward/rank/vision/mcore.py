"""A Megatron checkpoint with a vision tower: one of Megatron's layers, or transformers' own kept whole."""

from collections.abc import Iterable
from typing import Any

import torch
from megatron.core import parallel_state as mpu
from megatron.core.transformer.module import MegatronModule

from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.mcore import groups
from reshard.forward.rank.mcore import model as mcore
from reshard.forward.rank.mcore.config import build_refused
from reshard.forward.rank.mcore.runner import MegatronRunner
from reshard.forward.rank.mcore.source import Source, WantedWeight
from reshard.forward.rank.runner import Runner, place
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.alone import TowerRunner
from reshard.forward.rank.vision.network import Network
from reshard.forward.rank.vision.sources import DistTowerSource, RankTowerSource
from reshard.forward.rank.vision.table import Whole, megatron_form, native_network
from reshard.forward.rank.vision.tower import TowerSteps
from reshard.forward.records import NO_LANGUAGE_MODEL, RankSurvey, RunSpec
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
        form = megatron_form(side)
        prefix = form.prefix if isinstance(form, Whole) else ""
        if not self.here:
            return
        for name, empty in self._empty.items():
            sharding = network.sharding(name)
            self._wanted[name] = WantedWeight(0, prefix + name, prefix + name, None, None, empty, sharding)
        self._chunks.append(_holder(self._wanted.values()) if isinstance(form, Whole) else network.module)

    def _find(self, survey: RankSurvey, steps: list[int]) -> list[int]:
        of_tower = RankSurvey(survey.shape, [], "", survey.precision, 0)
        self.source.survey(self._chunks, list(self._wanted.values()), of_tower)
        refusal = self.source.validate(list(self._wanted.values()))
        if refusal and not of_tower.problems:
            of_tower.add_problem(refusal)
        survey.problems += of_tower.problems
        survey.claimed |= of_tower.claimed
        if not self._has_language_model:
            survey.unclaimed = of_tower.unclaimed
        elif self._runner.side.format == "megatron":  # each part has seen every key
            survey.unclaimed &= of_tower.unclaimed
        return [step for step in steps if self.here and self._runner.leads(step)]

    def _read(self, name: str, out: Tensor) -> None:
        self.source.fill(self._wanted[name], out, self._runner.intake.problem)


class MegatronVisionRunner(MegatronRunner):
    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self._config = hf.read_config(side)
        self._tower = MegatronTower(self, self._config)

    def survey(self) -> RankSurvey:
        return self._tower.survey(super().survey())

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        self._tower.step(step, hidden, tap)


class MegatronTowerRunner(TowerRunner):
    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        super().__init__(side, run, device)
        self.peers = groups.stage()
        self._tower = MegatronTower(self, hf.read_config(side))

    def survey(self) -> RankSurvey:
        precision = self._tower.source.precision
        return self._tower.survey(
            RankSurvey(NO_LANGUAGE_MODEL, [], "CLIPViTModel, local spec", precision, whole_bytes=0)
        )

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        self._tower.step(step, hidden, tap)


def build_network(side: Side, config: Any, dtype: Any, device: Any) -> Network:
    """The tower as Megatron's side runs it. `config` is transformers' object."""
    form = megatron_form(side)
    if isinstance(form, Whole):
        return native_network(side, hf.build_empty(side, dtype), device)
    try:
        return form(side, config, dtype, device)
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
