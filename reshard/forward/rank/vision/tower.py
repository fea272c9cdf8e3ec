"""Run a tower a step at a time: the patch embedding, each block, then the projector."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from reshard.forward.rank.runner import Runner, holding, replacing
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor, first_output
from reshard.forward.rank.vision.network import Network
from reshard.forward.records import FIRST_BLOCK, PATCHES, PROJECTOR, RankSurvey

MODULES = ("attention_norm", "attention", "mlp_norm", "mlp")


class TowerSteps(ABC):
    """Runs a tower's steps. A subclass says where the weights come from."""

    def __init__(self, runner: Runner, config: Any, network: Network) -> None:
        self._runner = runner
        self.network = network
        self._has_language_model = hasattr(config, "vision_config")
        self._config = config.vision_config if self._has_language_model else config
        self._weights_of: dict[str, list[str]] = {}  # by a stored tensor, the network's weights in it
        self._empty: dict[str, Tensor] = {}  # the stored tensors
        for name, empty in network.module.eval().state_dict().items():
            if not name.endswith("_extra_state"):
                self._add_weight(name, empty)
        paths = {module: f"{path}." for path, module in network.module.named_modules()}
        self._by_block = [self._stored_below(paths[block]) for block in network.blocks]
        inner = {name for names in self._by_block for name in names}
        self._outer = [name for name in self._empty if name not in inner]
        self._outer_weights: contextlib.ExitStack | None = None

    @abstractmethod
    def _find(self, survey: RankSurvey, steps: list[int]) -> list[int]:
        """Add to the survey what is missing, misshapen or claimed. Returns this rank's share of the steps."""

    @abstractmethod
    def _read(self, name: str, out: Tensor) -> None:
        """Fill `out` with this rank's share of a stored tensor."""

    def survey(self, survey: RankSurvey) -> RankSurvey:
        """The language model's survey, with the tower added."""
        survey.shape = survey.shape._replace(
            vision_layers=len(self._by_block),
            vision_hidden_size=self._config.hidden_size,
            image_patches=self.network.image.patches,
        )
        survey.steps = self._find(survey, survey.shape.tower_steps) + survey.steps
        survey.unexercised += self.network.unexercised
        survey.whole_bytes += sum(empty.nbytes for empty in self._empty.values())
        return survey

    def step(self, step: int, hidden: Tensor, tap: Tap) -> None:
        """Run one step inside the network's own forward, which supplies positions and windows. Other blocks idle."""
        blocks = self.network.blocks
        number = step - FIRST_BLOCK
        if self._outer_weights is None:  # every step passes through the weights outside the blocks
            self._outer_weights = contextlib.ExitStack()
            self._outer_weights.enter_context(self._holding(self._outer))

        def stand_in(index: int, *args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.pop(self.network.block_input)
            if step == PATCHES and index == 0:
                tap.record("patch_embedding", given)
                tap.record("residual", given)
            elif step == PROJECTOR:
                given = hidden.view(given.shape)
            elif index == number:
                given = self._run_block(index, hidden.view(given.shape), args[1:], kwargs, tap)
            return (given, None) if self.network.returns_tuple else given

        with contextlib.ExitStack() as idle:
            for index, block in enumerate(blocks):
                idle.enter_context(replacing(block, "forward", partial(stand_in, index)))
            features, *deep = self.network.see()
        if number in self.network.deepstack:
            tap.record("deepstack", deep[self.network.deepstack.index(number)])
        if step == PROJECTOR:
            tap.record("projector", features)
            self.release()

    def release(self) -> None:
        """Free the weights outside the blocks."""
        if self._outer_weights is not None:
            self._outer_weights.close()
            self._outer_weights = None

    def _run_block(self, index: int, hidden: Tensor, args: Any, kwargs: Any, tap: Tap) -> Tensor:
        block = self.network.blocks[index]
        parts = {name: block.get_submodule(path) for name, path in zip(MODULES, self.network.parts, strict=True)}
        with self._holding(self._by_block[index]), contextlib.ExitStack() as hooks:
            for name, part in parts.items():
                hooks.enter_context(part.register_forward_hook(partial(self._watch, tap, name)))
            hooks.enter_context(parts["mlp_norm"].register_forward_pre_hook(partial(_watch_residual, tap)))
            output = type(block).forward(block, hidden, *args, **kwargs)
        return tap("residual", first_output(output))

    def _watch(self, tap: Tap, name: str, module: Any, args: Any, output: Any) -> Any:
        if not isinstance(output, tuple):
            return tap(name, output)
        values, second = output
        if self.network.adds_bias and second is not None:
            values = values + second
        return tap(name, values), None

    def _add_weight(self, name: str, empty: Tensor) -> None:
        stored = self.network.stored_name(name)
        weights = self._weights_of.setdefault(stored, [])
        weights.append(name)
        self._empty[stored] = empty.new_empty(len(weights) * len(empty), *empty.shape[1:])

    def _stored_below(self, path: str) -> list[str]:
        """The stored tensors of one module."""
        return [stored for stored, weights in self._weights_of.items() if weights[0].startswith(path)]

    def _holding(self, stored: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        weights = (weight for name in stored for weight in self._unpacked(name, self._fetch(name)))
        return holding(self.network.module, weights)

    def _unpacked(self, stored: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """The network's weights that a stored tensor holds."""
        names = self._weights_of[stored]
        for name, rows in zip(names, tensor.chunk(len(names)), strict=True):
            yield name, self.network.from_stored(name, rows)

    def _fetch(self, name: str) -> Tensor:
        out = torch.empty_like(self._empty[name], device=self._runner.device)
        self._read(name, out)
        if not self.network.is_padding(name) or out.any():
            self._runner.intake.flag(name, out, None)
            self._runner.intake.round(name, out)
        return out


def _watch_residual(tap: Tap, norm: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Tap the second norm's input. Between it and attention lies the first layer scale."""
    return tap("attention_residual", args[0]), *args[1:]
