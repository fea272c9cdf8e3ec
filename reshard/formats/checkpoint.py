"""An opened checkpoint: what it is, and where each logical tensor lies."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from reshard.encodings import registry
from reshard.encodings.base import Encoding
from reshard.families.family import Family
from reshard.formats.side_files import SideFiles
from reshard.formats.stored import Replica, Stored
from reshard.formats.training import MASTER, Inferred, Optimizer, Training
from reshard.layout import Layout
from reshard.model import Arch
from reshard.storage import FileInfo, Store


class ReadOptions(NamedTuple):
    """How the user asked for a source to be read."""

    like: SideFiles | None = None
    keep_mtp: bool = True
    iteration: int | None = None
    rope_interleaved: bool | None = None  # None believes the checkpoint
    drop_dummy_heads: bool = False


class Origin(NamedTuple):
    """What the framework that saved a model knew or did, and its config does not say."""

    unmapped: tuple[str, ...] = ()  # saved settings that may change the model, and that no config holds
    differences: tuple[str, ...] = ()  # warnings for a target in any other framework


class Description(NamedTuple):
    family: Family
    arch: Arch
    config: dict[str, Any]
    side_files: SideFiles
    warnings: tuple[str, ...] = ()  # whatever the target
    origin: Origin = Origin()


@dataclass
class Checkpoint:
    format: str
    store: Store  # the folder that holds the weights
    files: dict[str, FileInfo]
    model: Description
    tensors: dict[str, Stored]
    replicas: list[Replica] = field(default_factory=list)
    dropped: dict[str, list[str]] = field(default_factory=dict)  # the keys that each rule leaves behind
    warnings: list[str] = field(default_factory=list)
    layout: Layout | None = None
    encodings: Mapping[str, Encoding | str] = field(default_factory=dict)  # of the tensors that are not stored plainly
    iteration: int = 0
    details: dict[str, str] = field(default_factory=dict)  # which of the format's variants it is
    settings: dict[str, Any] = field(default_factory=dict)  # the framework's own, such as Megatron's args
    adapter: Store | None = None
    adapter_files: dict[str, FileInfo] = field(default_factory=dict)
    merges: dict[str, float] = field(default_factory=dict)  # the scale of each tensor's LoRA factors
    optimizer: Optimizer | None = None
    # The rest are set once that state is among the tensors.
    training: Training | None = None
    inferred: list[Inferred] = field(default_factory=list)
    from_master: bool = False

    def encoding(self, name: str) -> Encoding | None:
        """A master weight has its weight's."""
        name = name.removesuffix(MASTER)
        return registry.named(self.encodings[name]) if name in self.encodings else None

    def components(self, name: str) -> list[str]:
        """The stored tensors that hold a logical one."""
        encoding = self.encoding(name)
        return [name + component.suffix for component in encoding.components] if encoding else [name]

    @property
    def quantised(self) -> dict[str, Encoding]:
        return {name: kind for name in self.encodings if (kind := self.encoding(name)) and kind.quantised}
