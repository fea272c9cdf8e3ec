"""How Megatron holds an MLP."""

from reshard.blocks.megatron import HybridRole, InputNorm, MegatronBlock, ModuleNames, undivided
from reshard.blocks.mlp import Mlp
from reshard.blocks.parameters import column_parallel, row_parallel
from reshard.sharding import Param, whole


class MegatronMlp(MegatronBlock[Mlp]):
    MODULES = ModuleNames(
        registered=("mlp.linear_fc1.", "mlp.linear_fc2."),
        input_norm=InputNorm(te="mlp.linear_fc1.layer_norm_weight", local="pre_mlp_layernorm.weight"),
    )
    HYBRID = HybridRole("-")

    def params(self) -> list[Param]:
        return mlp_params(self.block, "mlp.", "mlp.")

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"MLP columns": self.block.ffn})


def mlp_params(mlp: Mlp, module: str, logical: str) -> list[Param]:
    """An MLP's parameters. `module` comes before their names, and `logical` before those of their tensors."""
    if "gate" in mlp.inputs:  # the suffixes are for singleton shards, which keep the halves apart
        sections = [whole(f"{logical}gate", mlp.ffn, "_w"), whole(f"{logical}up", mlp.ffn, "_v")]
    else:
        sections = [whole(f"{logical}up", mlp.ffn)]
    return [
        *column_parallel(f"{module}linear_fc1", sections, mlp.hidden, mlp.mlp_bias),
        *row_parallel(f"{module}linear_fc2", f"{logical}down", (mlp.hidden, mlp.ffn), mlp.mlp_bias),
    ]


MEGATRON = MegatronMlp
