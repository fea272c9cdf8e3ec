"""Vision towers, and the logical tensors that follow from them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

Shapes = Iterator[tuple[str, tuple[int, ...]]]


@dataclass(frozen=True)
class Vit:
    """An InternViT, which Megatron holds as its own layers and cuts by TP."""

    layers: int
    hidden: int
    heads: int
    ffn: int
    image: tuple[int, int]
    patch: tuple[int, int]
    channels: int
    qkv_bias: bool
    qk_norm: bool  # over all heads together
    norm_bias: bool  # LayerNorm, not RMSNorm
    norm_eps: float
    activation: str
    projector: tuple[int, int] | None = None  # its input and output widths

    @property
    def positions(self) -> int:
        return 1 + (self.image[0] // self.patch[0]) * (self.image[1] // self.patch[1])

    def tensors(self) -> Shapes:
        yield "vision.class_token", (1, 1, self.hidden)
        yield "vision.positions", (self.positions, self.hidden)
        yield from _with_bias("vision.patch", (self.hidden, self.channels, *self.patch))
        for layer in range(self.layers):
            yield from ((f"vision.layers.{layer}.{name}", shape) for name, shape in self.layer_tensors())
        if self.projector:
            wide, out = self.projector
            yield from _with_bias("projector.norm", (wide,))
            yield from _with_bias("projector.up", (out, wide))
            yield from _with_bias("projector.down", (out, out))

    def layer_tensors(self) -> Shapes:
        vector = (self.hidden,)
        for block in ("attn", "mlp"):
            yield from _with_bias(f"{block}_norm", vector, self.norm_bias)
            yield f"{block}_scale", vector
        for x in "qkv":
            yield from _with_bias(f"attn.{x}", (self.hidden, self.hidden), self.qkv_bias)
        if self.qk_norm:
            yield "attn.q_norm", vector
            yield "attn.k_norm", vector
        yield from _with_bias("attn.out", (self.hidden, self.hidden))
        yield from _with_bias("mlp.up", (self.ffn, self.hidden))
        yield from _with_bias("mlp.down", (self.hidden, self.ffn))


@dataclass(frozen=True)
class WholeTower:
    """A tower that every format keeps as Hugging Face does, whole on each rank."""

    shapes: tuple[tuple[str, tuple[int, ...]], ...]  # by name within the tower
    heads: int = field(default=0, repr=False)  # for a loader that cuts it after all
    buffers: tuple[str, ...] = field(default=(), repr=False)  # by logical name

    def tensors(self) -> Shapes:
        return ((f"vision.{name}", shape) for name, shape in self.shapes)


def _with_bias(name: str, shape: tuple[int, ...], bias: bool = True) -> Shapes:
    yield name, shape
    if bias:
        yield f"{name}.bias", shape[:1]
