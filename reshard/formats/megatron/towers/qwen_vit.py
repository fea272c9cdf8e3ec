"""Qwen3-VL's tower as Megatron Bridge builds it."""

import re

from reshard.blocks.parameters import column_parallel
from reshard.formats.megatron.towers.base import VIT, Cut, TowerParam, biased
from reshard.sharding import Param, Rows, joined, plain
from reshard.vision import WholeTower

_DEEPSTACK = re.compile(re.escape(VIT) + r"decoder\.deepstack_merger_list\.(?:(?P<number>\d{1,6})\.)?(?P<name>.+)")


def has_form(tower: WholeTower) -> bool:
    """Whether a tower is of this kind."""
    return {"blocks.0.mlp.linear_fc1.weight", "merger.linear_fc2.weight"} <= dict(tower.shapes).keys()


def deepstack_matrix(tower: WholeTower, key: str) -> TowerParam | None:
    """The matrix of a deepstack merger that has this key, if any. A key with no number stacks those of all."""
    match = _DEEPSTACK.fullmatch(key)
    if match is None:
        return None
    name = match["name"]
    shapes = [
        shape for weight, shape in tower.shapes if weight.startswith("deepstack_") and weight.endswith(f".{name}")
    ]
    number = int(match["number"] or 0)
    if number >= len(shapes) or len(shapes[0]) != 2:
        return None
    param = plain(name, name, shapes[0])
    prefix = "vision.deepstack_merger_list.{}."
    if match["number"] is None:
        return TowerParam(param, prefix, (len(shapes),))
    return TowerParam(param, prefix.format(number))


def cut(tower: WholeTower) -> Cut:
    shapes = dict(tower.shapes)
    ffn, hidden = shapes["blocks.0.mlp.linear_fc1.weight"]
    out, merged = shapes["merger.linear_fc2.weight"]
    single = [plain(VIT + name, f"vision.{name}", shape) for name, shape in tower.shapes if "_embed." in name]
    single += biased(f"{VIT}merger.patch_norm.", "vision.merger.norm", (hidden,))
    single += biased(f"{VIT}merger.linear_fc1.", "vision.merger.linear_fc1", (merged, merged), "column")
    single += biased(f"{VIT}merger.linear_fc2.", "vision.merger.linear_fc2", (out, merged), "row")
    size = hidden // tower.heads
    qkv = joined(
        Rows("attn.qkv", part * hidden + head * size, size) for head in range(tower.heads) for part in range(3)
    )
    per_layer = [
        *biased("self_attention.linear_proj.", "attn.proj", (hidden, hidden), "row"),
        *biased("self_attention.linear_qkv.layer_norm_", "norm1", (hidden,)),
        *column_parallel("self_attention.linear_qkv", [qkv], hidden, bias=True),
        *biased("mlp.linear_fc1.layer_norm_", "norm2", (hidden,)),
        *biased("mlp.linear_fc1.", "mlp.linear_fc1", (ffn, hidden), "column"),
        *biased("mlp.linear_fc2.", "mlp.linear_fc2", (hidden, ffn), "row"),
    ]
    sizes = {"tower's heads": tower.heads, "tower's MLP columns": ffn, "merger's columns": merged}
    layers = len([name for name in shapes if name.endswith(".qkv.weight")])
    return Cut(_named_by_key(single), _named_by_key(per_layer), layers, "vision.blocks.{}.", sizes)


def _named_by_key(params: list[Param]) -> list[Param]:
    """A whole tower's logical names are its keys, which end in .weight or .bias."""
    named = []
    for param in params:
        has_ending = param.strips[0].tensor.endswith((".bias", ".weight"))
        named.append(param if has_ending else param.suffixed(".weight"))
    return named
