"""What each kind's megatron.py says of its block. That file names its class as MEGATRON."""

import dataclasses
import enum
import functools
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from reshard import blocks, gap_names
from reshard.blocks.base import Block
from reshard.blocks.saved_args import NO_ARGS, Fields, SavedArgs
from reshard.blocks.settings import Args, Setting, provide_all
from reshard.errors import InputError
from reshard.gaps import Gap
from reshard.layout import Layout
from reshard.loaders import USUAL, Build
from reshard.model import Arch
from reshard.sharding import Param

B = TypeVar("B", bound=Block)


class InputNorm(NamedTuple):
    """The names of the norm before a block."""

    te: str  # under the Transformer Engine spec
    local: str  # where it is a module of its own


class ModuleNames(NamedTuple):
    """What Megatron calls the parts of a block."""

    # The starts of its parameters' names, in the order that Megatron registers them. The optimizer's buffers follow it.
    registered: tuple[str, ...] = ()
    input_norm: InputNorm | None = None
    local_keys: Mapping[str, str] = {}  # what the local spec renames in this block's layers, in torch_dist
    inner: str = ""  # if it wraps the layer's other blocks, what comes before their names
    stateful: tuple[str, ...] = ()  # its modules that have an _extra_state and no parameter
    stateless: tuple[str, ...] = ()  # those of another block that have none beside this one
    buffers: tuple[str, ...] = ()  # the ends of the names, logical and Megatron's, that no optimizer sees


class HybridRole(NamedTuple):
    """A block's place in a HybridModel."""

    letters: str = ""  # those that stand for it in the pattern, if it is a layer there
    leads: bool = False  # it goes with the block after it, and not with the one before
    unpaired: bool = False  # a model with it numbers its layers as Hugging Face does


class Support(NamedTuple):
    """In which ways Megatron can build and save a block."""

    local_spec: bool = True  # without Transformer Engine
    gpt_model: bool = True  # in a GPTModel
    stacked: bool = True  # with its layers stacked in torch_dist
    stacked_unlike: bool = False  # with unlike layers stacked too: each key over the layers that have it
    tp_alone: bool = True  # above TP 1 without sequence parallelism
    provider: bool = True  # in Megatron Bridge, from no more than what `provider` says
    from_settings: bool = True  # its saved settings describe the model, so that it opens without a config


class When(enum.Enum):
    """Which jobs have a gap."""

    ALWAYS = enum.auto()  # no job of megatron-core's modules computes what the config says
    EVERY_FAMILY = enum.auto()  # likewise, in a module that the loaders' own models use too
    MEGATRON_ROPE = enum.auto()  # a job avoids it if it has transformers compute the positions
    COMMAND_LINE = enum.auto()  # megatron-core has the setting that names the gap, and Megatron-LM has no flag for it
    NEWEST_MODULES = enum.auto()  # the newest megatron-core builds a module that the model lacks
    LOADERS_MODEL = enum.auto()  # the loader's own model departs from the config
    SAVED_RUN = enum.auto()  # the run departed from the config, as its loader is known to. A field so named may differ


class BlockGap(NamedTuple):
    """A gap, and which jobs have it."""

    name: gap_names.Name  # a new one needs a row in gap_names.py
    when: When
    sentence: str


@dataclasses.dataclass(frozen=True)
class MegatronBlock(ABC, Generic[B]):
    """One block of an architecture, as one loader builds it."""

    block: B
    arch: Arch
    build: Build = USUAL

    SETTINGS: ClassVar[tuple[Setting, ...]] = ()
    MODULES: ClassVar[ModuleNames] = ModuleNames()
    HYBRID: ClassVar[HybridRole] = HybridRole()
    SUPPORT: ClassVar[Support] = Support()

    @property
    def loader(self) -> str:
        return self.build.loader

    # Its parameters

    @abstractmethod
    def params(self) -> list[Param]:
        """Its parameters in a layer, in the order that they are written."""

    def expert_params(self) -> list[Param]:
        """The parameters of one routed expert."""
        return []

    def first_params(self) -> list[Param]:
        """The parameters of the block's model_weights that lie with the embedding."""
        return []

    def final_params(self) -> list[Param]:
        """The parameters of the block's model_weights that lie with the final norm."""
        return []

    def outer_params(self) -> list[Param]:
        """The parameters outside the language model, with whole keys and whole logical names.

        One of a layer lies with that layer, and the rest with the tower.
        """
        return []

    def amend(self, params: list[Param]) -> list[Param]:
        """The layer's parameters, where this block changes how the others are held."""
        return params

    def aliases(self, named: Mapping[str, Param]) -> dict[str, Param]:
        """Forms that are read and never written. `named` has the layer's parameters."""
        return {}

    def query_weights(self) -> list[str] | None:
        """The weights that can hold a factor of attention's logits. None if it has such logits, and no weight can."""
        return []

    def frozen(self, args: Mapping[str, Any]) -> tuple[str, ...]:
        """Parts of the names, logical and Megatron's, that a run with these arguments leaves out of its optimizer."""
        return ()

    # What Megatron makes of it

    def letter(self) -> str:
        """This block's letter in a hybrid pattern, if it has one."""
        return self.HYBRID.letters

    def tp_fault(self, tp: int, te: bool) -> str | None:
        """What this TP does not fit, if anything."""
        return None

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        """Any other reason that Megatron cannot run it so, and the way out.

        `starts` has the first layer of each later stage, plus a half where that is an MLP of a hybrid model.
        """
        return None

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        """What Megatron computes otherwise than the config says. `run` is empty unless a saved run is in question."""
        return iter(())

    # Its arguments, where a row of SETTINGS does not say all

    def computed_args(self) -> Args:
        """The values of its `Computed` rows. One that is left out is not written."""
        return {}

    def hybrid_args(self) -> Args:
        """The arguments that a HybridModel takes otherwise, since it counts layers by their letters."""
        return {}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        """Whether its rows are to be read. Megatron saves the arguments of every kind, in use or not."""
        return True

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        """The fields that no row reads. Every kind is asked, chosen or not, and a row that reads a field wins."""
        return iter(())

    @classmethod
    def from_keys(cls, keys: Iterable[str]) -> Fields:
        """The fields that only the keys show, since releases build different modules from equal arguments."""
        return iter(())

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        """Its part of these arguments, as the fields of a Megatron Bridge provider. One refuses any that it lacks."""
        return provide_all(cls.SETTINGS, args)

    @classmethod
    def from_provider(cls, args: Mapping[str, Any]) -> Args:
        """Its arguments in a run_config.yaml, where one of Megatron Bridge's classes has its own words for them."""
        return {}


@functools.cache
def kinds() -> list[type[MegatronBlock[Any]]]:
    modules = (blocks.in_format(kind, "megatron") for kind in blocks.kinds().values())
    return [module.MEGATRON for module in modules if module]


def megatron_block(block: Block, arch: Arch, build: Build = USUAL) -> MegatronBlock[Any]:
    module = blocks.in_format(type(block), "megatron")
    if not module:
        raise InputError(f"reshard does not know how Megatron holds this model's {block.title}. Use --to hf.")
    kind: type[MegatronBlock[Any]] = module.MEGATRON
    return kind(block, arch, build)


def megatron_blocks(arch: Arch, build: Build = USUAL) -> list[MegatronBlock[Any]]:
    """Each distinct block of the architecture."""
    return [megatron_block(block, arch, build) for block in arch.blocks]


def block_gaps(arch: Arch, when: When, build: Build = USUAL, run: SavedArgs = NO_ARGS) -> list[Gap]:
    """The gaps that the architecture's blocks have in jobs of one sort."""
    gaps = []
    for block in megatron_blocks(arch, build):
        gaps += [Gap(gap.name, gap.sentence) for gap in block.gaps(run) if gap.when is when]
    return gaps


def undivided(tp: int, sizes: Mapping[str, int]) -> str | None:
    """The first of these named sizes that TP does not divide, in words."""
    for name, size in sizes.items():
        if size % tp:
            return f"the {size} {name}"
    return None
