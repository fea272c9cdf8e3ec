"""How nanotron holds norms."""

from reshard.blocks.norm import Norm
from reshard.sharding import Param, plain

_MODULES = {"attn_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}


def params(norm: Norm, interleaved: bool) -> list[Param]:
    return [plain(f"{_MODULES[norm.name]}.weight", norm.name, (norm.hidden,))]
