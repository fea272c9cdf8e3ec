"""How Megatron Bridge holds what Gemma 4 has around its experts."""

from reshard.blocks.megatron import MegatronBlock, Support
from reshard.blocks.parallel_moe import ParallelMoe
from reshard.blocks.parameters import as_named
from reshard.sharding import Param

_NAMES = {
    "shared_norm": "pre_shared_expert_layernorm.weight",
    "shared_post_norm": "mlp.post_shared_expert_layernorm.weight",
    "routed_post_norm": "mlp.post_moe_layernorm.weight",
    "router.input_scale": "mlp.router.scale",
    "router.expert_scale": "mlp.router.per_expert_scale",
    "layer_scale": "layer_scalar",
}


class MegatronParallelMoe(MegatronBlock[ParallelMoe]):
    SUPPORT = Support(local_spec=False, stacked_unlike=True)

    def params(self) -> list[Param]:
        return as_named(self.block, _NAMES)


MEGATRON = MegatronParallelMoe
