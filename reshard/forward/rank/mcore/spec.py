"""Which of Megatron's layer specs a side runs with: the local one, or Transformer Engine's."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from reshard.forward.arguments import Args
from reshard.forward.rank.mcore.source import Source
from reshard.forward.rank.mcore.stand_ins.mla import omits_query_norm
from reshard.forward.rank.packages import has_transformer_engine
from reshard.forward.rank.tensors import torch_dtype
from reshard.forward.records import RunSpec

GROUPED_SHARE = 0.3  # of a GPU's memory: grouped GEMM needs all of a rank's experts in a layer at once


class ChosenSpec(NamedTuple):
    """Whether a side runs with Transformer Engine, and with its grouped GEMM."""

    engine: bool = False
    grouped: bool = False

    def title(self, config: Any) -> str:
        """Its name in a result, for a model with this TransformerConfig."""
        name = "Transformer Engine spec" if self.engine else "local spec"
        if self.grouped:
            name += " with grouped GEMM"
        if omits_query_norm(config):
            name += ", without the query norm that this release would add"
        return name


def choose_spec(args: Args, source: Source, run: RunSpec, device: Any) -> ChosenSpec:
    """The spec that all of a side's ranks can run. Every one of them must call this."""
    if device.type != "cuda":
        return ChosenSpec()
    engine = has_transformer_engine() and source.suits_engine()
    grouped = engine and run.teams == 1 and _experts_fit(args, run, device)
    votes = torch.tensor([int(engine), int(grouped)], device=device)
    dist.all_reduce(votes, dist.ReduceOp.MIN)
    return ChosenSpec(bool(votes[0]), bool(votes[1]))


def _experts_fit(args: Args, run: RunSpec, device: Any) -> bool:
    """Whether the model has experts, and the GPU has room for this rank's share of a layer's."""
    expert_values = 3 * args["hidden_size"] * (args.get("moe_ffn_hidden_size") or 0)
    layer_bytes = (args.get("num_experts") or 0) * expert_values * torch_dtype(run.dtype).itemsize
    room = GROUPED_SHARE * torch.cuda.get_device_properties(device).total_memory
    return bool(0 < layer_bytes / (run.layout.ep * run.layout.etp) < room)
