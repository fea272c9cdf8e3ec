"""How nanotron holds grouped-query attention."""

from reshard.blocks.gqa import Gqa
from reshard.pieces import Strip
from reshard.sharding import Param, Section, plain, whole


def params(gqa: Gqa, interleaved: bool) -> list[Param]:
    """With `interleaved`, the rows of a head's two halves alternate, for RoPE."""
    size = gqa.head_dim
    half = gqa.head_dim // 2

    def rotated(tensor: str, rows: int) -> Section:
        strips = (Strip(tensor, at + i * half, half, at + i, 2) for at in range(0, rows, size) for i in (0, 1))
        return Section(rows, tuple(strips)) if interleaved else whole(tensor, rows)

    sections = rotated("attn.q", gqa.query_rows), rotated("attn.k", gqa.kv_heads * size)
    qkv = Param("attn.qkv_proj.weight", (*sections, whole("attn.v", gqa.kv_heads * size)), (gqa.hidden,), "column")
    bias = Param("attn.qkv_proj.bias", qkv.suffixed(".bias").sections, (), "column")
    return [qkv, *[bias] * gqa.qkv_bias, plain("attn.o_proj.weight", "attn.out", (gqa.hidden, gqa.query_rows), "row")]
