"""What each kind's megatron.py says of its block. The class there is named Megatron."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, ClassVar, Generic, TypeVar

from reshard import blocks
from reshard.blocks.base import Block
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.errors import InputError
from reshard.gaps import Gap
from reshard.layout import Layout
from reshard.loaders import USUAL, Build
from reshard.model import Arch, field_type
from reshard.pieces import Shape
from reshard.sharding import Param, Section, plain, whole

B = TypeVar("B", bound=Block)
Args = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class MegatronBlock(Generic[B]):
    block: B
    arch: Arch
    build: Build = USUAL

    # The starts of its parameters' names, in the order that Megatron registers them. The optimizer's buffers follow it.
    REGISTERED: ClassVar[tuple[str, ...]] = ()
    # The norm before it: its name under the Transformer Engine spec, and where it is a module of its own.
    INPUT_NORM: ClassVar[tuple[str, str]] = ("", "")
    LOCAL_SPEC: ClassVar[bool] = True  # whether Megatron can build it without Transformer Engine
    LOCAL_KEYS: ClassVar[Mapping[str, str]] = {}  # what the local spec renames in this block's layers, in torch_dist
    STACKS: ClassVar[bool] = True  # whether torch_dist may stack its layers
    STACKS_APART: ClassVar[bool] = False  # whether it stacks unlike layers too: each key over the layers that have it
    LETTER: ClassVar[str] = ""  # in a hybrid model's pattern, if the block is a layer there
    LEADS: ClassVar[bool] = False  # whether it goes with the block after it there, and not with the one before
    UNPAIRED: ClassVar[bool] = False  # whether a hybrid model with it numbers its layers as Hugging Face does
    IN_GPT: ClassVar[bool] = True  # whether a GPTModel can hold it
    INNER: ClassVar[str] = ""  # if it wraps the layer's other blocks, what comes before their names
    STATEFUL: ClassVar[tuple[str, ...]] = ()  # its modules that have an _extra_state and no parameter
    BUFFERS: ClassVar[tuple[str, ...]] = ()  # the ends of the names, logical and Megatron's, that no optimizer sees
    NAMES: ClassVar[Mapping[str, tuple[str, str]]] = {}  # each field as a config.json and as Megatron name it
    VARIANTS: ClassVar[Mapping[str, tuple[str, ...]]] = {}  # the values that choose it, of settings otherwise refused
    SETTINGS: ClassVar[Mapping[str, str]] = {}  # the argument for each of its own fields that is saved as it is
    REQUIRED: ClassVar[Mapping[str, Any]] = {}  # arguments of which it computes one value
    NO_FLAG: ClassVar[tuple[str, ...]] = ()  # those of its arguments that Megatron-LM's command line lacks
    ON_BY_DEFAULT: ClassVar[tuple[str, ...]] = ()  # those whose flag is --no-...
    SEQUENCE_PARALLEL: ClassVar[bool] = False  # whether Megatron builds it above TP 1 only with that flag
    KEPT: ClassVar[tuple[str, ...]] = ()  # those for which a run's own value stands
    PROVIDED: ClassVar[bool] = True  # whether `provider` says all that Megatron Bridge needs to build it

    @property
    def loader(self) -> str:
        return self.build.loader

    def params(self) -> list[Param]:
        """In the order that they are written."""
        raise NotImplementedError

    def expert_params(self) -> list[Param]:
        """Those of one routed expert."""
        return []

    def first_params(self) -> list[Param]:
        """Those of the block's model_weights that lie with the embedding."""
        return []

    def final_params(self) -> list[Param]:
        """Those of the block's model_weights, which lie with the final norm."""
        return []

    def outer_params(self) -> list[Param]:
        """Those outside the language model, with whole keys and whole logical names.

        One of a layer lies with that layer, and the rest with the tower.
        """
        return []

    def amend(self, params: list[Param]) -> list[Param]:
        """The layer's parameters, where this block changes how the others are held."""
        return params

    def letter(self) -> str:
        return self.LETTER

    def aliases(self, named: Mapping[str, Param]) -> dict[str, Param]:
        """Forms that are read and never written. `named` has the layer's parameters."""
        return {}

    def tp_sizes(self, te: bool) -> dict[str, int]:
        """What TP must divide."""
        return {}

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return next((f"the {size} {name}" for name, size in self.tp_sizes(te).items() if size % tp), None)

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        """Any other reason that Megatron cannot run it so, and the way out.

        `starts` has the first layer of each later stage, plus a half where that is an MLP of a hybrid model.
        """
        return None

    def args(self) -> Args:
        """Those of SETTINGS are left out while they have the block's default."""
        values = ((name, getattr(self.block, field), field) for field, name in self.SETTINGS.items())
        return {name: value for name, value, field in values if value != getattr(type(self.block), field)} | {
            **self.REQUIRED
        }

    def hybrid_args(self, args: Mapping[str, Any]) -> Args:
        """Those that a HybridModel takes otherwise, since it counts layers by their letters."""
        return {}

    def query_weights(self) -> list[str] | None:
        """The weights that can hold a factor of attention's logits. None if it has such logits, and no weight can."""
        return []

    def loader_gaps(self) -> Iterable[Gap]:
        """What the loader's own model computes otherwise than the config says."""
        return ()

    def module_gaps(self) -> Iterable[Gap]:
        """Modules that the newest megatron-core builds for it, and that the model lacks."""
        return ()

    def tolerated(self, saved: SavedArgs) -> Iterable[Gap]:
        """The fields in which a loader is known to depart from the config, as this run did, by their names."""
        return ()

    def gaps(self) -> Iterable[Gap]:
        """What no Megatron job computes as the config says."""
        return ()

    def rope_gaps(self) -> Iterable[Gap]:
        """Those that a job avoids if it has transformers compute the positions."""
        return ()

    def without_flags(self) -> Iterable[Gap]:
        """What megatron-core has a setting for and Megatron-LM's command line cannot say, by that setting's name."""
        return ()

    @classmethod
    def frozen(cls, args: Mapping[str, Any]) -> tuple[str, ...]:
        """Parts of the names, logical and Megatron's, that a run with these arguments leaves out of its optimizer."""
        return ()

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        """Whether its SETTINGS count. Megatron saves those of every kind, in use or not."""
        return True

    @classmethod
    def from_args(cls, saved: SavedArgs) -> Fields:
        """Every kind is asked, of every checkpoint."""
        for name, value in cls.REQUIRED.items() if cls.chosen_by(saved) else ():
            if saved.given(name) and saved.raw(name) != value:
                raise saved.unsupported(name, f"every family that has it uses {value!r}")
        readers: dict[type, Callable[[str], Any]] = {
            int: saved.count,
            bool: saved.flag,
            str: saved.text,
            float: saved.signed,
        }
        for field, name in cls.dotted().items() if cls.chosen_by(saved) else ():
            if saved.given(name):
                yield field, readers[field_type(field)](name)

    @classmethod
    def from_keys(cls, keys: Iterable[str]) -> Fields:
        """What only a checkpoint's keys show, since releases build different modules from the same arguments."""
        return iter(())

    @classmethod
    def dotted(cls) -> dict[str, str]:
        return {f"{cls.__module__.split('.')[-2]}.{field}": name for field, name in cls.SETTINGS.items()}

    @classmethod
    def from_provider(cls, args: Mapping[str, Any]) -> Args:
        """Its settings in a run_config.yaml, where one of Megatron Bridge's classes has its own words for them."""
        return {}

    @classmethod
    def needed(cls, saved: SavedArgs) -> list[str]:
        """The fields without which these arguments do not describe the block."""
        return []

    @classmethod
    def provider(cls, args: Mapping[str, Any]) -> Args:
        """Its part of these arguments, as the fields of a Megatron Bridge provider. One refuses any that it lacks."""
        return {}


def held(block: Block, arch: Arch, build: Build = USUAL) -> MegatronBlock[Any]:
    if not (module := blocks.in_format(type(block), "megatron")):
        raise InputError(f"reshard does not know how Megatron holds this model's {block.title}. Use --to hf.")
    found: MegatronBlock[Any] = module.Megatron(block, arch, build)
    return found


def all_held(arch: Arch, build: Build = USUAL) -> list[MegatronBlock[Any]]:
    return [held(block, arch, build) for block in arch.blocks]


@functools.cache
def kinds() -> list[type[MegatronBlock[Any]]]:
    return [module.Megatron for kind in blocks.kinds().values() if (module := blocks.in_format(kind, "megatron"))]


def given(args: Mapping[str, Any], names: str) -> Args:
    return {name: args[name] for name in names.split() if args.get(name) is not None}


def norm(name: str, tensor: str, size: int, own_module: str = "") -> Param:
    """`own_module` is its name under the local spec, where Transformer Engine holds it inside a linear layer."""
    param = Param(name, (whole(tensor, size),), local_name=own_module)
    return param if name.endswith("layer_norm_weight") else dataclasses.replace(param, extra_state="te")


def column_parallel(module: str, sections: Iterable[Section], columns: int, bias: bool = False) -> Iterator[Param]:
    yield (weight := Param(f"{module}.weight", tuple(sections), (columns,), "column", extra_state="always"))
    if bias:
        yield Param(f"{module}.bias", weight.suffixed(".bias").sections, (), "column")


def row_parallel(module: str, tensor: str, shape: Shape, bias: bool = False) -> Iterator[Param]:
    yield Param(f"{module}.weight", (whole(tensor, shape[0]),), shape[1:], "row", extra_state="always")
    if bias:
        yield plain(f"{module}.bias", f"{tensor}.bias", shape[:1])


def duplicated(module: str, tensor: str, shape: Shape) -> Param:
    """A Transformer Engine linear layer that every rank holds whole."""
    return dataclasses.replace(plain(f"{module}.weight", tensor, shape), extra_state="te")


def as_named(block: Block, names: Mapping[str, str], stateful: str = "", cut: str = "") -> list[Param]:
    """Each of the block's weights that is named, unchanged. Of those, `stateful` and `cut` list the last words."""
    return [
        dataclasses.replace(
            plain(names[name], name, shape, "column" if name.rpartition(".")[2] in cut.split() else "replicated"),
            extra_state="te" if name.rpartition(".")[2] in stateful.split() else "never",
            integer=weight.integer,
        )
        for weight in (*block.weights(), *block.model_weights())
        for name, shape in [weight[:2]]
        if name in names
    ]
