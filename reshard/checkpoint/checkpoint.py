"""An opened checkpoint: what it is, and where each logical tensor lies."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.optimizer import Inferred, Optimizer, Training
from reshard.checkpoint.run_state import Rng, RunState
from reshard.checkpoint.saved_run import SavedRun
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tensors import ACTIVATION, LogicalTensor, Owner, Replica, Sources, Stored, StoredView
from reshard.containers.sharded import Array
from reshard.dtypes import SIZE, main_dtype
from reshard.encodings.base import Encoding
from reshard.errors import InputError
from reshard.families.family import Family
from reshard.gaps import Gap
from reshard.layout import Layout
from reshard.model import Arch, weights
from reshard.ops.base import Copy, Ref
from reshard.options.table import ForReaders
from reshard.pieces import PADDING
from reshard.storage import FileInfo, Reader

# The names of a job's stores.
SOURCE = "source"
TARGET = "target"
ADAPTER = "adapter"


@dataclass(frozen=True, kw_only=True)
class ReadOptions(ForReaders):
    """How the user asked for a source to be read."""

    like: SideFiles | None = None
    keep_mtp: bool = True
    iteration: int | None = None
    refresh_mtp: bool = False  # MTP's copies of the embedding and the head are not read
    tower: bool = True  # whether a vision tower that the config has must be there
    beside: Callable[[], SideFiles] = SideFiles  # what a trainer keeps next to the folder of weights
    written_as: "Description | None" = None  # for a format whose files do not say which tensors they hold


class Factors(NamedTuple):
    """Constants by which a framework multiplies parts of a model."""

    embedding: float = 1.0
    logits: float = 1.0
    attention: float = 1.0  # beside the usual scale of its logits


class Origin(NamedTuple):
    """What the framework that saved a model knew or did, and its config does not say."""

    unmapped: tuple[str, ...] = ()  # saved settings that may change the model, and that no config holds
    gaps: tuple[Gap, ...] = ()  # for a target in any other framework
    factors: Factors = Factors()  # those that the run applied. A target applies them too, or holds them in its weights
    from_a_run: bool = False


class Limit(NamedTuple):
    """Where reshard knows too little of a model to take it everywhere."""

    allowed: Collection[str]
    reason: str  # the refusal of anything else

    def require(self, wanted: str) -> None:
        if wanted not in self.allowed:
            raise InputError(self.reason)


class LoneAdapter(NamedTuple):
    """An adapter that is written by itself, and not merged."""

    base: "Description"
    tensors: Mapping[str, LogicalTensor]  # those of the merged model that it replaces or updates
    from_peft: bool


class Description(NamedTuple):
    """What a checkpoint's model is, apart from its values."""

    family: Family
    arch: Arch
    config: dict[str, Any]
    side_files: SideFiles
    warnings: tuple[str, ...] = ()  # whatever the target
    origin: Origin = Origin()
    formats: Limit | None = None
    dtypes: Limit | None = None
    gaps: tuple[Gap, ...] = ()  # whatever the target
    has_own_config: bool = False  # it came with the checkpoint, and neither from --like nor from saved settings
    saved_arch: Arch | None = None  # before any edit, where the source is a Hugging Face checkpoint
    unedited_arch: Arch | None = None  # before the edits of this job's flags, if it has any
    adapter: LoneAdapter | None = None  # where the tensors are an adapter's, and no model's

    @property
    def is_as_saved(self) -> bool:
        """Whether this is the architecture of the user's own Hugging Face checkpoint."""
        return self.saved_arch == self.arch

    @property
    def is_copy(self) -> bool:
        """Whether its config is that checkpoint's too."""
        return self.is_as_saved and self.config == self.side_files.config()

    @property
    def family_name(self) -> str | None:
        return self.family.model_type or None

    def require(self, format: str, dtype: str = "keep") -> None:
        """Refuse a target that reshard knows too little of this model to write."""
        if self.formats:
            self.formats.require(format)
        if self.dtypes:
            self.dtypes.require(dtype)


class Overlay(NamedTuple):
    """A further source of a checkpoint's tensors, such as an adapter."""

    store: Reader
    files: dict[str, FileInfo]  # all that decide what it gives
    config: Mapping[str, Any] = {}  # where it is a model by itself


@dataclass
class Checkpoint:
    """A model, and where each of its tensors lies. Readers make one from headers, and edits make one from another."""

    format: str
    store: Reader  # the folder that holds the weights
    files: dict[str, FileInfo]
    model: Description
    tensors: Mapping[str, LogicalTensor]  # never changed in place
    dropped: dict[str, list[str]] = field(default_factory=dict)  # the keys that each rule leaves behind
    warnings: list[str] = field(default_factory=list)
    layout: Layout | None = None
    padding: Sequence[Replica] = ()  # stored values that are in no tensor, and must be zero
    iteration: int = 0
    details: FormatDetails = field(default_factory=FormatDetails)
    saved_run: SavedRun = field(default_factory=SavedRun)
    rope_override: bool | None = None  # --rope-interleaved, where that contradicts the checkpoint's own word
    as_saved: Any = None  # what its own format's writer needs, for the same job to load a target
    name: str = SOURCE  # of its own store, in a job
    overlays: dict[str, Overlay] = field(default_factory=dict)  # by the names of their stores
    edits: dict[str, Any] = field(default_factory=dict)  # the flags that have changed it, for the record
    filled: list[str] = field(default_factory=list)  # the parts that another model gave
    folded: list[str] = field(default_factory=list)  # the factors that its updates multiply into the weights
    exact_shifts: Collection[str] = ()  # norms that 16 bits hold exactly, both as they are and minus one
    optimizer: Optimizer | None = None
    run_state: RunState = field(default_factory=RunState)
    like: Callable[[], "Checkpoint | None"] | None = None  # opens the weights of --like, if it has any
    dtype: str | None = None  # what `keep` means, where a trainer leaves some weights narrower than the rest
    arrays: Mapping[str, Array] | None = None  # a trainer's, where transformers can take them by their keys
    inline_adapter: Mapping[str, Array] | None = None  # an adapter's arrays among a trainer's, until it is attached
    unrunnable: str = ""  # why the forward check cannot run it
    gaps: list[Gap] = field(default_factory=list)  # beside those of its model
    # The rest are set once that state is among the tensors.
    training: Training | None = None
    inferred: list[Inferred] = field(default_factory=list)
    from_master: bool = False
    rng: Rng | None = None
    not_crossed: list[str] = field(default_factory=list)  # its trainer's own settings, where the target is another's
    _view: StoredView | None = field(default=None, repr=False, compare=False)

    @property
    def all_gaps(self) -> list[Gap]:
        """The gaps that hold whatever the target."""
        return [*self.model.gaps, *self.gaps]

    def stores(self) -> dict[str, Reader]:
        return {self.name: self.store} | {name: overlay.store for name, overlay in self.overlays.items()}

    @property
    def stored(self) -> Mapping[str, Stored]:
        """The components of its tensors and of their operands, by the names that reshard.json gives them."""
        return self._stored_view().tensors

    @property
    def replicas(self) -> list[Replica]:
        """The replicas of every stored tensor, and the padding."""
        return [*self._stored_view().replicas, *self.padding]

    def owner(self, stored: str) -> Owner:
        return self._stored_view().owners[stored]

    def _stored_view(self) -> StoredView:
        if self._view is None or self._view.logical is not self.tensors:
            self._view = StoredView(self.tensors)
        return self._view

    def ref(self, stored: str) -> Ref:
        if not self.overlays or stored == PADDING:
            return Ref(self.name, stored)
        return Ref(self.owner(stored).tensor.overlay or self.name, stored)

    def sources(self) -> Sources:
        return Sources(dict.fromkeys((self.name, *self.overlays), self.stored))

    def copy(self, stored: str) -> Copy:
        return Copy(self.ref(stored), self.stored[stored].dtype)

    @property
    def nbytes(self) -> int:
        kinds = Counter((tensor.shape, tensor.dtype) for tensor in self.stored.values())
        return sum(count * math.prod(shape) * SIZE[dtype] for (shape, dtype), count in kinds.items())

    @property
    def main_dtype(self) -> str:
        """The type of most of the model's values. A quantised weight counts as bf16, which it decodes to."""
        counts = []
        for name, weight in weights(self.model.arch).items():
            tensor = self.tensors.get(name)
            if tensor is not None:
                counts.append(("bf16" if tensor.is_quantised else tensor.dtype, math.prod(weight.shape)))
        return main_dtype(counts) or "bf16"

    @property
    def dropped_counts(self) -> dict[str, int]:
        return {rule: len(keys) for rule, keys in self.dropped.items()}

    @property
    def aliases(self) -> set[str]:
        """The tensors that it does not store: its format uses another of the model in their place."""
        found = set()
        for name, weight in weights(self.model.arch).items():
            if not weight.shares or name not in self.tensors:
                continue
            if self.tensors[name].main.layout == self.tensors[weight.shares].main.layout:
                found.add(name)
        return found

    @property
    def activation_scales(self) -> list[str]:
        return [name for name in self.tensors if name.endswith(ACTIVATION)]

    @property
    def quantised(self) -> dict[str, Encoding]:
        """The encoding of each tensor that is quantised."""
        encodings = {}
        for name, tensor in self.tensors.items():
            if tensor.encoding and tensor.encoding.quantised:
                encodings[name] = tensor.encoding
        return encodings
