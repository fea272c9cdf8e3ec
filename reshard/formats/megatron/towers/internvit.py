"""InternViT and its projector. Zero heads are added until TP divides them."""

import dataclasses
from collections.abc import Mapping

from reshard.blocks.parameters import column_parallel
from reshard.formats.megatron.towers.base import QKV, VIT, Cut, biased
from reshard.model import Arch, Shape
from reshard.pieces import PADDING
from reshard.sharding import Param, Rows, joined, padded, plain
from reshard.vision import Vit

PROJECTOR = "vision_projection.encoder."
MAX_HEADS = 4096  # so that a damaged shape cannot cost much


def cut(vit: Vit, tp: int, heads: int) -> Cut:
    """The tower at this TP, with at least this many heads."""
    projector_columns = vit.projector[1] if vit.projector else 0
    sizes = {"tower's MLP columns": vit.ffn, "projector's columns": projector_columns}
    heads = max(heads, vit.heads + -vit.heads % tp)
    return Cut(_ends(vit), _layer(vit, heads), vit.layers, "vision.layers.{}.", sizes)


def stored_heads(arch: Arch, shapes: Mapping[str, Shape], tp: int = 1) -> int:
    """The heads of a saved tower, dummy ones included. `tp` is 1 where the shapes are global."""
    vit = arch.vision
    qkv = next((shape for key, shape in shapes.items() if key.endswith(QKV) and len(shape) > 1), None)
    if qkv is None or not isinstance(vit, Vit):
        return 0
    rows_per_head = 3 * vit.hidden // vit.heads
    return min(qkv[-2] * tp // rows_per_head, MAX_HEADS)


def _ends(vit: Vit) -> list[Param]:
    params = [
        plain(f"{VIT}class_token", "vision.class_token", (1, 1, vit.hidden)),
        plain(f"{VIT}position_embeddings.weight", "vision.positions", (vit.positions, vit.hidden)),
        *biased(f"{VIT}conv1.", "vision.patch", (vit.hidden, vit.channels, *vit.patch)),
    ]
    if vit.projector:
        wide, out = vit.projector
        params += biased(f"{PROJECTOR}linear_fc1.layer_norm_", "projector.norm", (wide,))
        params += biased(f"{PROJECTOR}linear_fc1.", "projector.up", (out, wide), "column")
        params += biased(f"{PROJECTOR}linear_fc2.", "projector.down", (out, out), "row")
    return params


def _layer(vit: Vit, heads: int) -> list[Param]:
    size = vit.hidden // vit.heads
    vector = (vit.hidden,)
    width = heads * size
    spare = (heads - vit.heads) * size
    params = [plain("ls1", "attn_scale", vector), plain("ls2", "mlp_scale", vector)]
    params += biased("input_layernorm.", "attn_norm", vector, bias=vit.norm_bias)
    real = [Rows(f"attn.{x}", head * size, size) for head in range(vit.heads) for x in "qkv"]
    qkv = joined([*real, Rows(PADDING, 0, 3 * spare)])
    params += column_parallel("self_attention.linear_qkv", [qkv], vit.hidden, vit.qkv_bias)
    if vit.qk_norm:
        for x in "qk":
            rows = (padded(f"attn.{x}_norm", vit.hidden, width),)
            params.append(Param(f"self_attention.{x}_layernorm.weight", rows, (), "column", extra_state="te"))
    out, bias = biased("self_attention.linear_proj.", "attn.out", (vit.hidden, width), "row")
    params += [dataclasses.replace(out, real_columns=vit.hidden), bias]
    params += biased("pre_mlp_layernorm.", "mlp_norm", vector, bias=vit.norm_bias)
    params += biased("mlp.linear_fc1.", "mlp.up", (vit.ffn, vit.hidden), "column")
    return params + biased("mlp.linear_fc2.", "mlp.down", (vit.hidden, vit.ffn), "row")


def guess_vit(shapes: Mapping[str, Shape], tp: int) -> Arch | None:
    """The architecture of a tower saved with none, if it has the form of one of the two that Megatron builds."""

    def shape(ending: str) -> Shape:
        return next((shape for key, shape in shapes.items() if key.endswith(ending)), ())

    conv = shape("conv1.weight")
    positions = shape("position_embeddings.weight")
    up = shape("mlp.linear_fc1.weight")
    if len(conv) != 4 or len(positions) != 2 or len(up) < 2 or not all(conv + positions + up):
        return None
    hidden, channels, patch_height, patch_width = conv
    stacked = len(up) == 3
    layers = up[0] if stacked else len([key for key in shapes if key.endswith(".ls1")])
    qk_norm = bool(shape("q_layernorm.weight"))
    side = round((positions[0] - 1) ** 0.5)
    heads = 25 if qk_norm else 16  # Megatron's norm across heads has the 25 built in
    if hidden % heads or not (qk_norm or hidden == 1024):
        return None
    vit = Vit(
        layers=layers,
        hidden=hidden,
        heads=heads,
        ffn=up[-2] * tp,
        image=(side * patch_height, side * patch_width),
        patch=(patch_height, patch_width),
        channels=channels,
        qkv_bias=bool(shape("linear_qkv.bias")),
        qk_norm=qk_norm,
        norm_bias=bool(shape("input_layernorm.bias")),
        norm_eps=1e-6,
        activation="gelu",
    )
    return Arch(0, 0, 0, 0, 0, 0, 0, 0, vision=vit)
