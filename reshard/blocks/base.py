"""What a block is."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from reshard.pieces import Shape


class Weight(NamedTuple):
    """A logical tensor, as its block describes it."""

    name: str
    shape: Shape
    quantisable: bool = False  # whether quantised releases quantise it
    keeps_precision: bool = False  # whether a cast must not round it
    buffer: bool = False  # not counted as a parameter
    integer: bool = False
    norm: bool = False  # of the kind that the model has throughout: with a bias or not, zero-centred or not
    verbatim: bool = False  # copied as it is stored, whatever its type
    # Only Megatron holds such a tensor. A source that lacks it gives this value, or this tensor of the same layer.
    start: float | str | None = None
    fused: tuple[str, ...] = ()  # the last names of the matrices in its module that serving engines join, in order
    ragged: bool = False  # the last of those, where it need not end on a block
    shares: str = ""  # Megatron has no such tensor, and uses this one of the model in its place
    spare_of: str = ""  # the model reads this tensor in its place. Hugging Face files that lack it give a copy of that


@dataclass(frozen=True)
class Block(ABC):
    """A part of a layer.

    A field with no default is Arch's field of that name. A family sets the others as "folder.field".
    """

    title: ClassVar[str]  # for messages
    replaces_final_norm: ClassVar[bool] = False
    spans_layers: ClassVar[bool] = False  # it ties the layers to each other, so that --layers cannot leave one out
    # For --layers. A tuple of whole numbers is a set of layers, unless it is named here.
    BY_LAYER: ClassVar[tuple[str, ...]] = ()  # fields with a value for each layer
    FIRST_LAYERS: ClassVar[tuple[str, ...]] = ()  # counts of layers from the first
    FOLLOWERS: ClassVar[tuple[str, ...]] = ()  # sets of layers that need one before them
    hidden: int

    @abstractmethod
    def weights(self) -> Iterator[Weight]:
        """Its logical tensors in a layer, in the order that they are used."""

    def model_weights(self) -> Iterator[Weight]:
        """The tensors that the model has once, after its last layer. A family names them by their whole keys."""
        return iter(())

    def join(self, number: int, layer: "Layer") -> "Layer":
        """The layer of this number once the block has its place there. The usual four have theirs already."""
        return layer


Layer = tuple[Block, ...]


def linear(
    name: str,
    rows: int,
    columns: int,
    bias: bool = False,
    quantisable: bool = True,
    fused: tuple[str, ...] = (),
    ragged: bool = False,
) -> Iterator[Weight]:
    """A linear layer's matrix, and its bias if it has one."""
    yield Weight(name, (rows, columns), quantisable=quantisable and rows > 1, fused=fused, ragged=ragged)
    if bias:
        yield Weight(f"{name}.bias", (rows,))


def norm(name: str, size: int) -> Weight:
    return Weight(name, (size,), norm=True)


def table(name: str, *shape: int) -> Weight:
    """A buffer of whole numbers."""
    return Weight(name, shape, keeps_precision=True, buffer=True, integer=True)


def after(layer: Layer, kind: type[Block] | tuple[type[Block], ...], added: Block) -> Layer:
    """The layer with a block added after each of this kind."""
    blocks = []
    for block in layer:
        blocks.append(block)
        if isinstance(block, kind):
            blocks.append(added)
    return tuple(blocks)
