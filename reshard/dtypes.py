"""Element types, under the short names that reshard uses and the names that each file format uses."""

import functools
import importlib
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Values = NDArray[Any]


class DType(NamedTuple):
    size: int
    torch: str
    safetensors: str
    storage: str | None  # torch's typed storage class; newer types have none


DTYPES = {
    "fp64": DType(8, "float64", "F64", "DoubleStorage"),
    "fp32": DType(4, "float32", "F32", "FloatStorage"),
    "bf16": DType(2, "bfloat16", "BF16", "BFloat16Storage"),
    "fp16": DType(2, "float16", "F16", "HalfStorage"),
    "fp8": DType(1, "float8_e4m3fn", "F8_E4M3", None),
    "fp8_e5m2": DType(1, "float8_e5m2", "F8_E5M2", None),
    "e8m0": DType(1, "float8_e8m0fnu", "F8_E8M0", None),
    "int64": DType(8, "int64", "I64", "LongStorage"),
    "int32": DType(4, "int32", "I32", "IntStorage"),
    "int16": DType(2, "int16", "I16", "ShortStorage"),
    "int8": DType(1, "int8", "I8", "CharStorage"),
    "uint8": DType(1, "uint8", "U8", "ByteStorage"),
    "bool": DType(1, "bool", "BOOL", "BoolStorage"),
}
# A header may list these, so that a buffer of such a type can be dropped. No value of them is ever read.
OPAQUE = {
    "complex32": DType(4, "complex32", "", None),
    "complex64": DType(8, "complex64", "C64", "ComplexFloatStorage"),
    "complex128": DType(16, "complex128", "", "ComplexDoubleStorage"),
    "uint16": DType(2, "uint16", "U16", None),
    "uint32": DType(4, "uint32", "U32", None),
    "uint64": DType(8, "uint64", "U64", None),
    "float8_e4m3fnuz": DType(1, "float8_e4m3fnuz", "F8_E4M3FNUZ", None),
    "float8_e5m2fnuz": DType(1, "float8_e5m2fnuz", "F8_E5M2FNUZ", None),
}
_LISTED = DTYPES | OPAQUE
SIZE = {name: dtype.size for name, dtype in _LISTED.items()}
FROM_TORCH = {dtype.torch: name for name, dtype in _LISTED.items()}
FROM_SAFETENSORS = {dtype.safetensors: name for name, dtype in _LISTED.items() if dtype.safetensors}
FROM_STORAGE = {dtype.storage: name for name, dtype in _LISTED.items() if dtype.storage}
PLAIN_FLOATS = ("bf16", "fp16", "fp32", "fp64")
INTEGERS = ("int64", "int32")

# Movers hold every element as an unsigned integer, so that a copy cannot alter a NaN.
BITS: dict[str, np.dtype[Any]] = {name: np.dtype(f"<u{SIZE[name]}") for name in DTYPES}


class Pattern(NamedTuple):
    """How to tell from an element's bits whether it is zero, and whether it is NaN or infinite."""

    zero: int  # the bits of a zero
    magnitude: int  # those of them that count
    special: int  # all set in NaN and in infinity, and in no number. 0 for a type that has neither


PATTERNS = {name: Pattern(0, 256 ** SIZE[name] - 1, 0) for name in DTYPES} | {
    "fp64": Pattern(0, 0x7FFF_FFFF_FFFF_FFFF, 0x7FF0_0000_0000_0000),
    "fp32": Pattern(0, 0x7FFF_FFFF, 0x7F80_0000),
    "bf16": Pattern(0, 0x7FFF, 0x7F80),
    "fp16": Pattern(0, 0x7FFF, 0x7C00),
    "fp8": Pattern(0, 0x7F, 0x7F),
    "fp8_e5m2": Pattern(0, 0x7F, 0x7C),
    "e8m0": Pattern(0, 0xFF, 0xFF),
}
# What arithmetic sets in a NaN, and infinity lacks.
QUIET_NAN = {"fp64": 0x7FF8_0000_0000_0000, "fp32": 0x7FC0_0000, "bf16": 0x7FC0, "fp16": 0x7E00}


def main_dtype(counts: Iterable[tuple[str, int]]) -> str | None:
    """The plain float that most values have, from pairs of a type and a number of values. None if none has one."""
    values: Counter[str] = Counter()
    for dtype, count in counts:
        if dtype in PLAIN_FLOATS:
            values[dtype] += count
    return values.most_common(1)[0][0] if values else None


@functools.cache
def numeric(dtype: str) -> np.dtype[Any]:
    """The numpy type that gives the bits their value."""
    name = DTYPES[dtype].torch
    # ml_dtypes takes half a second to import, and neither a copy nor a native kernel needs it.
    kind: type[np.generic] = getattr(np, name, None) or getattr(importlib.import_module("ml_dtypes"), name)
    return np.dtype(kind)
