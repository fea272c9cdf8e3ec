"""A tower as the check sees it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from reshard.forward.modules.axes import REPLICATED, Sharding
from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.image import Image


class Network(ABC):
    """A tower and its projector, with their weights on the meta device."""

    module: Any  # holds both
    blocks: Sequence[Any]
    width: int  # of the blocks
    image: Image  # the one that it is run on
    parts: tuple[str, str, str, str]  # a block's first norm, attention, second norm and MLP
    block_input = "hidden_states"  # its name, where it is passed by keyword
    returns_tuple = False  # a block gives its hidden states as the first of a tuple
    adds_bias = False  # as Megatron does, parts return (values, bias)
    # In order, the blocks whose outputs also go to the first language layers, and the module that projects each.
    deepstack: Mapping[int, Any] = {}
    unexercised: Sequence[str] = ()  # where it does not compute what its loader does

    @abstractmethod
    def see(self) -> list[Tensor]:
        """The image's features, then those of each deepstack block. Each has a row for each token."""

    def stored_name(self, name: str) -> str:
        """A weight's name in a checkpoint. Weights that share one are stored one above the other."""
        return name

    def from_stored(self, name: str, rows: Tensor) -> Tensor:
        """A weight, from its rows of the stored tensor."""
        return rows

    def sharding(self, name: str) -> Sharding:
        """How TP cuts a stored tensor."""
        return REPLICATED

    def is_padding(self, name: str) -> bool:
        """Whether this rank's share of the weight is all dummy heads, and so rightly zero."""
        return False
