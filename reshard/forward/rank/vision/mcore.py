"""A Megatron checkpoint with a vision tower: one of Megatron's layers, or transformers' own kept whole."""

import contextlib
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state as mpu
from megatron.core.transformer.module import MegatronModule

from reshard.dtypes import Values
from reshard.forward import configs
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.mcore import model as mcore
from reshard.forward.rank.mcore.config import build_refused
from reshard.forward.rank.mcore.runner import MegatronRunner
from reshard.forward.rank.mcore.source import Source, WantedWeight, load_chunks
from reshard.forward.rank.runner import Runner, place
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor, first_output
from reshard.forward.rank.vision.image import BEFORE, positions, with_image
from reshard.forward.rank.vision.network import Network
from reshard.forward.rank.vision.sources import DistTowerSource, RankTowerSource
from reshard.forward.rank.vision.table import Whole, megatron_form, native_network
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
        form = megatron_form(side)
        self._is_whole = isinstance(form, Whole)
        prefix = form.prefix if isinstance(form, Whole) else ""
        if not self.here:
            return
        for name, empty in self._empty.items():
            sharding = network.sharding(name)
            self._wanted[name] = WantedWeight(0, prefix + name, prefix + name, None, None, empty, sharding)
        self._chunks.append(_holder(self._wanted.values()) if self._is_whole else network.module)

    def load_whole(self) -> None:
        self.release()
        load_chunks(self.source, self._chunks, list(self._wanted.values()), self._runner.device)
        if self._is_whole and self.here:
            for stored, weight in self._wanted.items():
                for name, tensor in self._unpacked(stored, self._chunks[0].get_parameter(weight.name)):
                    place(self.network.module, name, tensor)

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
        image = self._tower.network.image
        features, *deep = self._features()
        ids = with_image(ids, image, self._vocabulary - 1)
        with contextlib.ExitStack() as hooks:
            for chunk in self._chunks:
                if chunk.pre_process:
                    hooks.enter_context(chunk.embedding.register_forward_hook(partial(_place_image, features)))
                if configs.model_type(self.side.config).mrope_sections:
                    hooks.enter_context(chunk.rotary_pos_emb.register_forward_hook(self._three_axes))
            for number, (*_, layer) in self._layers.items():
                if number < len(deep):
                    hooks.enter_context(layer.register_forward_hook(partial(_add_features, deep[number])))
            return super().logits(ids, routing)

    def _features(self) -> list[Tensor]:
        """The image's features, on every stage: a layer that takes deepstack features may be on a later one."""
        tower = self._tower
        group = mpu.get_pipeline_model_parallel_group()
        shape = 1 + len(tower.network.deepstack), tower.network.image.tokens, self._args["hidden_size"]
        features = torch.empty(shape, device=self.device)
        if tower.here:
            features.copy_(torch.stack(tower.network.see()))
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
        kind = configs.model_type(self.side.config)
        stated = self._args.get("mrope_section") or self._config.text_config.rope_parameters.get("mrope_section")
        sections = stated or kind.mrope_sections
        axes = []
        if kind.interleaved_mrope:  # in turn, while each one's share lasts
            for frequency in range(frequencies):
                turn, axis = divmod(frequency, 3)
                axes.append(axis if turn < sections[axis] else 0)
        else:
            for axis, size in enumerate(sections):
                axes += [axis] * size
        return axes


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


def _place_image(features: Tensor, module: Any, args: Any, embedded: Tensor) -> Tensor:
    return torch.cat([embedded[:BEFORE], features[:, None], embedded[BEFORE + len(features) :]])


def _add_features(features: Tensor, module: Any, args: Any, output: Any) -> Any:
    hidden = output[0].clone()
    hidden[BEFORE : BEFORE + len(features), 0] += features
    return hidden, *output[1:]
