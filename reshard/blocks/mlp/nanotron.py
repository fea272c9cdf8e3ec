"""How nanotron holds a gated MLP."""

from reshard.blocks.mlp import Mlp
from reshard.sharding import Param, plain, whole


def params(mlp: Mlp, interleaved: bool, module: str = "mlp.", logical: str = "mlp.") -> list[Param]:
    """Its parameters. `module` comes before their names, and `logical` before those of their tensors."""
    halves = (whole(f"{logical}gate", mlp.ffn), whole(f"{logical}up", mlp.ffn))
    return [
        Param(f"{module}gate_up_proj.weight", halves, (mlp.hidden,), "column"),
        plain(f"{module}down_proj.weight", f"{logical}down", (mlp.hidden, mlp.ffn), "row"),
    ]
