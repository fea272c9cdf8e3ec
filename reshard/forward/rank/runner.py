"""One side of a check on one rank: a real model on the meta device, whose weights are fetched while they are needed."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from reshard.dtypes import Values
from reshard.forward import configs
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor, oddity, round_like, torch_dtype
from reshard.forward.records import Finding, Flag, Logits, Remarks, Run, Sample, Survey
from reshard.forward.request import MEGATRON, Side


class LoadError(Exception):
    """The framework's own loader refused the checkpoint."""


class Runner(ABC):
    """A new format needs a subclass, and an entry in rank.RUNNERS. Hidden states are [tokens, hidden]."""

    def __init__(self, side: Side, run: Run, device: Any) -> None:
        self.side = side
        self.run = run
        self.device = device
        self.dtype = torch_dtype(run.dtype)
        self.remarks = Remarks([], [], [])
        plain = side.config and not str(side.config.get("model_type")).startswith(configs.ZERO_CENTRED)
        centred = side.format in MEGATRON and side.megatron_args.get("layernorm_zero_centered_gamma")
        self._plus_one = bool(plain and centred)  # which an export adds to its norms, and then rounds
        self.rows = 0  # of the embedding, to be compared
        # What the layers multiply their branches by. States are compared divided by it, which is how Megatron has them.
        self.residual_multiplier = 1.0

    @abstractmethod
    def survey(self) -> Survey:
        """Hold the checkpoint's keys and shapes against the model's. Reads no weights."""

    @abstractmethod
    def embedding(self) -> contextlib.AbstractContextManager[Any]:
        """Gives a function from token ids to hidden states."""

    @abstractmethod
    def layer(self, number: int, hidden: Tensor, tap: Tap, together: bool) -> Tensor:
        """Run one layer. `together` says that no other layer is being run, so all ranks may share this one."""

    @abstractmethod
    def output(self, hidden: Tensor, tap: Tap) -> Tensor:
        """The logits, without the rows that only pad the vocabulary."""

    @abstractmethod
    def load_whole(self) -> None:
        """Load all of this rank's share with the framework's own loader, or raise LoadError."""

    @abstractmethod
    def logits(self, ids: Tensor, routing: Mapping[int, Values]) -> Logits:
        """Run the whole model. In the layers named by `routing`, tokens go to those experts."""

    @abstractmethod
    def loss(self, batches: Sequence[Sequence[Sample]]) -> float:
        """This rank's part of the summed loss of the batches. The ranks share the batches out among themselves."""

    def look(self, step: int, hidden: Tensor, tap: Tap) -> None:
        """Run one step of the vision tower. Only a model whose survey lists such steps is asked."""
        raise TypeError(f"{type(self).__name__} runs a model with no vision tower")

    def inspect(self, name: str, tensor: Tensor, layer: int | None, expert: int | None = None) -> None:
        """Called for each weight as it arrives."""
        if kind := oddity(tensor):
            self.remarks.flags.append(Flag(name, kind, layer, expert))
        if self.run.rounding:
            round_like(
                tensor, name, self.run.rounding, self._plus_one and name.endswith(("norm.weight", "norm_weight"))
            )

    def problem(self, message: str, layer: int | None = None, expert: int | None = None) -> None:
        self.remarks.problems.append(Finding(layer, "load", expert, message))

    def pad(self, batch: Sequence[Sample], length: int, rows: int, ignored: int) -> tuple[Tensor, Tensor]:
        """Inputs and labels. The padding is on the right, where causal attention hides it from every real token."""
        inputs = torch.zeros(rows, length, dtype=torch.long)
        labels = torch.full((rows, length), ignored)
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
    had = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        if had is not None:
            vars(owner)[name] = had
