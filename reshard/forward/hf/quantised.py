"""The check's own reading of quantised tensors, apart from the converter's. A form is one function of FORMS."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.forward.tensors import Tensor

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
Blobs = Mapping[str, Blob]
Settings = Mapping[str, Any]


class Quantised(NamedTuple):
    name: str  # of the weight
    shape: tuple[int, ...]
    kind: str  # as in Precision
    stored: tuple[str, ...]
    decode: Callable[..., Tensor]  # one matrix in fp32, from its part of each stored tensor


def _block_fp8(name: str, blobs: Blobs, settings: Settings) -> Quantised | None:
    if not blobs[name].dtype.startswith("fp8"):
        return None
    shape, (rows, columns) = blobs[name].shape, settings.get("weight_block_size") or (128, 128)
    scales = _v4_scales(name) if _v4_scales(name) in blobs else f"{name}_scale_inv"
    wanted = (*shape[:-2], *(-(-size // block) for size, block in zip(shape[-2:], (rows, columns), strict=False)))
    if scales not in blobs or blobs[scales].shape != wanted:
        raise InputError(
            f"{name!r} is FP8, and needs {scales!r} of the shape {list(wanted)}. "
            "Only block-scaled FP8 can be run: copy the whole checkpoint, with its quantization_config."
        )

    def decode(codes: Tensor, factors: Tensor) -> Tensor:
        values = codes.float()
        for band, row in zip(values.split(rows), factors.float(), strict=True):
            band *= row.repeat_interleave(columns)[: band.shape[1]]
        return values

    return Quantised(name, shape, "fp8", (name, scales), decode)


def _gpt_oss_fp4(name: str, blobs: Blobs, settings: Settings) -> Quantised | None:
    """Stored by output, though the weight is [experts, inputs, outputs]."""
    stem, shape = name.removesuffix("_blocks"), blobs[name].shape
    if stem == name or f"{stem}_scales" not in blobs or len(shape) != 4:
        return None

    def decode(codes: Tensor, exponents: Tensor) -> Tensor:
        return _scaled(_fp4(codes.flatten(1)), torch.exp2(exponents.float() - 127)).T

    return Quantised(stem, (shape[0], shape[2] * shape[3] * 2, shape[1]), "mxfp4", (name, f"{stem}_scales"), decode)


def _v4_fp4(name: str, blobs: Blobs, settings: Settings) -> Quantised | None:
    if blobs[name].dtype != "int8" or _v4_scales(name) not in blobs:
        return None
    shape = (*blobs[name].shape[:-1], 2 * blobs[name].shape[-1])
    return Quantised(name, shape, "mxfp4", (name, _v4_scales(name)), lambda codes, by: _scaled(_fp4(codes), by))


def _packed_int4(name: str, blobs: Blobs, settings: Settings) -> Quantised | None:
    stem = name.removesuffix("_packed")
    stored = (name, f"{stem}_scale", f"{stem}_shape")
    if stem == name or blobs[name].dtype != "int32" or not all(part in blobs for part in stored):
        return None
    shape = (*blobs[name].shape[:-1], 8 * blobs[name].shape[-1])
    return Quantised(stem, shape, "int4", stored, lambda codes, by, _: _scaled(_nibbles(codes) - 8.0, by))


FORMS = (_block_fp8, _gpt_oss_fp4, _v4_fp4, _packed_int4)


def _v4_scales(name: str) -> str:
    return f"{name.removesuffix('.weight')}.scale"


def _nibbles(codes: Tensor) -> Tensor:
    """A byte holds two, the low half first."""
    pairs = codes.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


def _fp4(codes: Tensor) -> Tensor:
    return torch.tensor([*FP4_MAGNITUDES, *(-value for value in FP4_MAGNITUDES)])[_nibbles(codes).int()]


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    """Each row is as many equal groups as it has scales."""
    return (values.unflatten(1, (scales.shape[1], -1)) * scales.float()[..., None]).flatten(1)
