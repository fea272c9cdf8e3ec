"""What the two Megatron formats share: the weights that a chunk asks for, and the names that they may have."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from megatron.core import parallel_state

from reshard.forward import modules
from reshard.forward.arguments import PATTERN
from reshard.forward.modules.axes import REPLICATED, Sharding
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.mcore import hybrid
from reshard.forward.rank.mcore.model import weights
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import Precision, RankSurvey
from reshard.layout import Layout

# An expert is a module of its own, or with grouped GEMM a number at the end of a parameter's name.
_EXPERT = re.compile(
    r"(?P<mlp>(?:inner_layer\.)?mlp)\.experts\."
    r"(?:local_experts\.(?P<index>\d+)\.(?P<leaf>linear_fc\d\.\w+)|(?P<stem>linear_fc\d\.[a-z]+)(?P<suffix>\d+))"
)
_MTP_MODULE = re.compile(r"(?<=\d\.)(transformer|mtp_model)(?=_layer\.)")
_IN_MTP = re.compile(r"mtp\.layers\.(\d+)\.(?:transformer|mtp_model)_layer(?:\.layers\.\d+)?")
Complain = Callable[[str], None]


class WantedWeight(NamedTuple):
    """A weight that this rank's model has, and so asks of the checkpoint."""

    chunk: int
    name: str  # in the chunk's state dict
    leaf: str  # the name below its layer, or below its expert
    layer: int | None  # counted over the whole model, as is the expert
    expert: int | None
    empty: Tensor
    sharding: Sharding
    path: str = ""  # of its layer in the chunk, or of its experts
    position: int | None = None  # of that layer among Megatron's own, in the decoder
    rows: range | None = None  # of this rank's share of a table, where only a slab is meant

    def __str__(self) -> str:
        """A name that is the same at every layout."""
        if self.position is None:
            return self.name if self.expert is None else f"{self.path}{self.expert}.{self.leaf}"
        if self.expert is None:
            return f"decoder.layers.{self.position}.{self.leaf}"
        return f"decoder.layers.{self.position}.mlp.experts.{self.expert}.{self.leaf}"

    def ways(self, layout: Layout) -> int:
        """How many ranks share it at a layout, if it is cut at all."""
        return layout.tp if self.expert is None else layout.etp

    def share(self) -> int:
        """Which of those ranks this one is."""
        if self.expert is None:
            return int(parallel_state.get_tensor_model_parallel_rank())
        return int(parallel_state.get_expert_tensor_parallel_rank())


class Filling(NamedTuple):
    """A weight, the tensor that is to get its values, and where to report a fault in them."""

    weight: WantedWeight
    out: Tensor
    complain: Complain


class LocalLayer(NamedTuple):
    """One of Megatron's layers on this rank."""

    number: int  # as transformers counts
    chunk: int
    path: str  # in that chunk, with a dot at its end
    module: Any


class Source(ABC):
    """A checkpoint's files, as one rank reads them."""

    precision: Precision

    @abstractmethod
    def suits_engine(self) -> bool:
        """Whether it was saved for the Transformer Engine spec."""

    @abstractmethod
    def survey(self, chunks: list[Any], wanted: list[WantedWeight], survey: RankSurvey) -> None:
        """Find each weight, and add to the survey what is missing, misshapen or left over."""

    @abstractmethod
    def fill(self, weight: WantedWeight, out: Tensor, complain: Complain) -> None:
        """Fill `out` with this rank's share of a weight that the survey found."""

    def fill_all(self, fillings: Sequence[Filling]) -> None:
        for filling in fillings:
            self.fill(*filling)

    @abstractmethod
    def extents(self, weight: WantedWeight) -> list[Extent]:
        """The bytes that `fill` will read."""

    def validate(self, wanted: list[WantedWeight]) -> str | None:
        """Why Megatron's own loader refuses the whole index, where it has one to ask. Every rank must call this."""
        return None


def local_layers(chunks: list[Any]) -> Iterator[LocalLayer]:
    """The layers of this rank's chunks, those inside MTP layers included."""
    halves = hybrid.halves({PATTERN: getattr(chunks[0], PATTERN, None)})
    for index, chunk in enumerate(chunks):
        for path, module in chunk.named_modules():
            in_mtp = _IN_MTP.fullmatch(path)
            if re.fullmatch(r"decoder\.layers\.\d+", path):
                yield LocalLayer((module.layer_number - 1) // halves, index, f"{path}.", module)
            elif in_mtp and not hasattr(module, "layers"):
                yield LocalLayer(chunk.config.num_layers // halves + int(in_mtp[1]), index, f"{path}.", module)


def list_weights(chunks: list[Any], classifier: bool) -> list[WantedWeight]:
    """Every weight of the chunks: first the layers', then the rest. One that has no row is refused."""
    wanted: list[WantedWeight] = []
    for layer in local_layers(chunks):
        wanted += _layer_weights(layer)
    in_layers = {(weight.chunk, weight.name) for weight in wanted}
    for index, chunk in enumerate(chunks):
        for name, empty in weights(chunk).items():
            if (index, name) in in_layers:
                continue
            is_score = classifier and name.startswith("output_layer.")
            sharding = REPLICATED if is_score else modules.outer_sharding(name)
            wanted.append(WantedWeight(index, name, name, None, None, empty, sharding))
    return wanted


def _layer_weights(layer: LocalLayer) -> Iterator[WantedWeight]:
    kinds = modules.children(layer.module, "megatron")
    position = None if layer.path.startswith("mtp.") else layer.module.layer_number - 1
    for name, empty in weights(layer.module).items():
        below = ""
        leaf = name
        expert = None
        if match := _EXPERT.fullmatch(name):
            below = f"{match['mlp']}.experts."
            leaf = match["leaf"] or match["stem"]
            local_index = int(match["index"] or match["suffix"])
            expert = layer.module.get_submodule(match["mlp"]).local_expert_indices[local_index]
        yield WantedWeight(
            chunk=layer.chunk,
            name=layer.path + name,
            leaf=leaf,
            layer=layer.number,
            expert=expert,
            empty=empty,
            sharding=modules.layer_sharding(below + leaf, kinds),
            path=layer.path + below,
            position=position,
        )


def spellings(name: str) -> list[str]:
    """The name, for a norm its name in the other layer spec, and in an MTP layer those of other releases."""
    other = _in_other_spec(name)
    return in_any_release(name) + (in_any_release(other) if other else [])


def in_any_release(name: str) -> list[str]:
    """The name, and in an MTP layer those of other releases."""
    others = [_MTP_MODULE.sub(mtp_module, name) for mtp_module in ("transformer", "mtp_model")]
    return list(dict.fromkeys([name, *others]))


def _in_other_spec(name: str) -> str | None:
    for local, fused in modules.FUSED_NORMS.items():
        if name.endswith(f".{local}"):
            return name.removesuffix(local) + fused
        if name.endswith(f".{fused}"):
            return name.removesuffix(fused) + local
    return None
