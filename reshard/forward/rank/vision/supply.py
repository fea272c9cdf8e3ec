"""A tower's weights, in the loads that its steps hold."""

import contextlib
import re
from abc import abstractmethod

import torch

from reshard.forward.rank.loads import WeightLoad
from reshard.forward.rank.runner import holding, place
from reshard.forward.rank.supply import Intake, Supply
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.network import Network
from reshard.forward.records import FIRST_BLOCK, PATCHES, PROJECTOR, RankSurvey

_BEFORE_BLOCKS = re.compile(r"embed|class_token|conv1|post_conv|layernorm_pre")


class TowerSupply(Supply):
    """Loads name the stored tensors. Each is in one step's, so it is read once."""

    def __init__(self, intake: Intake, network: Network) -> None:
        super().__init__(intake)
        self.network = network
        self.empty: dict[str, Tensor] = {}  # the stored tensors
        self._weights_of: dict[str, list[str]] = {}  # by a stored tensor, the network's weights in it
        self._by_step: dict[int, list[str]] = {}
        paths = {module: f"{path}." for path, module in network.module.eval().named_modules()}
        # Each module that belongs to a block's step: the block itself, and any that projects its output.
        of_blocks = [*enumerate(network.blocks), *network.deepstack.items()]
        self._steps_by_path = {paths[module]: FIRST_BLOCK + number for number, module in of_blocks}
        for name, empty in network.module.state_dict().items():
            if not name.endswith("_extra_state"):
                self._add(name, empty)

    @abstractmethod
    def claim(self, survey: RankSurvey) -> None:
        """Add to the language model's survey what the tower claims, and what of it is missing or misshapen."""

    def load(self, step: int) -> WeightLoad:
        return WeightLoad(tuple(self._by_step[step]))

    def holding(self, step: int) -> contextlib.AbstractContextManager[None]:
        """The network with the weights of one step."""
        weights = {}
        for stored, tensor in self.weights(self.load(step)).items():
            names = self._weights_of[stored]
            for name, rows in zip(names, tensor.chunk(len(names)), strict=True):
                weights[name] = self.network.from_stored(name, rows)
        return holding(self.network.module, weights.items())

    def _add(self, name: str, empty: Tensor) -> None:
        stored = self.network.stored_name(name)
        if stored not in self._weights_of:
            self._weights_of[stored] = []
            self._by_step.setdefault(self._step_of(name), []).append(stored)
        weights = self._weights_of[stored]
        weights.append(name)
        self.empty[stored] = empty.new_empty(len(weights) * len(empty), *empty.shape[1:])
        # A step passes through other steps' weights too. These take no memory, and would spoil any result that counts.
        not_held = torch.full((), torch.nan, dtype=empty.dtype, device=self.intake.device)
        place(self.network.module, name, not_held.expand(empty.shape))

    def _step_of(self, name: str) -> int:
        for path, step in self._steps_by_path.items():
            if name.startswith(path):
                return step
        return PATCHES if _BEFORE_BLOCKS.search(name) else PROJECTOR

    def _empties(self, load: WeightLoad) -> dict[str, Tensor]:
        return {name: self.empty[name] for name in load.names}

    def _flag(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if not self.network.is_padding(name) or tensor.any():
                self.intake.flag(name, tensor, None)
