"""How nanotron holds a router and its experts."""

from reshard.blocks.mlp import nanotron as mlp
from reshard.blocks.moe import Moe
from reshard.sharding import Param, plain, whole

MERGED = "mlp.experts.merged_"  # such a parameter is one expert's, and its file stacks every expert's transpose


def params(moe: Moe, interleaved: bool) -> list[Param]:
    parameters = [plain("mlp.router.weight", "router", (moe.experts, moe.hidden))]
    if moe.shared_ffn:
        parameters += mlp.params(moe.shared, interleaved, "mlp.shared_expert.", "shared.")
        parameters.append(plain("mlp.shared_expert_gate.weight", "shared.weighting", (1, moe.hidden)))
    halves = (whole("gate", moe.expert_ffn), whole("up", moe.expert_ffn))
    parameters.append(Param(f"{MERGED}gate_up_proj", halves, (moe.hidden,)))
    parameters.append(plain(f"{MERGED}down_proj", "down", (moe.hidden, moe.expert_ffn)))
    return parameters
