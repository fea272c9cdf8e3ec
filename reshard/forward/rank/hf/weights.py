"""The tensors of a Hugging Face checkpoint under their stored names, dequantised as they are read."""

import json
from typing import Protocol

import torch

from reshard.containers.blob import Blob
from reshard.containers.sharded import Sharded
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.rank.hf.quantised import ACTIVATION_SCALE, FORMS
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
from reshard.storage import Reader, safe_path
from reshard.storage.parallel import for_each

ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
_SETTINGS = "quantization_config"


class Tensors(Protocol):
    """A checkpoint's tensors by name: those stored, or a view of them."""

    shapes: dict[str, tuple[int, ...]]
    precision: Precision

    def read(self, name: str, out: Tensor, expert: int | None = None) -> None: ...


class Weights:
    def __init__(self, side: Side) -> None:
        self._store = side.store
        self._blobs = blobs = {} if side.arrays else _read_headers(side.store)
        self._arrays = side.arrays or blobs
        settings = side.config.get(_SETTINGS) or configs.language(side.config).get(_SETTINGS) or {}
        found = (form(name, blobs, settings) for name in blobs for form in FORMS)
        self._quantised = {weight.name: weight for weight in found if weight}
        parts = {name for weight in self._quantised.values() for name in weight.stored}
        parts.update(filter(ACTIVATION_SCALE.fullmatch, blobs) if parts else ())  # activations stay unquantised here
        plain = {name: blob for name, blob in self._arrays.items() if name not in parts}
        self.shapes = {name: one.shape for tensors in (plain, self._quantised) for name, one in tensors.items()}
        routed, others = (
            min(
                (w.kind for w in self._quantised.values() if _is_routed(w.name) == wanted),
                key=MANTISSA_BITS.__getitem__,
                default=None,
            )
            for wanted in (True, False)
        )
        # Two checkpoints with the same scales should hold the same values.
        scales = {tuple(blobs[part].dtype for part in weight.stored) for weight in self._quantised.values()}
        sizes = sum(blobs[part].length for part in parts)
        form = f"{sorted(scales)} {sizes} {settings.get('scale_fmt')}" if parts else ""
        self.precision = precision_of((blob.dtype, blob.shape) for blob in plain.values())._replace(
            routed=routed, others=others, form=form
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

    def _fill(self, name: str, expert: int | None, out: Tensor) -> None:
        if isinstance(array := self._arrays[name], Sharded):
            read_shards(self._store, array, (expert or 0) * out.numel(), out)
            return
        corner = [0] * out.ndim if expert is None else [expert] + [0] * out.ndim
        read_box(self._store, array, corner, out if expert is None else out[None])

    def _part(self, name: str, expert: int | None) -> Tensor:
        blob = self._blobs[name]
        out = torch.empty(blob.shape[expert is not None :], dtype=torch_dtype(blob.dtype))
        self._fill(name, expert, out)
        return out


def _is_routed(name: str) -> bool:
    return ".experts." in name


def _read_headers(store: Reader) -> dict[str, Blob]:
    """The files are those that transformers would open: the single one if it is there, else those of the index."""
    files = list_files(store)
    entry = next((name for name in ENTRY_FILES if name in files), ENTRY_FILES[0])
    paths = [entry]
    if entry.endswith(".json"):
        try:
            named = json.loads(store.read(entry, 0, *files[entry]))["weight_map"].values()
            paths = sorted({safe_path(path, store.name(entry)) for path in named})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{store.name(entry)} is damaged. Copy or download it again.") from error
    for path in paths:
        if path not in files:
            raise InputError(f"{store.name(path)} is missing, and transformers needs it. Copy the whole checkpoint.")
    headers = for_each(store, lambda path: file_arrays(store, path, files[path]), paths)
    return {name: blob for header in headers for name, blob in header.items()}
