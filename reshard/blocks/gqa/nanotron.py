"""How nanotron holds grouped-query attention."""

from reshard.blocks.gqa import Gqa
from reshard.pieces import Strip
from reshard.sharding import Param, Section, plain, whole


def params(gqa: Gqa, interleaved: bool) -> list[Param]:
    """Its parameters. With `interleaved`, the rows of a head's two halves alternate, for RoPE."""
    key_rows = gqa.kv_heads * gqa.head_dim
    if interleaved:
        queries = _alternating("attn.q", gqa.query_rows, gqa.head_dim)
        keys = _alternating("attn.k", key_rows, gqa.head_dim)
    else:
        queries = whole("attn.q", gqa.query_rows)
        keys = whole("attn.k", key_rows)
    qkv = Param("attn.qkv_proj.weight", (queries, keys, whole("attn.v", key_rows)), (gqa.hidden,), "column")
    parameters = [qkv]
    if gqa.qkv_bias:
        parameters.append(Param("attn.qkv_proj.bias", qkv.suffixed(".bias").sections, (), "column"))
    parameters.append(plain("attn.o_proj.weight", "attn.out", (gqa.hidden, gqa.query_rows), "row"))
    return parameters


def _alternating(tensor: str, rows: int, head_dim: int) -> Section:
    """Each head's first half in its even rows, and its second half in its odd ones."""
    half = head_dim // 2
    strips = []
    for head in range(0, rows, head_dim):
        strips.append(Strip(tensor, head, half, head, 2))
        strips.append(Strip(tensor, head + half, half, head + 1, 2))
    return Section(rows, tuple(strips))
