"""Pickle DTensors without torch, so that any torch can load them.

A mesh's fields change with nearly every release of torch, and a DTensor is only of use on a mesh that equals the job's.
So these pickles call the constructors of the torch that loads them, and then set the few fields that those leave open.
"""

from typing import Any, NamedTuple

from reshard.containers import pickler
from reshard.containers.blob import Shape, row_major
from reshard.containers.pickler import Call, Global, Instance, Shared, WithState

_TENSOR = "torch.distributed.tensor"
_DTENSOR = Global(_TENSOR, "DTensor")
_PLACEMENTS = f"{_TENSOR}.placement_types"
_SPEC = f"{_TENSOR}._dtensor_spec"
_STRIDED = Shared(pickler.STRIDED)
_CPU = Shared(Call(Global("torch", "device"), ("cpu",)))
# The type of the accelerator that the loading torch was built for, or "cpu".
_OWN_DEVICE = Shared(Call(Global("builtins", "str"), (Call(Global("torch._C", "_get_accelerator"), ()),)))
_NO_GROUPS = "xla"  # for this type of device, a mesh's constructor needs no process group
_DEFAULT_GROUP = "0"
# These stand for a rank's own numbers, so that ranks whose shards have the same shapes are pickled once.
_RANK = -0x5EED0001
_REPLICA = -0x5EED0002
_SHARD = -0x5EED0003


class Mesh(NamedTuple):
    """FSDP's ranks. Each run of `fsdp_size` of them holds the whole model."""

    world_size: int
    fsdp_size: int
    device: str | None = None  # its type, if that is known

    @property
    def is_hybrid(self) -> bool:
        return self.fsdp_size < self.world_size


def rows_of(shape: Shape, shard: int, shards: int) -> range:
    """The rows of one shard. As in torch.chunk, the last can be short or empty."""
    step = -(-shape[0] // shards)
    return range(shape[0])[shard * step : (shard + 1) * step]


class DTensorPickler:
    """Makes the DTensors of any rank of a mesh. `for_rank` then makes their pickle that of one."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = Shared(_device_mesh(mesh))
        by_rows = Instance(Global(_PLACEMENTS, "Shard"), {"dim": 0})
        replicated = Call(Global(_PLACEMENTS, "Replicate"), ())
        self._placements = Shared((replicated, by_rows) if mesh.is_hybrid else (by_rows,))

    def dtensor(self, local: Call, element: str, shape: Shape) -> Call:
        """A tensor of this shape that is cut by rows, of which `local` is the rank's shard."""
        dtype = pickler.dtype(element)
        strides = row_major(shape)
        meta = Call(Global(_SPEC, "TensorMeta"), (Call(Global("torch", "Size"), (shape,)), strides, dtype))
        made = Call(Global(_SPEC, "DTensorSpec"), (self._mesh, self._placements, meta))
        spec = WithState(made, {"mesh": self._mesh, "placements": self._placements})  # for readers that call nothing
        arguments = (_DTENSOR, dtype, shape, strides, 0, _STRIDED, _CPU, False)
        state = (None, {"_local_tensor": local, "_spec": spec})
        wrapper = Global("torch._utils", "_rebuild_wrapper_subclass")
        return Call(Global("torch._tensor", "_rebuild_from_type_v2"), (wrapper, _DTENSOR, arguments, state))


def for_rank(pickled: bytes, mesh: Mesh, rank: int) -> bytes:
    replica, shard = divmod(rank, mesh.fsdp_size)
    numbers = {_RANK: rank, _SHARD: shard}
    if mesh.is_hybrid:
        numbers[_REPLICA] = replica
    for mark, number in numbers.items():
        pickled = pickled.replace(pickler.integer(mark), pickler.integer(number), 1)
    return pickled


def _device_mesh(mesh: Mesh) -> WithState:
    """The mesh that verl makes. FSDP1 gathers a loaded tensor by the groups of that tensor's own mesh."""
    device = mesh.device or _OWN_DEVICE
    ranks = list(range(mesh.world_size))
    constructor = Global("torch.distributed.device_mesh", "DeviceMesh")
    names: tuple[str, ...]
    fields: dict[str, Any]
    if mesh.is_hybrid:  # its groups' names depend on what else the job has made, so the load makes its own
        replicas = [ranks[first : first + mesh.fsdp_size] for first in ranks[:: mesh.fsdp_size]]
        made = Call(constructor, (device, replicas))
        names = ("ddp", "fsdp")
        fields = {"_coordinate_on_dim": [_REPLICA, _SHARD]}
    else:
        made = Call(constructor, (_NO_GROUPS, ranks))
        names = ("fsdp",)
        fields = {"_coordinate_on_dim": [_SHARD], "_dim_group_names": [_DEFAULT_GROUP]}
    fields |= {"_rank": _RANK, "_device_type": device, "_mesh_dim_names": names}
    return WithState(made, fields | {"device_type": device, "mesh_dim_names": names})  # as torch before 2.10 names them
