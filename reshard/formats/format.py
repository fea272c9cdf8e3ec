"""What a format is. Each format's folder has its record in format.py, and registry.py lists them."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, Description, ReadOptions
from reshard.checkpoint.optimizer import State
from reshard.checkpoint.run_files import RestOfRun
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


class Quantiser(NamedTuple):
    """What a format that holds quantised weights knows of them."""

    # Which tensors take which encoding, for a --dtype, --keep-plain and --loader.
    quantise: Callable[[Checkpoint, str, Sequence[str], str | None], Quantisation]
    # Whether a quantised source loads as it is stored, in the engine of --loader or else in the serving engines.
    is_served: Callable[[Checkpoint, str | None], bool]


class RankLoading(NamedTuple):
    """How Megatron-LM's ranks load a format."""

    table: Callable[[Checkpoint, Layout], list[dict[str, Any]]]  # what each rank holds at a layout
    # The arguments that find a folder of weights, pinned or not, and their warnings.
    locating_args: Callable[[Reader, bool], tuple[dict[str, Any], list[str]]]
    fixed_layout: bool = False  # whether only the saved layout loads


class TargetSigns(NamedTuple):
    """What the files in a target's folder mean to a format's loaders and trainers."""

    is_entry_file: Callable[[str], bool] = lambda path: False  # a loader takes it to show that a checkpoint is there
    # The signs that a trainer has saved there, given the files that are not reshard's, and those that are.
    of_training: Callable[[Reader, Collection[str], Collection[str]], list[str]] = lambda store, foreign, written: []
    is_tracker: Callable[[str], bool] = lambda path: False  # a loader looks only where it points


@dataclass(frozen=True)
class Format:
    name: str
    title: str  # its framework's, for messages
    detect: Callable[[Files], bool] | None  # whether a folder of weights is of this format. None if it is no source
    read: Callable[[Reader, Files, ReadOptions], Checkpoint]
    aliases: tuple[str, ...] = ()
    parallel: bool = True  # whether a checkpoint has a parallel layout
    ranks: RankLoading | None = None
    rest: RestOfRun = field(default_factory=RestOfRun)  # the other files of a step, for a job that keeps its state

    # The rest are for a format that is written.
    write: Callable[[Contents, WriteOptions], Target] | None = None
    signs: TargetSigns = field(default_factory=TargetSigns)
    loaders: Collection[str] = ()  # what --loader can be
    applies_factors: bool = False  # whether its loaders apply a run's factors, which are otherwise folded in
    holds_all: bool = False  # whether it holds the tensors that have a starting value
    # The tensors that it never stores plainly.
    encodings: Callable[[Description, WriteOptions], Mapping[str, str]] = lambda model, writing: {}
    quantiser: Quantiser | None = None
    # If it keeps optimizer state, as it then does with its own trainer's: the warnings that go with that, or a refusal.
    keep_optimizer: Callable[[Checkpoint, WriteOptions], list[str]] | None = None
    # Another trainer's state as its own trainer holds it, or a refusal.
    adopt: Callable[[Checkpoint, State, WriteOptions], State] | None = None
    holds_masters: bool = True  # beside the weights. Otherwise its weights are the masters
    # For a job that keeps that state: the source, with what the target can keep of its `run_state`.
    keep_run: Callable[[Checkpoint, WriteOptions], Checkpoint] = lambda source, writing: source
    holds_adapter: bool = False  # whether it holds a source's adapter by itself, and no model

    @property
    def has_fixed_layout(self) -> bool:
        return self.ranks is not None and self.ranks.fixed_layout

    @property
    def gets_uploaded(self) -> bool:
        """Whether people publish its folders as they are. They do not publish a trainer's ranks."""
        return not self.parallel
