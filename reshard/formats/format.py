"""What a format is. Each format's folder has its record in format.py, and registry.py lists them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, Description, ReadOptions
from reshard.checkpoint.target import Contents, Target, WriteOptions
from reshard.encodings.base import Encoding
from reshard.engines import Misload
from reshard.layout import Layout
from reshard.ops.base import Op
from reshard.pieces import Shape
from reshard.storage import FileInfo, Reader

Files = dict[str, FileInfo]


class Quantisation(NamedTuple):
    model: Description  # with the config, the side files and the spelling that go with these
    encodings: dict[str, Encoding]
    dtypes: Mapping[str, str] = {}  # of tensors that stay plain, where those change
    literals: Mapping[str, tuple[Op, Shape]] = {}  # further tensors
    warnings: Sequence[str] = ()
    misloads: Sequence[Misload] = ()


@dataclass(frozen=True)
class Format:
    name: str
    title: str  # its framework's, for messages
    detect: Callable[[Files], bool]  # whether a folder of weights is of this format
    read: Callable[[Reader, Files, ReadOptions], Checkpoint]
    is_entry_file: Callable[[str], bool]  # whether its loaders take this file as a sign that a checkpoint is there
    aliases: tuple[str, ...] = ()
    # The signs that a trainer has saved in a target, given the files there that are not ours, and those that are.
    trained: Callable[[Reader, Collection[str], Collection[str]], list[str]] = lambda store, foreign, ours: []

    parallel: bool = True  # whether a checkpoint has a parallel layout
    # Where its loaders run on ranks: what each holds at a layout, and whether only the saved layout loads.
    rank_table: Callable[[Checkpoint, Layout], list[dict[str, Any]]] | None = None
    fixed_layout: bool = False
    # If Megatron-LM loads it: the arguments that find a folder of weights, pinned or not, and their warnings.
    locating_args: Callable[[Reader, bool], tuple[dict[str, Any], list[str]]] | None = None

    write: Callable[[Contents, WriteOptions], Target] | None = None
    loaders: Collection[str] = ()  # what --loader can be
    applies_factors: bool = False  # whether its loaders apply a run's factors, which are otherwise folded in
    holds_all: bool = False  # whether it holds the tensors that have a starting value
    # The tensors that it never stores plainly.
    encodings: Callable[[Description, WriteOptions], Mapping[str, str]] = lambda model, writing: {}
    # If it holds quantised weights: which tensors take which encoding, for a --dtype, --keep-plain and --loader.
    quantise: Callable[[Checkpoint, str, Sequence[str], str | None], Quantisation] | None = None
    # Whether a quantised source loads as it is spelt, in the engine of --loader or else in the serving engines.
    is_served: Callable[[Checkpoint, str | None], bool] = lambda source, loader: True
    # If a source's optimizer state is kept unless dropped: the warnings that go with that, or a refusal.
    keep_optimizer: Callable[[Checkpoint, WriteOptions], list[str]] | None = None
    holds_adapter: bool = False  # whether it holds a source's adapter by itself, and no model

    @property
    def gets_uploaded(self) -> bool:
        """Whether people publish its folders as they are. They do not publish a trainer's ranks."""
        return not self.parallel
