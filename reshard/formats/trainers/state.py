"""Adam's state of a trainer that saves under Hugging Face's keys. A moment lies in its array as its weight does."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.optimizer import ADAM, Optimizer, State, Training, require_algorithms, split_role
from reshard.checkpoint.tensors import LogicalTensor, Stored
from reshard.containers.blob import Blob
from reshard.containers.sharded import Array, Arrays
from reshard.errors import InputError
from reshard.pieces import Piece

Open = Callable[[Arrays], Checkpoint]
Places = dict[str, list[Piece]]  # by a trainer's key: the logical tensors in that array


class SavedState(NamedTuple):
    """What a trainer's reader hands over. It has no masters, since those are the save's weights."""

    moments: Mapping[str, Arrays]  # by role, and then by the key of the weight. A frozen one is absent
    training: Training
    own_settings: tuple[str, ...] = ()
    dtype: str | None = None


def saved_optimizer(
    open: Open, arrays: Arrays, trainer: str, kind: str, nbytes: int, read: Callable[[Places], SavedState]
) -> Optimizer:
    """The state of the checkpoint that `open` makes of these arrays. `read` is called only if it is wanted."""

    def read_state(weights: Mapping[str, Stored]) -> State:
        places = places_of(open, arrays)
        saved = read(places)
        tensors = _moments(saved.moments, arrays, places, weights, trainer)
        require_algorithms(tensors, [ADAM])
        return State(tensors, [], saved.training, saved.own_settings, saved.dtype)

    return Optimizer(kind, nbytes, False, read_state, trainer=trainer)


def places_of(open: Open, arrays: Arrays) -> Places:
    """Where the logical tensors lie in each array. A key that is no weight, or is dropped, has no pieces.

    Whatever `open` makes of keys, it does the same with whole arrays that are each a file named by its key.
    """
    first_keys: dict[object, str] = {}
    stand_ins = {}
    for key, array in arrays.items():
        path = first_keys.setdefault(_identity(key, array), key)  # tied keys stay one array
        stand_ins[key] = Blob(path, 0, array.nbytes, array.dtype, array.shape)
    checkpoint = open(stand_ins)
    if checkpoint.inline_adapter:
        raise InputError("It belongs to an adapter, which is merged or written by itself.")
    by_path: Places = {blob.path: [] for blob in stand_ins.values()}
    for name, tensor in checkpoint.tensors.items():
        for part in (*tensor.main.parts, *(replica.part for replica in tensor.replicas)):
            by_path[part.blob.path].append(part.named(name).piece)
    return {key: by_path[blob.path] for key, blob in stand_ins.items()}


def in_role(pieces: Iterable[Piece], role: str) -> list[Piece]:
    return [piece._replace(tensor=piece.tensor + role) for piece in pieces]


def _identity(key: str, array: Array) -> object:
    if not array.nbytes:
        return key
    if isinstance(array, Blob):
        return array
    return array.shape, *array.runs[:1]


def _moments(
    moments: Mapping[str, Arrays], arrays: Arrays, places: Places, weights: Mapping[str, Stored], trainer: str
) -> dict[str, LogicalTensor]:
    inventory = Inventory(f"{trainer}'s optimizer state")
    for role, by_key in moments.items():
        for key, array in by_key.items():
            if key not in arrays or array.shape != arrays[key].shape:
                raise InputError(f"It holds a moment of the shape {list(array.shape)} for {key}, and no such weight.")
            if array.dtype not in ("fp32", arrays[key].dtype):  # torch keeps a moment in its parameter's type
                raise InputError(f"The moments of {key} are {array.dtype}, and its weight is {arrays[key].dtype}.")
            inventory.add_array(key, array, in_role(places[key], role))
    shapes = {name: weights[split_role(name)[0]].shape for name in inventory.names()}
    return inventory.tensors(shapes, "", str)
