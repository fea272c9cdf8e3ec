"""How a rank takes up a Hugging Face side."""

from typing import Any

from reshard.forward import configs
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.hf.runner import HfRunner
from reshard.forward.rank.runner import Runner
from reshard.forward.rank.tensors import torch_dtype
from reshard.forward.rank.vision.hf import HfTowerRunner, HfVisionRunner
from reshard.forward.records import RunSpec
from reshard.forward.request import Side


def runner_class(side: Side) -> type[Runner]:
    if configs.is_tower(side.config):
        return HfTowerRunner
    return HfVisionRunner if configs.has_tower(side.config) else HfRunner


def dry_run(side: Side, run: RunSpec, device: Any) -> None:
    hf.build_empty(side, torch_dtype(run.dtype))
