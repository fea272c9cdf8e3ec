"""Run a tower a step at a time: the patch embedding, each block, then the projector."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

from reshard.forward.rank.ahead import Extents
from reshard.forward.rank.runner import Runner, replacing
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor, first_output, to_numpy
from reshard.forward.rank.vision.supply import TowerSupply
from reshard.forward.records import EMBEDDING, FIRST_BLOCK, PATCHES, PROJECTOR, RankSurvey

MODULES = ("attention_norm", "attention", "mlp_norm", "mlp")


class _StepDone(Exception):
    """Leaves the network's forward once nothing more of it is compared."""


class WithTower(Runner):
    """Adds a tower's steps to a runner, whose class comes after this one among the bases."""

    _tower: TowerSupply
    _holds_tower = True  # only a pipeline's first stage does

    def survey(self) -> RankSurvey:
        survey: RankSurvey = super().survey()  # type: ignore[safe-super]
        network = self._tower.network
        survey.shape = survey.shape._replace(
            vision_layers=len(network.blocks),
            vision_hidden_size=network.width,
            image_patches=network.image.patches,
            image_tokens=network.image.tokens,
        )
        if self._holds_tower:
            survey.steps = [step for step in survey.shape.tower_steps if self.leads(step)] + survey.steps
        survey.unexercised += network.unexercised
        survey.whole_bytes += sum(empty.nbytes for empty in self._tower.empty.values())
        self._tower.claim(survey)
        return survey

    def planned(self, step: int) -> Iterator[Extents]:
        if step < EMBEDDING:
            yield self._tower.extents(self._tower.load(step))
        else:
            yield from super().planned(step)  # type: ignore[safe-super]

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        """Run one step inside the network's own forward, which supplies positions and windows. Other blocks idle."""
        network = self._tower.network
        with self._tower.holding(step), contextlib.suppress(_StepDone), contextlib.ExitStack() as idle:
            for number, block in enumerate(network.blocks):
                idle.enter_context(replacing(block, "forward", partial(self._stand_in, step, number, hidden, tap)))
            features, *deepstack = network.see()
            if step == PROJECTOR:
                _hand_on(tap, "projector", features)
            else:
                _hand_on(tap, "deepstack", deepstack[list(network.deepstack).index(step - FIRST_BLOCK)])

    def _stand_in(self, step: int, number: int, hidden: Tensor, tap: Tap, /, *args: Any, **kwargs: Any) -> Any:
        """What a block does in a step."""
        network = self._tower.network
        given = args[0] if args else kwargs.pop(network.block_input)
        if step == PATCHES:
            tap.record("patch_embedding", given)
            tap.record("residual", given)
            raise _StepDone
        if step == PROJECTOR:
            given = hidden.view(given.shape)
        elif step == FIRST_BLOCK + number:
            given = self._run_block(network.blocks[number], hidden.view(given.shape), args[1:], kwargs, tap)
            if number not in network.deepstack:
                raise _StepDone
        return (given, None) if network.returns_tuple else given

    def _run_block(self, block: Any, hidden: Tensor, args: Any, kwargs: Any, tap: Tap) -> Tensor:
        network = self._tower.network
        parts = {name: block.get_submodule(path) for name, path in zip(MODULES, network.parts, strict=True)}
        with contextlib.ExitStack() as hooks:
            for name, part in parts.items():
                hooks.enter_context(part.register_forward_hook(partial(_watch, tap, name, network.adds_bias)))
            hooks.enter_context(parts["mlp_norm"].register_forward_pre_hook(partial(_watch_residual, tap)))
            output = type(block).forward(block, hidden, *args, **kwargs)
        return tap("residual", first_output(output))


def _hand_on(tap: Tap, name: str, features: Tensor) -> None:
    """Record features, and keep them for the language model."""
    tap.record(name, features)
    tap.features += (to_numpy(features),)


def _watch(tap: Tap, name: str, adds_bias: bool, module: Any, args: Any, output: Any) -> Any:
    if not isinstance(output, tuple):
        return tap(name, output)
    values, second = output
    if adds_bias and second is not None:
        values = values + second
    return tap(name, values), None


def _watch_residual(tap: Tap, norm: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Tap the second norm's input. Between it and attention lies the first layer scale."""
    return tap("attention_residual", args[0]), *args[1:]
