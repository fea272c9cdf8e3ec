"""Run transformers' layers on the weights and the settings that nanotron would load."""

import dataclasses
from typing import Any

from reshard.forward.rank.hf.runner import HfRunner
from reshard.forward.rank.nanotron.config import read_config
from reshard.forward.rank.nanotron.weights import NanotronWeights
from reshard.forward.records import RankSurvey, RunSpec
from reshard.forward.request import Side


class NanotronRunner(HfRunner):
    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        config, interleaved = read_config(side, run.ids_in_use)
        self._vocabulary = side.config["vocab_size"]
        weights = NanotronWeights(side.store, config, interleaved)
        super().__init__(dataclasses.replace(side, config=config), run, device, weights)

    def survey(self) -> RankSurvey:
        survey = super().survey()
        shape = survey.shape._replace(vocabulary=self._vocabulary)
        return dataclasses.replace(survey, shape=shape, spec="transformers on nanotron's shards")
