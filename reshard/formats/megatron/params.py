"""How Megatron stores each block: its parameters, what is fused in them, and how TP cuts them."""

import functools
from dataclasses import dataclass

from reshard.model import Arch, Shape, matrix
from reshard.pieces import PADDING, Box, Piece, Strip, place

ROWS, COLUMNS = 0, 1
EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"
FINAL_NORM = "decoder.final_layernorm.weight"


@dataclass(frozen=True, eq=False)
class Param:
    """A parameter of one layer or one expert, whole. Its strips name logical tensors relative to that."""

    name: str  # under the Transformer Engine spec
    shape: Shape
    strips: tuple[Strip, ...]
    axis: int | None = None  # the one that TP cuts
    gated: bool = False  # each rank holds its share of the gate, then its share of up
    local: str = ""  # the name in a local-spec rank file, where it differs
    local_dist: str = ""  # the name in a local-spec torch_dist checkpoint, where it differs
    local_split: bool = False  # whole on each rank under Transformer Engine, but cut by rows under the local spec
    columns: int | None = None  # how many are real, where the rest are padding

    @property
    def names(self) -> set[str]:
        return {self.name, self.local, self.local_dist} - {""}

    def module(self, te: bool) -> str | None:
        """The module that saves an _extra_state beside this parameter, if any."""
        module, _, leaf = self.name.rpartition(".")
        last = module.rpartition(".")[2]
        stateful = last.startswith("linear_") or last == "eh_proj" or (te and last.endswith("norm"))
        return module if leaf == "weight" and stateful and not module.startswith("visual.") else None

    def windows(self, rank: int, ranks: int, axis: int | None) -> list[Box]:
        """What one rank holds, in the order that it stacks them."""
        rows, columns = matrix(self.shape)
        if axis == COLUMNS:
            return [Box(0, rows, rank * columns // ranks, (rank + 1) * columns // ranks)]
        if axis is None:
            rank, ranks = 0, 1
        run = rows // 2 if self.gated else rows
        return [Box(at + rank * run // ranks, at + (rank + 1) * run // ranks, 0, columns) for at in range(0, rows, run)]

    def shard_shape(self, ranks: int, axis: int | None) -> Shape:
        return tuple(size // ranks if i == axis else size for i, size in enumerate(self.shape))

    def pieces(self, prefix: str, windows: list[Box], offset: int = 0, transposed: bool = False) -> list[Piece]:
        """The pieces of an array that stacks these windows, for the layer or expert with this logical prefix."""
        return [
            Piece(name and prefix + name, box, offset + at, row_step, column_step)
            for name, box, at, row_step, column_step in _geometry(self, tuple(windows), transposed)
        ]


@functools.lru_cache(8192)
def _geometry(param: Param, windows: tuple[Box, ...], transposed: bool) -> list[Piece]:
    rows, columns = sum(window.shape[0] for window in windows), windows[0].shape[1]
    steps = (1, rows) if transposed else (columns, 1)
    pieces, row = [], 0
    for window in windows:
        pieces += place(param.strips, window, row * steps[0], steps)
        row += window.shape[0]
    if param.columns is None:
        return pieces
    height, width = matrix(param.shape)
    sides = ((Box(0, height, 0, param.columns), None), (Box(0, height, param.columns, width), PADDING))
    return [
        piece.part(box)._replace(tensor=piece.tensor if name is None else name)
        for side, name in sides
        for piece in pieces
        if (box := piece.box.overlap(side))
    ]


def plain(
    name: str, tensor: str, shape: Shape, axis: int | None = None, local: str = "", local_dist: str = ""
) -> Param:
    return Param(name, shape, (Strip(tensor, 0, shape[0], 0),), axis, local=local, local_dist=local_dist)


def vocabulary(name: str, arch: Arch, rows: int) -> Param:
    """The embedding or the output layer, with padding up to this many rows."""
    if name == OUTPUT and arch.labels:
        return plain(name, "head", (arch.labels, arch.hidden))
    tensor = "embed" if name == EMBEDDING or arch.tied else "head"
    strips = (Strip(tensor, 0, arch.vocab, 0), Strip(PADDING, 0, max(rows - arch.vocab, 0), arch.vocab))
    return Param(name, (rows, arch.hidden), strips, ROWS)


class Params:
    """The parameters of one architecture."""

    def __init__(self, arch: Arch) -> None:
        self.arch = arch
        self.final_norm = plain(FINAL_NORM, "norm", (arch.hidden,))
        self.expert = _gated_mlp("", "", arch.expert_ffn, arch) if arch.moe_layers else []
        self.mtp = [
            plain("enorm.weight", "mtp.embed_norm", (arch.hidden,)),
            plain("hnorm.weight", "mtp.hidden_norm", (arch.hidden,)),
            plain("eh_proj.weight", "mtp.proj", (arch.hidden, 2 * arch.hidden), ROWS),
            plain("final_layernorm.weight", "mtp.norm", (arch.hidden,)),
        ]
        attention = _latent_attention(arch) if arch.kv_rank else _grouped_attention(arch) if arch.layers else []
        self._layers = {False: attention + _dense(arch), True: attention + _moe(arch)}

    def layer(self, layer: int) -> list[Param]:
        """A layer's parameters, apart from its routed experts'."""
        return self._layers[self.arch.is_moe(layer)]

    def routed(self, layer: int, count: int, fused: bool) -> list[tuple[int, Param]]:
        """The parameters of `count` experts, in the order of the model's release, so that reads either way are long."""
        experts = range(count if self.arch.is_moe(layer) else 0)
        if fused:
            return [(expert, param) for param in self.expert for expert in experts]
        return [(expert, param) for expert in experts for param in self.expert]


def stored_encodings(arch: Arch) -> dict[str, str]:
    """The logical tensors that Megatron stores in an encoding, each with that one's name."""
    return {}


def _row_parallel(module: str, tensor: str, shape: Shape, bias: bool) -> list[Param]:
    weight = plain(f"{module}.weight", tensor, shape, COLUMNS)
    return [weight, plain(f"{module}.bias", f"{tensor}.bias", shape[:1])] if bias else [weight]


def _leaves(arch: Arch, bias: bool) -> list[tuple[str, str, Shape]]:
    """For a column-parallel layer's weight and bias: the leaf, the logical suffix, and the shape after the rows."""
    return [("weight", "", (arch.hidden,)), ("bias", ".bias", ())][: 1 + bias]


def _grouped_attention(arch: Arch) -> list[Param]:
    size, queries = arch.head_dim, arch.heads // arch.kv_heads * arch.head_dim
    params = [
        plain(
            "self_attention.linear_qkv.layer_norm_weight", "attn_norm", (arch.hidden,), local="input_layernorm.weight"
        )
    ]
    for leaf, suffix, rest in _leaves(arch, arch.qkv_bias):
        strips = tuple(
            Strip(f"attn.{name}{suffix}", group * rows, rows, group * (queries + 2 * size) + at)
            for group in range(arch.kv_heads)
            for name, rows, at in (("q", queries, 0), ("k", size, queries), ("v", size, queries + size))
        )
        shape = (arch.kv_heads * (queries + 2 * size), *rest)
        params.append(Param(f"self_attention.linear_qkv.{leaf}", shape, strips, ROWS))
    params += _row_parallel("self_attention.linear_proj", "attn.out", (arch.hidden, arch.heads * size), arch.out_bias)
    if arch.qk_norm:
        params += [plain(f"self_attention.{x}_layernorm.weight", f"attn.{x}_norm", (size,)) for x in "qk"]
    if arch.sinks:
        params.append(plain("self_attention.core_attention.softmax_offset", "attn.sinks", (arch.heads,), ROWS))
    return params


def _latent_attention(arch: Arch) -> list[Param]:
    queries = arch.heads * (arch.head_dim + arch.rope_dim)
    params = [plain("input_layernorm.weight", "attn_norm", (arch.hidden,))]
    if arch.q_rank:
        params += _bottleneck("q", arch.q_rank, arch.q_rank, queries, arch)
    else:
        params.append(plain("self_attention.linear_q_proj.weight", "attn.q", (queries, arch.hidden), ROWS))
    keys_and_values = arch.heads * (arch.head_dim + arch.v_dim)
    params += _bottleneck("kv", arch.kv_rank + arch.rope_dim, arch.kv_rank, keys_and_values, arch)
    return params + _row_parallel(
        "self_attention.linear_proj", "attn.out", (arch.hidden, arch.heads * arch.v_dim), False
    )


def _bottleneck(x: str, down: int, rank: int, up: int, arch: Arch) -> list[Param]:
    module, norm = f"self_attention.linear_{x}", f"self_attention.{x}_layernorm.weight"
    return [
        Param(
            f"{module}_down_proj.weight", (down, arch.hidden), (Strip(f"attn.{x}_down", 0, down, 0),), local_split=True
        ),
        plain(f"{module}_up_proj.layer_norm_weight", f"attn.{x}_down_norm", (rank,), local=norm, local_dist=norm),
        plain(f"{module}_up_proj.weight", f"attn.{x}_up", (up, rank), ROWS),
    ]


def _gated_mlp(module: str, block: str, width: int, arch: Arch) -> list[Param]:
    params = []
    for leaf, suffix, rest in _leaves(arch, arch.mlp_bias):
        strips = (Strip(f"{block}gate{suffix}", 0, width, 0), Strip(f"{block}up{suffix}", 0, width, width))
        params.append(Param(f"{module}linear_fc1.{leaf}", (2 * width, *rest), strips, ROWS, gated=True))
    return params + _row_parallel(f"{module}linear_fc2", f"{block}down", (arch.hidden, width), arch.mlp_bias)


# In torch_dist, the local spec gives this norm its fused name on every layer, but not under latent attention.
_FUSED_NORM, _OWN_NORM = "mlp.linear_fc1.layer_norm_weight", "pre_mlp_layernorm.weight"


def _dense(arch: Arch) -> list[Param]:
    norm = plain(_FUSED_NORM, "mlp_norm", (arch.hidden,), local=_OWN_NORM, local_dist=_OWN_NORM if arch.kv_rank else "")
    return [norm, *_gated_mlp("mlp.", "mlp.", arch.ffn, arch)]


def _moe(arch: Arch) -> list[Param]:
    params = [
        plain(_OWN_NORM, "mlp_norm", (arch.hidden,), local_dist="" if arch.kv_rank else _FUSED_NORM),
        plain("mlp.router.weight", "router", (arch.experts, arch.hidden)),
    ]
    if arch.router_bias:
        params.append(plain("mlp.router.bias", "router.bias", (arch.experts,)))
    if arch.score_bias:
        params.append(plain("mlp.router.expert_bias", "router.score_bias", (arch.experts,)))
    if arch.shared_ffn:
        params += _gated_mlp("mlp.shared_experts.", "shared.", arch.shared_ffn, arch)
    if arch.shared_gate:
        params.append(plain("mlp.shared_experts.gate_weight", "shared.weighting", (1, arch.hidden)))
    return params
