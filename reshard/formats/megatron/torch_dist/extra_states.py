"""The _extra_state objects of a torch_dist target. They hold nothing, but a load stops at one that is missing."""

import functools
from collections.abc import Iterable

from reshard.containers import torchzip
from reshard.containers.blob import Blob
from reshard.formats.megatron.common_state import EXTRA_STATE, EXTRA_STATE_RECORD
from reshard.formats.megatron.params import FINAL_NORM, Param
from reshard.formats.megatron.torch_dist.slots import Slot
from reshard.model import Arch

STATE_FILE = "__extra_state.distcp"


class ExtraStates:
    """Lists each module's _extra_state among an index's objects. They are all the same, and share one file."""

    def __init__(self, objects: dict[str, Blob], arch: Arch, spec: str) -> None:
        self.file = torchzip.small_archive([EXTRA_STATE], EXTRA_STATE_RECORD)
        self._blob = Blob(STATE_FILE, 0, len(self.file), "uint8", ())
        self._objects = objects
        self._arch = arch
        self._spec = spec
        self._around: dict[tuple[str, Param], list[tuple[str, str]]] = {}  # what is before and after a slot's position

    def add(self, keys: Iterable[str]) -> None:
        self._objects.update(dict.fromkeys(keys, self._blob))

    def add_of(self, slot: Slot) -> None:
        identity = (slot.prefix, slot.param)
        around = self._around.get(identity)
        if around is None:
            modules = (*_stateful(slot, self._arch, self._spec), *slot.param.neighbours)
            axes = _dotted(slot.axes or (1,))
            around = [(f"{slot.prefix}{module}._extra_state/shard_", axes) for module in modules]
            self._around[identity] = around
        for before, axes in around:
            self._objects[f"{before}{_dotted(slot.position or (0,))}_{axes}"] = self._blob


@functools.lru_cache(4096)
def _dotted(numbers: tuple[int, ...]) -> str:
    return ".".join(map(str, numbers))


def _stateful(slot: Slot, arch: Arch, spec: str) -> list[str]:
    """The modules whose _extra_state a loading job may ask for."""
    # Where Transformer Engine is installed, a dense local-spec model still takes its final norm from it.
    te = spec != "local" or (slot.param.name == FINAL_NORM and not arch.moe_layers)
    module = slot.param.stateful_module(te)
    if not module:
        return []
    if not module.endswith(".linear_proj"):
        return [module]
    # Releases up to 0.14 ask for this one always; later ones with sinks, and 0.16 in MTP layers.
    wanted = spec == "both" or (spec == "te" and (arch.sinks or "mtp.layers." in slot.prefix))
    return [module, module.replace("linear_proj", "core_attention")] if wanted else [module]
