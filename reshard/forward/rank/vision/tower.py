"""Run a tower a step at a time: the patch embedding, each block, then the projector."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch

from reshard.forward.rank.runner import Runner, holding, replacing
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.image import Image, make_image
from reshard.forward.rank.vision.network import Network
from reshard.forward.records import FIRST_BLOCK, PATCHES, PROJECTOR, Outline, Survey

MODULES = ("attention_norm", "attention", "mlp_norm", "mlp")


class Tower(ABC):
    """A subclass says where the weights come from."""

    def __init__(self, runner: Runner, config: Any, network: Network) -> None:
        self._runner = runner
        self.network = network
        self._joined = hasattr(config, "vision_config")
        self._config = config.vision_config if self._joined else config
        self.image: Image = make_image(
            self._config, getattr(config, "downsample_ratio", 1), runner.dtype, runner.device
        )
        state = network.module.eval().state_dict()
        self._empty = {name: value for name, value in state.items() if not name.endswith("_extra_state")}
        paths = {module: f"{path}." for path, module in network.module.named_modules()}
        self._by_block = [[name for name in self._empty if name.startswith(paths[block])] for block in network.blocks]
        inner = {name for names in self._by_block for name in names}
        self._outer = [name for name in self._empty if name not in inner]
        self._held: contextlib.ExitStack | None = None

    @abstractmethod
    def _find(self, survey: Survey, steps: list[int]) -> list[int]:
        """Add to the survey what is missing, misshapen or claimed. Returns this rank's share of the steps."""

    @abstractmethod
    def _read(self, name: str, out: Tensor) -> None: ...

    def survey(self, survey: Survey) -> Survey:
        """The language model's survey, with the tower added."""
        sizes = {"vision_layers": len(self._by_block), "vision_hidden_size": self._config.hidden_size}
        outline: Outline = survey.outline._replace(**sizes, image_patches=self.image.patches)
        steps = self._find(survey, outline.tower_steps)
        survey.outline, survey.steps = outline, steps + survey.steps
        survey.whole_bytes += sum(empty.nbytes for empty in self._empty.values())
        return survey

    def step(self, step: int, hidden: Tensor, tap: Tap) -> None:
        """The network's own forward runs each time, so that it supplies positions and windows, with idle blocks."""
        blocks = self.network.blocks
        number = step - FIRST_BLOCK
        if self._held is None:  # every step passes through the weights outside the blocks
            self._held = contextlib.ExitStack()
            self._held.enter_context(self._holding(self._outer))

        def stand_in(index: int, *args: Any, **kwargs: Any) -> Any:
            given = args[0] if args else kwargs.pop("hidden_states")
            if step == PATCHES and index == 0:
                tap.record("patch_embedding", given)
                tap.record("residual", given)
            elif step == PROJECTOR:
                given = hidden.view(given.shape)
            elif index == number:
                given = self._run_block(index, hidden.view(given.shape), args[1:], kwargs, tap)
            return (given, None) if self.network.adds_bias else given

        with contextlib.ExitStack() as idle:
            for index, block in enumerate(blocks):
                idle.enter_context(replacing(block, "forward", partial(stand_in, index)))
            features, *deep = self.network.see(self.image)
        if number in self.network.deepstack:
            tap.record("deepstack", deep[self.network.deepstack.index(number)])
        if step == PROJECTOR:
            tap.record("projector", features)
            self.release()

    def release(self) -> None:
        if self._held is not None:
            self._held.close()
            self._held = None

    def _run_block(self, index: int, hidden: Tensor, args: Any, kwargs: Any, tap: Tap) -> Tensor:
        block = self.network.blocks[index]
        parts = [block.get_submodule(name) for name in self.network.parts]
        with self._holding(self._by_block[index]), contextlib.ExitStack() as hooks:
            for name, part in zip(MODULES, parts, strict=True):
                hooks.enter_context(part.register_forward_hook(partial(self._watch, tap, name)))
            # Between attention and the second norm lies the first layer scale.
            hooks.enter_context(parts[2].register_forward_pre_hook(lambda _, args: tap("attention_residual", args[0])))
            output = type(block).forward(block, hidden, *args, **kwargs)
        return tap("residual", output[0] if isinstance(output, tuple) else output)

    def _watch(self, tap: Tap, name: str, module: Any, args: Any, output: Any) -> Any:
        if not isinstance(output, tuple):
            return tap(name, output)
        values, second = output
        return tap(name, values + second if self.network.adds_bias and second is not None else values), None

    def _holding(self, names: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        return holding(self.network.module, ((name, self._fetch(name)) for name in names))

    def _fetch(self, name: str) -> Tensor:
        out = torch.empty_like(self._empty[name], device=self._runner.device)
        self._read(name, out)
        if not self.network.is_padding(name) or out.any():
            self._runner.inspect(name, out, None)
        return out
