"""Build and load the Transformer Engine spec as a GPU rank would, on a stand-in that cannot run its kernels.

Usage: python -m tests.forward.engine_rank CHECKPOINT...     Prints a JSON list, with an object for each.
"""

import datetime
import json
import sys

import torch

from tests.oracle.ranks import stand_ins

assert stand_ins.install()

from reshard.api.sides import side_of  # noqa: E402
from reshard.api.sources import open_source  # noqa: E402
from reshard.forward.mcore import model  # noqa: E402
from reshard.forward.mcore.runner import MegatronRunner  # noqa: E402
from reshard.forward.records import Run  # noqa: E402
from reshard.layout import Layout  # noqa: E402


class EngineRunner(MegatronRunner):
    def _choose_spec(self):
        return self._source.suits_engine(), bool(self._args["num_experts"])


@torch.no_grad()
def describe(path):
    runner = EngineRunner(side_of(open_source(path, {})), Run(Layout(), 1), torch.device("cpu"))
    survey, (chunk,) = runner.survey(), runner._chunks
    fetched = {}
    for weights in runner._by_place.values():
        with runner._holding(weights):
            fetched |= {weight.name: model.weights(chunk)[weight.name] for weight in weights}
    runner.load_whole()
    loaded = model.weights(chunk)
    return {
        "spec": survey.spec,
        "problems": [*survey.problems, *runner.remarks.problems, *sorted(survey.unclaimed)],
        "differing": [name for name in loaded if not torch.equal(loaded[name], fetched[name])],
        "total": sum(float(value.double().abs().sum()) for value in loaded.values()),
    }


torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model.start(Layout(), datetime.timedelta(minutes=1))
print(json.dumps([describe(path) for path in sys.argv[1:]]))
torch.distributed.destroy_process_group()
