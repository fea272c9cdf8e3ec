"""What the two Megatron formats share: the weights that a chunk asks for, and the names that they may have."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from reshard.forward import modules
from reshard.forward.rank.mcore import hybrid
from reshard.forward.rank.mcore.model import weights
from reshard.forward.rank.runner import LoadError, place
from reshard.forward.rank.tensors import Tensor, oddity
from reshard.forward.records import Precision, Survey

_EXPERT = re.compile(
    r"(?:inner_layer\.)?mlp\.experts\.(?:local_experts\.(\d+)\.(linear_fc\d\.\w+)|(linear_fc\d\.[a-z]+)(\d+))"
)

_IN_MTP = re.compile(r"mtp\.layers\.(\d+)\.(?:transformer|mtp_model)_layer(?:\.layers\.\d+)?")
Complain = Callable[[str], None]


class Weight(NamedTuple):
    chunk: int
    name: str  # in the chunk's state dict
    leaf: str  # the name below its layer, or below its expert
    layer: int | None  # counted over the whole model, as is the expert
    expert: int | None
    empty: Tensor
    sharding: modules.Sharding
    path: str = ""  # of its layer in the chunk, or of its experts
    position: int | None = None  # of that layer among Megatron's own, in the decoder

    def __str__(self) -> str:
        if self.position is None:
            return self.name if self.expert is None else f"{self.path}{self.expert}.{self.leaf}"
        place = f"decoder.layers.{self.position}."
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


def held_layers(chunks: list[Any]) -> Iterator[tuple[int, int, str, Any]]:
    """Each of Megatron's layers: its number as transformers counts, its chunk, its path there, and itself."""
    halves = hybrid.halves({modules.PATTERN: getattr(chunks[0], modules.PATTERN, None)})
    for index, chunk in enumerate(chunks):
        for path, layer in chunk.named_modules():
            if re.fullmatch(r"decoder\.layers\.\d+", path):
                yield (layer.layer_number - 1) // halves, index, f"{path}.", layer
            elif (found := _IN_MTP.fullmatch(path)) and not hasattr(layer, "layers"):
                yield chunk.config.num_layers // halves + int(found[1]), index, f"{path}.", layer


def list_weights(chunks: list[Any], classifier: bool) -> list[Weight]:
    listed = []
    unlisted = [weights(chunk) for chunk in chunks]
    for number, index, path, layer in held_layers(chunks):
        children = modules.children(layer, "megatron")
        position = None if path.startswith("mtp.") else layer.layer_number - 1
        for leaf in weights(layer):
            weight = Weight(
                index,
                path + leaf,
                leaf,
                number,
                None,
                unlisted[index].pop(path + leaf),
                modules.REPLICATED,
                path,
                position,
            )
            if found := _EXPERT.fullmatch(leaf):
                mlp = leaf.partition(".experts.")[0]
                expert = layer.get_submodule(mlp).local_expert_indices[int(found[1] or found[4])]
                weight = weight._replace(leaf=found[2] or found[3], expert=expert, path=f"{path}{mlp}.experts.")
            listed.append(weight._replace(sharding=modules.sharding(weight.path[len(path) :] + weight.leaf, children)))
    for index, rest in enumerate(unlisted):
        for name, empty in rest.items():
            sharding = modules.REPLICATED if classifier and name.startswith("output_layer.") else modules.sharding(name)
            listed.append(Weight(index, name, name, None, None, empty, sharding))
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
    """The name, for a norm its name in the other layer spec, and in an MTP layer those of other releases."""
    pairs = (pair for fused in modules.FUSED_NORMS.items() for pair in (fused, fused[::-1]))
    names = [name, *(name.removesuffix(ours) + theirs for ours, theirs in pairs if name.endswith(f".{ours}"))][:2]
    others = (
        re.sub(r"(?<=\d\.)(transformer|mtp_model)(?=_layer\.)", x, n)
        for x in ("transformer", "mtp_model")
        for n in names
    )
    return list(dict.fromkeys([*names, *others]))
