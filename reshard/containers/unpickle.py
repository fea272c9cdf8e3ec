"""Read a pickle as data. Nothing that it names is imported or called: plain records stand in for those."""

from collections.abc import Callable
from typing import Any, NamedTuple

from reshard.containers.blob import LimitError, whole_numbers
from reshard.containers.pickle_opcodes import interpret
from reshard.dtypes import FROM_STORAGE, FROM_TORCH
from reshard.errors import InputError, memory_explained
from reshard.gc import gc_paused

MAX_BYTES = 4096  # that are decoded, since a pickle can have one text decoded again and again. numpy's RNG has 2496


class Inert:
    """Stands for an instance of a class that the pickle names, and keeps its state."""

    __slots__ = ("qualname", "state")

    def __init__(self, qualname: str = "") -> None:
        self.qualname = qualname
        self.state: Any = None


class Storage(NamedTuple):
    key: str
    dtype: str


class Tensor(NamedTuple):
    """A saved tensor: a view of one of the archive's records."""

    key: str
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def loads(data: bytes | bytearray | memoryview, name: str) -> Any:
    """The pickle's value. A tensor becomes a Tensor, and any other class, function or instance an Inert."""
    try:
        with gc_paused(), memory_explained(f"reading {name}"):
            return interpret(bytes(data), _StandIns())
    except MemoryError:
        raise
    except LimitError as error:
        raise InputError(
            f"{name} {error}, which is past reshard's limit. It holds a damaged pickle, or one made to do harm. "
            "Use another copy."
        ) from error
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise InputError(f"{name} holds a damaged pickle ({type(error).__name__}). Copy the file again.") from error


def fields(value: Any) -> dict[str, Any]:
    """The attributes of an unpickled object, or the items of a dict. Empty for anything else."""
    if isinstance(value, Inert):
        value = value.state
    return value if isinstance(value, dict) else {}


def qualname(value: Any) -> str:
    """The dotted name of an unpickled class, or of an instance's class."""
    return value.qualname if isinstance(value, Inert) else ""


def torch_dtype(value: Any) -> str | None:
    return FROM_TORCH.get(qualname(value).removeprefix("torch."))


def _tensor(storage: Any, offset: Any, shape: Any, strides: Any, *rest: Any) -> Tensor:
    if not isinstance(storage, Storage) or len(shape) != len(strides):
        raise ValueError("not a tensor")
    dtype = storage.dtype
    extras = rest[2:]  # after requires_grad and the hooks: the type in _rebuild_tensor_v3, and then any flags
    if extras:
        dtype = torch_dtype(extras[0]) or qualname(extras[0]) or storage.dtype
        if fields(extras[-1]).get("neg"):  # its bytes are not its values, so it gets a type that nothing reads
            dtype = f"negated view of {dtype}"
    (offset,) = whole_numbers([offset])
    return Tensor(storage.key, dtype, offset, whole_numbers(shape), whole_numbers(strides))


def _subclass(rebuild: Any, kind: Any, args: tuple[Any, ...], state: Any) -> Any:
    """A tensor with attributes is that tensor. One that wraps others, as a DTensor does, keeps its arguments too."""
    rebuilt = _StandIns().called(rebuild, args)
    if isinstance(rebuilt, Inert):
        rebuilt.qualname = qualname(kind)
        rebuilt.state = (args, state)
    return rebuilt


def _latin1(text: Any, *encoding: Any) -> Any:
    if type(text) is not str or encoding != ("latin1",) or len(text) > MAX_BYTES:
        return Inert("_codecs.encode")
    return text.encode("latin1")


_KNOWN: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": dict,
    "collections.defaultdict": lambda *factory: {},
    "_codecs.encode": _latin1,  # how protocol 2 writes bytes
    "megatron.core.rerun_state_machine.RerunState": lambda value: value,
    "torch.Size": whole_numbers,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *rest: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *rest: tensor,
    "torch._tensor._rebuild_from_type_v2": _subclass,
}


class _StandIns:
    def named(self, dotted: str) -> Inert:
        return Inert(dotted)

    def called(self, function: Inert, args: tuple[Any, ...]) -> Any:
        if known := _KNOWN.get(function.qualname):
            return known(*args)
        return Inert(function.qualname)

    def built(self, instance: Any, state: Any) -> None:
        if isinstance(instance, Inert):
            instance.state = state

    def persistent(self, pid: Any) -> Storage:
        kind = qualname(pid[1]).rpartition(".")[2]
        if not isinstance(pid[2], str | int):
            raise ValueError("not a storage")
        dtype = "uint8" if kind == "UntypedStorage" else FROM_STORAGE.get(kind, kind)
        return Storage(str(pid[2]), dtype)
