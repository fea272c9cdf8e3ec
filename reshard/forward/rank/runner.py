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
from reshard.forward.records import IGNORED, Logits, Mismatch, OddTensor, RankSurvey, Remarks, RunSpec, Sample
from reshard.forward.request import Side


class LoadError(Exception):
    """The framework's own loader refused the checkpoint."""


class Runner(ABC):
    """Runs one side in its framework, a step at a time or whole. Hidden states are [tokens, hidden].

    A new format needs a subclass, and an entry in rank.RUNNERS.
    """

    def __init__(self, side: Side, run: RunSpec, device: Any) -> None:
        self.side = side
        self.run = run
        self.device = device
        self.dtype = torch_dtype(run.dtype)
        self.remarks = Remarks([], [], [])
        self._export_adds_one = _export_adds_one(side)
        self.rows = 0  # of the embedding, to be compared
        # What the layers multiply their branches by. States are compared divided by it, which is how Megatron has them.
        self.residual_multiplier = 1.0

    @abstractmethod
    def survey(self) -> RankSurvey:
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
        """OddTensor a weight that has just arrived if its values are odd, and round it if noise is being measured."""
        if kind := oddity(tensor):
            self.remarks.flags.append(OddTensor(name, kind, layer, expert))
        if self.run.rounding:
            plus_one = self._export_adds_one and name.endswith(("norm.weight", "norm_weight"))
            round_like(tensor, name, self.run.rounding, plus_one)

    def problem(self, message: str, layer: int | None = None, expert: int | None = None) -> None:
        self.remarks.problems.append(Mismatch(layer, "load", expert, message))

    def pad(self, batch: Sequence[Sample], length: int, rows: int) -> tuple[Tensor, Tensor]:
        """A batch's inputs and labels, padded on the right, where causal attention hides that from every token."""
        inputs = torch.zeros(rows, length, dtype=torch.long)
        labels = torch.full((rows, length), IGNORED)
        for row, sample in enumerate(batch):
            inputs[row, : len(sample.inputs)] = torch.tensor(sample.inputs)
            labels[row, : len(sample.labels)] = torch.tensor(sample.labels)
        return inputs.to(self.device), labels.to(self.device)


def _export_adds_one(side: Side) -> bool:
    """Whether Megatron's norms are zero-centred and transformers' are not. An export adds one, and then rounds."""
    if not side.config or configs.model_type(side.config).zero_centred:
        return False
    return bool(side.megatron_args.get("layernorm_zero_centered_gamma"))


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
    """Spreviousow a method of one object, or swap a module's global."""
    previous = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        del vars(owner)[name]
        if previous is not None:
            vars(owner)[name] = previous
