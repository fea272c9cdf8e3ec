"""How Megatron holds an MLP."""

from reshard.blocks.megatron import MegatronBlock, column_parallel, row_parallel
from reshard.blocks.mlp import Mlp
from reshard.sharding import Param, whole


class Megatron(MegatronBlock[Mlp]):
    REGISTERED = ("mlp.linear_fc1.", "mlp.linear_fc2.")
    LETTER = "-"
    INPUT_NORM = ("mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight")

    def params(self) -> list[Param]:
        return mlp_params(self.block, "mlp.", "mlp.")

    def tp_sizes(self, te: bool) -> dict[str, int]:
        return {"MLP columns": self.block.ffn}


def mlp_params(mlp: Mlp, module: str, logical: str) -> list[Param]:
    halves = whole(f"{logical}gate", mlp.ffn, "_w"), whole(f"{logical}up", mlp.ffn, "_v")  # apart as singleton shards
    sections = halves if "gate" in mlp.inputs else [whole(f"{logical}up", mlp.ffn)]
    return [
        *column_parallel(f"{module}linear_fc1", sections, mlp.hidden, mlp.mlp_bias),
        *row_parallel(f"{module}linear_fc2", f"{logical}down", (mlp.hidden, mlp.ffn), mlp.mlp_bias),
    ]
