"""How a rank takes up a side that megatron-core runs."""

from typing import Any

from megatron.core.transformer.transformer_config import TransformerConfig

from reshard.forward import configs
from reshard.forward.rank.mcore import model as mcore
from reshard.forward.rank.mcore.config import configure
from reshard.forward.rank.mcore.runner import MegatronRunner
from reshard.forward.rank.mcore.source import list_weights
from reshard.forward.rank.packages import has_transformer_engine
from reshard.forward.rank.runner import Runner
from reshard.forward.rank.tensors import torch_dtype
from reshard.forward.rank.vision.mcore import MegatronTowerRunner, MegatronVisionRunner, build_network
from reshard.forward.records import RunSpec
from reshard.forward.request import Side
from reshard.layout import Layout


def warm_up() -> None:
    """Have Megatron import what it imports only when its first config is made."""
    TransformerConfig(num_layers=1, hidden_size=1, num_attention_heads=1)


def runner_class(side: Side) -> type[Runner]:
    if configs.is_tower(side.config):
        return MegatronTowerRunner
    return MegatronVisionRunner if configs.has_tower(side.config) else MegatronRunner


def dry_run(side: Side, run: RunSpec, device: Any) -> None:
    """Build the side on one rank, and have Megatron judge the run's layout."""
    dtype = torch_dtype(run.dtype)
    if not configs.is_tower(side.config):
        engine = has_transformer_engine() and side.megatron_args["transformer_impl"] != "local"
        mcore.require_release(side, run.layout)
        with mcore.one_expert_a_layer():
            chunks = mcore.build(side, Layout(), dtype, engine, mtp_layers=run.mtp_layers)
        list_weights(chunks, configs.is_classifier(side.config))
        configure(side, run.layout, dtype)
    if configs.has_tower(side.config):
        build_network(side, dtype, device)
