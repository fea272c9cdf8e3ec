"""The check's own reading of quantised tensors, apart from the converter's. A form is one function of FORMS."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from reshard.containers.blob import Blob
from reshard.errors import InputError
from reshard.forward.rank.tensors import Tensor

FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
ACTIVATION_SCALE = re.compile(r".*\.(input|input_global|output|activation|[qkv]|kv|prob)_scale")
Blobs = Mapping[str, Blob]
Settings = Mapping[str, Any]


class Quantised(NamedTuple):
    """A weight that is stored as codes and scales."""

    name: str  # of the weight
    shape: tuple[int, ...]
    kind: str  # as in Precision
    stored: tuple[str, ...]
    decode: Callable[..., Tensor]  # one matrix in fp32, from its part of each stored tensor
    # For a form that a table can have: how many of its rows one row of each stored tensor serves. None is all.
    heights: tuple[int | None, ...] = ()


def _fp8(name: str, blobs: Blobs, settings: Settings) -> Quantised | None:
    if not blobs[name].dtype.startswith("fp8") or name.endswith("_scale"):  # NVFP4's scales are FP8 too
        return None
    shape = blobs[name].shape
    scales = next((key for key in (_v4_scales(name), f"{name}_scale") if key in blobs), f"{name}_scale_inv")
    block = None
    if scales in blobs:
        # The scales of one matrix, as rows and columns. They may be stored as one vector, or one number.
        grid = (*blobs[scales].shape[len(shape) - 2 :], 1, 1)[:2]
        block = next((block for block in _fp8_blocks(shape, settings) if _grid(shape, block) == grid), None)
    if block is None:
        raise InputError(
            f"{name!r} is FP8, and needs {scales!r} in a shape that its config explains. "
            "Copy the whole checkpoint, with its quantization_config."
        )

    def decode(codes: Tensor, factors: Tensor) -> Tensor:
        values = codes.float()
        for band, row in zip(values.split(block[0]), _factors(factors).reshape(-1, grid[1]), strict=True):
            band *= row.repeat_interleave(block[1])[: band.shape[1]]
        return values

    heights = (1, block[0] if grid[0] > 1 else None)
    return Quantised(name, shape, "fp8", (name, scales), decode, heights)


def _fp8_blocks(shape: Sequence[int], settings: Settings) -> list[Sequence[int]]:
    """The rows and columns that one scale may cover: first what the config states, then what is usual."""
    groups = [group.get("weights") or {} for group in (settings.get("config_groups") or {}).values()]
    stated = [settings.get("weight_block_size"), *(group.get("block_structure") for group in groups)]
    blocks = [block for block in stated if block]
    blocks += [(1, group["group_size"]) for group in groups if group.get("group_size")]
    return [*blocks, (1, 32), (1, shape[-1]), shape[-2:]]


def _grid(shape: Sequence[int], block: Sequence[int]) -> tuple[int, int]:
    """How many such blocks cover a matrix, down and across."""
    return math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1])


def _fp8_by_head(name: str, blobs: Blobs, settings: Settings) -> Quantised | None:
    """MiMo-V2's keys and values: those of one KV head were cut into blocks together, the keys' rows first."""
    module, _, leaf = name.removesuffix(".weight").rpartition(".")
    pair = [f"{module}.k_proj.weight", f"{module}.v_proj.weight"]
    scales = [f"{weight}_scale_inv" for weight in pair]
    block = settings.get("weight_block_size")
    if name not in pair or not block or not all(key in blobs and len(blobs[key].shape) == 2 for key in pair + scales):
        return None
    rows = [blobs[weight].shape[0] for weight in pair]
    scale_rows = [blobs[key].shape[0] for key in scales]
    if scale_rows[0] == math.ceil(rows[0] / block[0]):
        return None
    fitting = [heads for heads in range(2, scale_rows[0] + 1) if _is_cut_by_head(heads, rows, scale_rows, block[0])]
    if not fitting:
        return None
    if len(fitting) > 1:
        raise InputError(f"{name!r} is FP8 by KV head, and its scales fit {fitting} heads alike. Use --verify bytes.")
    heads = fitting[0]
    first = 0 if leaf == "k_proj" else rows[0] // heads

    def decode(codes: Tensor, of_keys: Tensor, of_values: Tensor) -> Tensor:
        by_head = torch.cat([_factors(part).unflatten(0, (heads, -1)) for part in (of_keys, of_values)], 1)
        by_row = by_head.repeat_interleave(block[0], 1)[:, first : first + len(codes) // heads].flatten(0, 1)
        return codes.float() * by_row.repeat_interleave(block[1], 1)[:, : codes.shape[1]]

    return Quantised(name, blobs[name].shape, "fp8", (name, *scales), decode)


def _is_cut_by_head(heads: int, rows: Sequence[int], scale_rows: Sequence[int], height: int) -> bool:
    """Whether keys and values with these rows would have these rows of scales."""
    if rows[0] % heads or rows[1] % heads:
        return False
    with_keys = heads * math.ceil(rows[0] // heads / height)
    in_all = heads * math.ceil(sum(rows) // heads / height)
    return (with_keys, in_all) == (scale_rows[0], sum(scale_rows))


def _gpt_oss_fp4(name: str, blobs: Blobs, settings: Settings) -> Quantised | None:
    """gpt-oss's MXFP4, which is stored by output, though the weight is [experts, inputs, outputs]."""
    stem = name.removesuffix("_blocks")
    shape = blobs[name].shape
    if stem == name or f"{stem}_scales" not in blobs or len(shape) != 4:
        return None

    def decode(codes: Tensor, exponents: Tensor) -> Tensor:
        return _decode_mxfp4(codes.flatten(1), exponents).T

    experts, outputs, blocks, block_bytes = shape
    return Quantised(stem, (experts, blocks * block_bytes * 2, outputs), "mxfp4", (name, f"{stem}_scales"), decode)


def _packed_fp4(name: str, blobs: Blobs, settings: Settings) -> Quantised | None:
    """MXFP4, or NVFP4, whose scale for the tensor multiplies in ModelOpt and divides in compressed-tensors."""
    stem = name.removesuffix("_packed")
    scales = next((key for key in (_v4_scales(name), f"{stem}_scale") if key in blobs), None)
    if blobs[name].dtype not in ("int8", "uint8") or scales is None:
        return None
    shape = (*blobs[name].shape[:-1], 2 * blobs[name].shape[-1])
    for ending, join in (("_scale_2", torch.mul), ("_global_scale", torch.div)):
        if stem + ending in blobs:
            stored = (name, scales, stem + ending)
            return Quantised(stem, shape, "nvfp4", stored, partial(_decode_nvfp4, join), (1, 1, None))
    if blobs[scales].dtype not in ("uint8", "e8m0"):
        return None
    return Quantised(stem, shape, "mxfp4", (name, scales), _decode_mxfp4, (1, 1))


def _decode_nvfp4(join: Callable[..., Tensor], codes: Tensor, scales: Tensor, tensor_scale: Tensor) -> Tensor:
    return _scaled(_fp4(codes), join(scales.float(), tensor_scale))


def _decode_mxfp4(codes: Tensor, exponents: Tensor) -> Tensor:
    return _scaled(_fp4(codes), exponents)


def _packed_int4(name: str, blobs: Blobs, settings: Settings) -> Quantised | None:
    stem = name.removesuffix("_packed")
    stored = (name, f"{stem}_scale", f"{stem}_shape")
    if stem == name or blobs[name].dtype != "int32" or not all(part in blobs for part in stored):
        return None
    shape = (*blobs[name].shape[:-1], 8 * blobs[name].shape[-1])
    return Quantised(stem, shape, "int4", stored, _decode_int4, (1, 1, None))


def _decode_int4(codes: Tensor, scales: Tensor, shape: Tensor) -> Tensor:
    return _scaled(_nibbles(codes) - 8.0, scales)


FORMS = (_fp8_by_head, _fp8, _gpt_oss_fp4, _packed_fp4, _packed_int4)  # the first that fits is taken


def find_quantised(blobs: Blobs, settings: Settings) -> dict[str, Quantised]:
    """By name, the weights that these arrays hold in a quantised form. `settings` is the quantization_config."""
    weights = {}
    for name in blobs:
        for form in FORMS:
            if weight := form(name, blobs, settings):
                weights[weight.name] = weight
                break
    return weights


def _v4_scales(name: str) -> str:
    """DeepSeek-V4's name for a weight's scales."""
    return f"{name.removesuffix('.weight')}.scale"


def _factors(scales: Tensor) -> Tensor:
    """Scales in fp32. Bytes are exponents."""
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def _nibbles(codes: Tensor) -> Tensor:
    """The 4-bit codes of each row. A byte holds two, the low half first."""
    pairs = codes.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(1)


def _fp4(codes: Tensor) -> Tensor:
    values = torch.tensor([*FP4_MAGNITUDES, *(-value for value in FP4_MAGNITUDES)], device=codes.device)
    return values[_nibbles(codes).int()]


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    """Each row is as many equal groups as it has scales."""
    return (values.unflatten(1, (scales.shape[1], -1)) * _factors(scales)[..., None]).flatten(1)
