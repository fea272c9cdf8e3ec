"""Qwen3-VL's tower as Megatron Bridge builds it."""

from reshard.blocks.parameters import column_parallel
from reshard.formats.megatron.towers.base import VIT, Cut, biased
from reshard.sharding import Rows, joined, plain
from reshard.vision import WholeTower


def cut(tower: WholeTower) -> Cut:
    shapes = dict(tower.shapes)
    (ffn, hidden) = shapes["blocks.0.mlp.linear_fc1.weight"]
    (out, merged) = shapes["merger.linear_fc2.weight"]
    single = [plain(VIT + name, f"vision.{name}", shape) for name, shape in tower.shapes if "_embed." in name]
    single += biased(f"{VIT}merger.patch_norm.", "vision.merger.norm", (hidden,))
    single += biased(f"{VIT}merger.linear_fc1.", "vision.merger.linear_fc1", (merged, merged), "column")
    single += biased(f"{VIT}merger.linear_fc2.", "vision.merger.linear_fc2", (out, merged), "row")
    size = hidden // tower.heads
    qkv = joined(Rows("attn.qkv", x * hidden + head * size, size) for head in range(tower.heads) for x in range(3))
    per_layer = [
        *biased("self_attention.linear_proj.", "attn.proj", (hidden, hidden), "row"),
        *biased("self_attention.linear_qkv.layer_norm_", "norm1", (hidden,)),
        *column_parallel("self_attention.linear_qkv", [qkv], hidden, bias=True),
        *biased("mlp.linear_fc1.layer_norm_", "norm2", (hidden,)),
        *biased("mlp.linear_fc1.", "mlp.linear_fc1", (ffn, hidden), "column"),
        *biased("mlp.linear_fc2.", "mlp.linear_fc2", (hidden, ffn), "row"),
    ]
    # A whole tower's logical names are its keys, which end in .weight.
    single, per_layer = (
        [p if p.strips[0].tensor.endswith((".bias", ".weight")) else p.suffixed(".weight") for p in params]
        for params in (single, per_layer)
    )
    sizes = {"tower's heads": tower.heads, "tower's MLP columns": ffn, "merger's columns": merged}
    return Cut(single, per_layer, sum(name.endswith(".qkv.weight") for name in shapes), "vision.blocks.{}.", sizes)
