"""What the two Megatron formats share: the weights that a chunk asks for, and the names that they may have."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from reshard.forward import modules
from reshard.forward.mcore.model import weights
from reshard.forward.records import Precision, Survey
from reshard.forward.runner import LoadError, place
from reshard.forward.tensors import Tensor, oddity

_EXPERT = re.compile(r"mlp\.experts\.(?:local_experts\.(\d+)\.(linear_fc\d\.\w+)|(linear_fc\d\.[a-z]+)(\d+))")

Complain = Callable[[str], None]


class Weight(NamedTuple):
    chunk: int
    name: str  # in the chunk's state dict
    leaf: str  # the name below its layer, or below its expert
    layer: int | None  # counted over the whole model, as is the expert
    expert: int | None
    empty: Tensor
    sharding: modules.Sharding

    def __str__(self) -> str:
        place = "" if self.layer is None else f"decoder.layers.{self.layer}."
        return place + ("" if self.expert is None else f"mlp.experts.{self.expert}.") + self.leaf


class Source(ABC):
    """A checkpoint's files, as one rank reads them."""

    precision: Precision

    @abstractmethod
    def suits_engine(self) -> bool:
        """Whether it was saved for the Transformer Engine spec."""

    @abstractmethod
    def survey(self, chunks: list[Any], wanted: list[Weight], survey: Survey) -> None:
        """Find each weight, and add to the survey what is missing, misshapen or left over."""

    @abstractmethod
    def fill(self, weight: Weight, out: Tensor, complain: Complain) -> None: ...

    def load(self, chunks: list[Any]) -> bool:
        """Load the chunks with Megatron's own loader. False where it has none that could be used."""
        return False


def list_weights(chunks: list[Any], classifier: bool) -> list[Weight]:
    listed = []
    for index, chunk in enumerate(chunks):
        kinds = [modules.children(layer, "megatron") for layer in chunk.decoder.layers]
        for name, empty in weights(chunk).items():
            leaf, number, expert = name, None, None
            if found := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", name):
                layer, children, leaf = chunk.decoder.layers[int(found[1])], kinds[int(found[1])], found[2]
                number = layer.layer_number - 1
                if found := _EXPERT.fullmatch(leaf):
                    expert, leaf = layer.mlp.local_expert_indices[int(found[1] or found[4])], found[2] or found[3]
                sharding = modules.sharding("mlp.experts." * (expert is not None) + leaf, children)
            else:
                sharding = modules.REPLICATED if classifier and name == modules.HEAD else modules.sharding(name)
            listed.append(Weight(index, name, leaf, number, expert, empty, sharding))
    return listed


def load_chunks(source: Source, chunks: list[Any], wanted: list[Weight], device: Any) -> None:
    """Give the chunks all of their weights, or raise LoadError."""
    tensors = [torch.full_like(weight.empty, torch.nan, device=device) for weight in wanted]
    for weight, tensor in zip(wanted, tensors, strict=True):
        place(chunks[weight.chunk], weight.name, tensor)
    faults: list[str] = []
    if not source.load(chunks):
        for weight, tensor in zip(wanted, tensors, strict=True):
            source.fill(weight, tensor, faults.append)
    for weight, tensor in zip(wanted, tensors, strict=True):
        if oddity(tensor) == "not finite":
            faults.append(f"{str(weight)!r} holds NaN or infinity after the load: it is stored so, or in part only.")
    if faults:
        raise LoadError(faults[0])


def spellings(name: str) -> list[str]:
    """The name, and for a norm its name in the other layer spec."""
    for pair in modules.FUSED_NORMS.items():
        for ours, theirs in (pair, pair[::-1]):
            if name.endswith(f".{ours}"):
                return [name, name.removesuffix(ours) + theirs]
    return [name]
