"""The tensors of a Hugging Face checkpoint under their stored names, dequantised as they are read."""

import json
from typing import Protocol

import torch

from reshard.containers.blob import Blob
from reshard.containers.state_dict import file_arrays
from reshard.errors import InputError
from reshard.forward.records import Precision
from reshard.forward.request import Side
from reshard.forward.tensors import Tensor, list_files, precision_of, read_box
from reshard.storage import Store, safe_path
from reshard.storage.parallel import for_each

ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


class Tensors(Protocol):
    """A checkpoint's tensors by name: those stored, or a view of them."""

    shapes: dict[str, tuple[int, ...]]
    precision: Precision

    def read(self, name: str, out: Tensor, expert: int | None = None) -> None: ...


class Weights:
    def __init__(self, side: Side) -> None:
        self._store = side.store
        self._blobs = blobs = _read_headers(side.store)
        self._block = tuple((side.config.get("quantization_config") or {}).get("weight_block_size") or (128, 128))
        self.shapes: dict[str, tuple[int, ...]] = {}
        quantised = None
        for name, blob in blobs.items():
            stem = name.rpartition("_")[0]
            if name.endswith("_blocks") and f"{stem}_scales" in blobs and len(blob.shape) == 4:
                experts, outputs, groups, size = blob.shape
                self.shapes[stem], quantised = (experts, groups * size * 2, outputs), "mxfp4"
            elif name.endswith("_scales") and f"{stem}_blocks" in blobs:
                continue
            elif not (name.endswith("_scale_inv") and name.removesuffix("_scale_inv") in blobs):
                self.shapes[name] = blob.shape
                if blob.dtype.startswith("fp8"):
                    self._check_scales(name)
                    quantised = "fp8"
        plain = ((blob.dtype, blob.shape) for name, blob in blobs.items() if name in self.shapes)
        self.precision = precision_of(plain, quantised)

    def read(self, name: str, out: Tensor, expert: int | None = None) -> None:
        """Fill `out` with the tensor, or with one expert of a fused one."""
        if name in self._blobs and f"{name}_scale_inv" not in self._blobs:
            self._fill(name, expert, out)
        elif expert is None and out.ndim == 3:
            for number, part in enumerate(out):
                self.read(name, part, number)
        elif name not in self._blobs:
            out.copy_(self._mxfp4(name, expert).T)
        else:
            values, scales = self._part(name, expert), self._part(f"{name}_scale_inv", expert)
            rows, columns = self._block
            for band, row in zip(values.split(rows), scales, strict=True):
                band *= row.repeat_interleave(columns)[: band.shape[1]]
            out.copy_(values)

    def _fill(self, name: str, expert: int | None, out: Tensor) -> None:
        corner = [0] * out.ndim if expert is None else [expert] + [0] * out.ndim
        read_box(self._store, self._blobs[name], corner, out if expert is None else out[None])

    def _part(self, name: str, expert: int | None, dtype: torch.dtype = torch.float32) -> Tensor:
        out = torch.empty(self._blobs[name].shape[expert is not None :], dtype=dtype)
        self._fill(name, expert, out)
        return out

    def _mxfp4(self, name: str, expert: int | None) -> Tensor:
        """[outputs, inputs]. A byte holds two values, the low half first; a group shares a power of two."""
        blob = self._blobs[f"{name}_blocks"]
        codes = torch.empty(1, blob.shape[1], blob.shape[2] * blob.shape[3], dtype=torch.uint8)
        read_box(self._store, blob._replace(shape=(blob.shape[0], *codes.shape[1:])), [expert or 0, 0, 0], codes)
        table = torch.tensor([*FP4_MAGNITUDES, *(-value for value in FP4_MAGNITUDES)])
        values = table[torch.stack([codes & 15, codes >> 4], -1).int()].view(*blob.shape[1:3], -1)
        powers = self._part(f"{name}_scales", expert, torch.int32) - 127
        return torch.ldexp(values, powers[..., None]).flatten(1)

    def _check_scales(self, name: str) -> None:
        shape, scales = self._blobs[name].shape, self._blobs.get(f"{name}_scale_inv")
        wanted = (*shape[:-2], *(-(-size // block) for size, block in zip(shape[-2:], self._block, strict=False)))
        if scales is None or scales.shape != wanted:
            raise InputError(
                f"{name!r} in {self._store.url} is FP8, and needs {name + '_scale_inv'!r} of the shape {list(wanted)}. "
                "Only block-scaled FP8 can be run: copy the whole checkpoint, with its quantization_config."
            )


def _read_headers(store: Store) -> dict[str, Blob]:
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
