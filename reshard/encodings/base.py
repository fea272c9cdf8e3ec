"""What an encoding is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

from reshard.config import QUANTISATION, ModelConfig
from reshard.dtypes import PLAIN_FLOATS
from reshard.errors import InputError
from reshard.model import Shape, Weight
from reshard.ops.base import Copy, Op

Fused = Callable[[], list[tuple[Op, Shape]]]  # the values of the matrices that engines fuse with one, itself included
Config = Mapping[str, Any]  # the whole of config.json


class UndecodableError(InputError):
    """The model is quantised in a form whose values reshard does not know. Its bytes can still be copied."""

    def __init__(self, form: str) -> None:
        """`form` is the start of a sentence that names it."""
        super().__init__(form)
        self.form = form

    def __str__(self) -> str:
        return (
            f"{self.form}, which reshard cannot decode. It can only copy such a model whole, with --to hf and "
            "--dtype keep. For anything else, use the published model that is not quantised."
        )


class ArrayHeader(Protocol):
    @property
    def dtype(self) -> str: ...

    @property
    def shape(self) -> Shape: ...


HeaderOf = Callable[[str], ArrayHeader | None]  # by key. None for one that the checkpoint lacks


class Component(NamedTuple):
    """One of the arrays that hold an encoded tensor."""

    suffix: str  # after the tensor's logical name
    key: Callable[[str], str]  # its Hugging Face key, from the weight's
    dtypes: tuple[str, ...]  # the usual one first
    group: int = 0  # if above 0, each row is stored as groups of this many


class Encoding(ABC):
    """Each is a frozen dataclass of its settings. The defaults are those that `--dtype` writes."""

    name: ClassVar[str]
    title: ClassVar[str]  # for messages
    components: ClassVar[tuple[Component, ...]] = (Component("", str, PLAIN_FLOATS),)
    quantised: ClassVar[bool] = True  # a model's own choice, which its config declares. Else a format's
    writable: ClassVar[bool] = False  # it has `encode`
    families: ClassVar[tuple[str, ...]] = ()  # the only ones that `--dtype` writes it for, if it is their own spelling
    config_keys: ClassVar[tuple[str, ...]] = (QUANTISATION,)  # those that declare it
    key_endings: ClassVar[tuple[str, ...]] = ()  # of the weights whose own arrays do not show whether they have it
    completes_weight: ClassVar[bool] = False  # of a master weight. `decode` is given the weight after its components
    upright: ClassVar[bool] = False  # stored as outputs by inputs, even where the plain weight is transposed

    @abstractmethod
    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        """The values, from each component. None leaves the type to the encoding."""

    def encode(self, values: Op, shape: Shape, dtype: str, fused: Fused) -> list[Op]:
        """Each component, from values in fp32. `dtype` is what a plain tensor would have had. Only if `writable`."""
        raise NotImplementedError

    def shapes(self, shape: Shape) -> list[Shape]:
        """The shape of each component, for a tensor of this shape."""
        return [shape]

    # The rest is for quantisations.

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return bool(method(config) == cls.name)

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """The encoding with the config's settings. Refuses settings that are missing, or that it cannot decode."""
        return cls()

    def to_config(self, plain_modules: list[str]) -> dict[str, Any]:
        """The keys of config.json that declare it."""
        raise NotImplementedError

    @classmethod
    def holds(cls, key: str, dtype_of: Callable[[str], str | None]) -> bool:
        """Whether a checkpoint has this weight's first component. `dtype_of` is None for a key that it lacks."""
        return dtype_of(cls.components[0].key(key)) in cls.components[0].dtypes

    def among(self, key: str, header_of: HeaderOf) -> Self | None:
        """The encoding of this weight, or None where the arrays around it show another that has the same keys."""
        return self

    def as_stored(self, shape: Shape, headers: Sequence[tuple[str, Shape]]) -> Self:
        """The encoding with what only a weight's headers show: each component's type and shape."""
        return self

    def variants(self) -> list["Encoding"]:
        """Others that a library may have used instead, and that no header tells apart from this one."""
        return []

    def side_files(self, plain_modules: list[str]) -> dict[str, Any]:
        """The JSON documents that declare it, beside config.json."""
        return {}

    def fits(self, shape: Shape) -> bool:
        """Whether a matrix of this shape can be stored so."""
        return True

    def weight_of(self, key: str, shape: Shape) -> tuple[str, Shape] | None:
        """The key and shape of the weight whose first component this array would be. None if only a family knows."""
        return None

    def covers(self, weight: Weight, routed: bool) -> bool:
        """Whether published models store this weight so. `routed` is whether the model has experts."""
        return weight.quantisable

    @property
    def block_rows(self) -> int:
        """How many rows share a scale."""
        return 1

    @property
    def symmetric(self) -> bool:
        """Whether its transpose is stored alike."""
        return False


def settings(config: Config) -> Any:
    """The config's account of its quantisation. A model with a tower may keep that with its language model's keys."""
    return config.get(QUANTISATION) or ModelConfig(config).language.get(QUANTISATION)


def method(config: Config) -> object:
    """The name of the quantisation that the config declares, or None."""
    declaration = settings(config)
    if not isinstance(declaration, dict):
        return None
    if declaration.get("quant_method"):
        return declaration["quant_method"]
    if "quant_algo" in declaration:  # ModelOpt's older releases name no method
        return "modelopt"
    return None
