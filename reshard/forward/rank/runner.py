"""One side of a check on one rank: a real model on the meta device, whose weights are fetched while they are needed."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from reshard.forward.rank.ahead import Extents
from reshard.forward.rank.peers import Peers
from reshard.forward.rank.supply import Intake
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor, torch_dtype
from reshard.forward.records import IGNORED, Mismatch, RankSurvey, RunSpec, Sample
from reshard.forward.request import Side

Embed = Callable[[Tensor, Tensor], Tensor]  # from token ids and their positions to hidden states
Head = Callable[[Tensor], Tensor]  # from the last norm's output to logits


class LoadError(Exception):
    """The framework's own loader refused the checkpoint."""


class Runner(ABC):
    """Runs one side in its framework, a step at a time or whole. Hidden states are [tokens, hidden].

    A new format needs a subclass, and an entry in rank.FRAMEWORKS.
    """

    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        self.side = side
        self.run = run
        self.device = device
        self.dtype = torch_dtype(run.dtype)
        self.intake = Intake(side, run, device)
        self.peers = Peers()
        self.rows = 0  # of the embedding, to be compared
        # What the layers multiply their branches by. States are compared divided by it, which is how Megatron has them.
        self.residual_multiplier = 1.0

    @abstractmethod
    def survey(self) -> RankSurvey:
        """Hold the checkpoint's keys and shapes against the model's. Reads no weights."""

    def judge_index(self) -> list[Mismatch]:
        """What the framework's loader has against the stored keys, if one rank can ask it and `survey` does not."""
        return []

    def leads(self, step: int) -> bool:
        """Whether this rank's replica runs a layer or a tower's step. The others only serve their experts."""
        return self.peers.replica == 0

    @abstractmethod
    def layer(self, number: int, hidden: Tensor, tap: Tap) -> Tensor:
        """Run one layer, on a rank that leads it."""

    @abstractmethod
    def serve(self, number: int) -> None:
        """Run this rank's experts of a layer, on the tokens that its leaders send."""

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        """Run one step of the vision tower. Only a model whose survey lists such steps is asked."""
        raise TypeError(f"{type(self).__name__} runs a model with no vision tower")

    def with_image(self, text: Tensor, tap: Tap) -> Tensor:
        """The first layer's input, from the prompt's embeddings. A model with a tower puts the image among them."""
        return text

    @abstractmethod
    def slabs(self, step: int) -> list[range]:
        """This rank's part of the embedding's rows, or of the head's. Rows that pad the vocabulary are among them."""

    @abstractmethod
    def embedding(self, rows: range) -> contextlib.AbstractContextManager[Embed]:
        """Hold one slab of the embedding, for ids among its rows."""

    @abstractmethod
    def final_norm(self) -> contextlib.AbstractContextManager[Callable[[Tensor, Tap], Tensor]]:
        """Hold what lies between the last layer and the head."""

    @abstractmethod
    def head(self, rows: range) -> contextlib.AbstractContextManager[Head]:
        """Hold one slab of the head, for the logits of its rows."""

    @abstractmethod
    def load_whole(self) -> None:
        """Load all of this rank's share with the framework's own loader, or raise LoadError."""

    @abstractmethod
    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        """This rank's part of the summed loss of the batches. The ranks share the batches out among themselves."""

    @abstractmethod
    def planned(self, step: int) -> Iterable[Extents]:
        """The bytes of each load that this rank will hold in a step, in order."""

    def pad(self, batch: Sequence[Sample], length: int, rows: int) -> tuple[Tensor, Tensor]:
        """A batch's inputs and labels, padded on the right, where causal attention hides that from every token."""
        inputs = torch.zeros(rows, length, dtype=torch.long)
        labels = torch.full((rows, length), IGNORED)
        for row, sample in enumerate(batch):
            inputs[row, : len(sample.inputs)] = torch.tensor(sample.inputs)
            labels[row, : len(sample.labels)] = torch.tensor(sample.labels)
        return inputs.to(self.device), labels.to(self.device)


def next_embeddings(hidden: Tensor, width: int) -> Tensor:
    """What an MTP layer is given for the next tokens' embeddings. Any rows serve, if both sides get the same."""
    return hidden.roll(-1, 0)[:, :width].contiguous()


def place(model: Any, name: str, tensor: Tensor) -> Tensor:
    """Put a tensor in the place of a parameter or buffer, and return what was there."""
    path, _, leaf = name.rpartition(".")
    module = model.get_submodule(path)
    old = getattr(module, leaf)
    if isinstance(old, torch.nn.Parameter) and not isinstance(tensor, torch.nn.Parameter):
        tensor = torch.nn.Parameter(tensor, requires_grad=False)
        tensor.__dict__.update(vars(old))  # Megatron keeps notes on its parameters
    setattr(module, leaf, tensor)
    return old


@contextlib.contextmanager
def holding(model: Any, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[None]:
    """The model with these tensors, which are freed afterwards."""
    old = {name: place(model, name, tensor) for name, tensor in tensors}
    try:
        yield
    finally:
        for name, tensor in old.items():
            place(model, name, tensor)


@contextlib.contextmanager
def replacing(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Shadow a method of one object, or swap a module's global."""
    previous = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        if previous is not None:
            vars(owner)[name] = previous
