"""Run transformers' layers on the weights and the settings that nanotron would load."""

import dataclasses
from typing import Any

from reshard.forward.hf.runner import HfRunner
from reshard.forward.nanotron.config import read_config
from reshard.forward.nanotron.weights import NanotronWeights
from reshard.forward.records import Run, Survey
from reshard.forward.request import Side


class NanotronRunner(HfRunner):
    def __init__(self, side: Side, run: Run, device: Any) -> None:
        config, interleaved = read_config(side)
        weights = NanotronWeights(side.store, config, interleaved)
        super().__init__(dataclasses.replace(side, config=config), run, device, weights)

    def survey(self) -> Survey:
        return dataclasses.replace(super().survey(), spec="transformers on nanotron's shards")
