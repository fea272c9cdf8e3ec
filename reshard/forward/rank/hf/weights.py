"""The tensors of a Hugging Face checkpoint under their stored names, dequantised as they are read."""

from collections.abc import Iterable
from typing import Protocol

import torch

from reshard.containers.blob import Blob
from reshard.containers.shard_index import ENTRY_FILES, SINGLE, read_weight_map, shard_paths
from reshard.containers.sharded import Sharded
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.rank.hf.names import is_routed
from reshard.forward.rank.hf.quantised import ACTIVATION_SCALE, Quantised, find_quantised
from reshard.forward.rank.tensors import (
    MANTISSA_BITS,
    Tensor,
    list_files,
    precision_of,
    read_box,
    read_shards,
    torch_dtype,
)
from reshard.forward.records import Precision
from reshard.forward.request import Side
from reshard.storage import Reader
from reshard.storage.parallel import for_each

_SETTINGS = "quantization_config"


class Tensors(Protocol):
    """A checkpoint's tensors by name: those stored, or a view of them."""

    shapes: dict[str, tuple[int, ...]]
    precision: Precision

    def read(self, name: str, out: Tensor, expert: int | None = None) -> None: ...


class Weights:
    """The tensors that a side stores."""

    def __init__(self, side: Side) -> None:
        self._store = side.store
        self._blobs = {} if side.arrays else _read_headers(side.store)
        self._arrays = side.arrays or self._blobs
        settings = side.config.get(_SETTINGS) or configs.language(side.config).get(_SETTINGS) or {}
        self._quantised = find_quantised(self._blobs, settings)
        parts = {name for weight in self._quantised.values() for name in weight.stored}
        if parts:  # activations stay unquantised here
            parts.update(name for name in self._blobs if ACTIVATION_SCALE.fullmatch(name))
        plain = {name: array for name, array in self._arrays.items() if name not in parts}
        self.shapes = {name: array.shape for name, array in plain.items()}
        self.shapes |= {name: weight.shape for name, weight in self._quantised.items()}
        self.precision = precision_of((array.dtype, array.shape) for array in plain.values())
        if parts:
            self.precision = self.precision._replace(
                routed=_coarsest(weight for name, weight in self._quantised.items() if is_routed(name)),
                others=_coarsest(weight for name, weight in self._quantised.items() if not is_routed(name)),
                form=self._form(parts, settings.get("scale_fmt")),
            )

    def read(self, name: str, out: Tensor, expert: int | None = None) -> None:
        """Fill `out` with the tensor, or with one expert of a fused one."""
        if name not in self._quantised:
            self._fill(name, expert, out)
        elif expert is None and out.ndim == 3:
            for number, part in enumerate(out):
                self.read(name, part, number)
        else:
            weight = self._quantised[name]
            out.copy_(weight.decode(*(self._part(part, expert) for part in weight.stored)))

    def _form(self, parts: set[str], scale_format: object) -> str:
        """A text that is equal for two checkpoints with the same scales, which should hold the same values."""
        dtypes = {tuple(self._blobs[part].dtype for part in weight.stored) for weight in self._quantised.values()}
        stored_bytes = sum(self._blobs[part].length for part in parts)
        return f"{sorted(dtypes)} {stored_bytes} {scale_format}"

    def _fill(self, name: str, expert: int | None, out: Tensor) -> None:
        array = self._arrays[name]
        origin = [0] * out.ndim
        if isinstance(array, Sharded):
            read_shards(self._store, array, (expert or 0) * out.numel(), out)
        elif expert is None:
            read_box(self._store, array, origin, out)
        else:
            read_box(self._store, array, [expert, *origin], out[None])

    def _part(self, name: str, expert: int | None) -> Tensor:
        blob = self._blobs[name]
        shape = blob.shape if expert is None else blob.shape[1:]
        out = torch.empty(shape, dtype=torch_dtype(blob.dtype))
        self._fill(name, expert, out)
        return out


def _coarsest(weights: Iterable[Quantised]) -> str | None:
    """The kind of quantisation, among these weights', that keeps the fewest bits."""
    return min((weight.kind for weight in weights), key=MANTISSA_BITS.__getitem__, default=None)


def _read_headers(store: Reader) -> dict[str, Blob]:
    """The arrays in the files that transformers would open: the single one if it is there, else the index's."""
    files = list_files(store)
    entry = next((name for name in ENTRY_FILES if name in files), SINGLE)
    paths = [entry]
    if entry.endswith(".json"):
        paths = shard_paths(read_weight_map(store, entry, files[entry]), store.name(entry))
    for path in paths:
        if path not in files:
            raise InputError(f"{store.name(path)} is missing, and transformers needs it. Copy the whole checkpoint.")
    headers = for_each(store, lambda path: file_arrays(store, path, files[path]), paths)
    return {name: blob for header in headers for name, blob in header.items()}
