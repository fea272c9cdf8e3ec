"""The kernels in numpy: what the C ones must give, bit for bit, and what runs where they could not be built.

Arrays are matrices of bits, with no gaps in a row. The types are bf16, fp16 and fp32.
"""

import functools

import numpy as np

from reshard.dtypes import Pattern, Values, numeric

Pair = tuple[int, int]
_ROW_SEED = 0x7265736861726421
_WORD_SEED = 0x776F726473212121
_SIGN = np.uint32(1 << 31)
_QUIET = np.uint32(0x7FC00000)
_LOOKUP_ELEMENTS = 1 << 16  # indices for this many stay in the cache


def digest(bits: Values, top: int, left: int, /) -> int:
    """A box's share of its tensor's digest. `left` is in bytes."""
    right = left + bits.shape[1] * bits.itemsize
    if left % 4 or right % 4 or not bits.flags.aligned:
        words = np.zeros((len(bits), -(-right // 4) - left // 4), "<u4")
        first = left % 4 // bits.itemsize
        words.view(bits.dtype)[:, first : first + bits.shape[1]] = bits
    else:
        words = bits.view("<u4")
    by_row = np.einsum("rw,w->r", words, _weights(_WORD_SEED, left // 4, words.shape[1]), dtype=np.uint64)
    return int(np.dot(by_row, _weights(_ROW_SEED, top, len(bits))))


def scan(bits: Values, top: int, left: int, pattern: Pattern, /) -> tuple[int, bool, bool]:
    """The digest, whether any element is not zero, and whether any is special."""
    zero, magnitude, special = pattern
    # The first row nearly always settles it.
    nonzero = ((bits[:1] ^ zero) & magnitude).any() or ((bits ^ zero) & magnitude).any()
    any_special = special and (bits & special).max(initial=0) == special
    return digest(bits, top, left), bool(nonzero), bool(any_special)


@functools.lru_cache(32)
def _weights(seed: int, first: int, count: int) -> Values:
    mixed = np.arange(first + 1, first + count + 1, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    weights: Values = mixed ^ (mixed >> np.uint64(31)) | np.uint64(1)
    return weights


def cast(bits: Values, dtype: str, out: Values, to: str, /) -> bool:
    """To the nearest, and a tie to even. Returns whether a finite value was too large for fp16."""
    values = _floats(bits, dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(out.view(numeric(to)), values, "unsafe")
    if to != "fp16":
        return False
    special = out & 0x7C00 == 0x7C00
    if not special.any():
        return False
    nan = np.isnan(values)
    wide = values.view(np.uint32)[nan]  # some CPUs would make it quiet
    out[nan] = (wide & _SIGN) >> 16 | 0x7C00 | np.maximum(wide >> 13 & 0x3FF, 1)
    return bool(np.isfinite(values[special]).any())


def _floats(bits: Values, dtype: str) -> Values:
    with np.errstate(invalid="ignore"):
        values = bits.view(numeric(dtype)).astype(np.float32, copy=False)
    if dtype != "fp16":
        return values
    nan = bits & 0x7FFF > 0x7C00
    if nan.any():
        wide = bits[nan].astype(np.uint32)
        values.view(np.uint32)[nan] = wide << 16 & _SIGN | 0x7F800000 | (wide & 0x3FF) << 13
    return values


def _e4m3() -> Values:
    """The value of each code: a sign, four bits of exponent and three of mantissa."""
    exponent, mantissa = np.divmod(np.arange(127), 8)
    leading_one = np.where(exponent > 0, 8.0, 0.0)
    sizes = np.append(np.ldexp(mantissa + leading_one, np.maximum(exponent, 1) - 10), np.nan)
    return np.concatenate([sizes, -sizes]).astype(np.float32)


E4M3 = _e4m3()


def decode(
    codes: Values, levels: Values | None, scales: Values, block: Pair, corner: Pair, out: Values, to: str, /
) -> bool:
    """Each code's level times its block's scale, rounded once. Returns as `cast` does.

    With 16 levels a byte has two codes, the low half first; with none it is e4m3. `corner` is where the first code
    lies in its block.
    """
    top, left = corner
    height, width = block
    rows = (np.arange(out.shape[0]) + top) // height  # the block of each
    columns = (np.arange(out.shape[1]) + left) // width
    if levels is not None:
        pairs = np.stack([np.tile(levels, 16), levels.repeat(16)], 1)  # of each byte
        unpacked = pairs.take(codes, 0).reshape(len(codes), -1)
        return cast(_product(unpacked[:, : out.shape[1]], scales.take(columns, 1)[rows]), "fp32", out, to)
    if to == "fp16" or height * width < 1024:  # fp16 may overflow only on codes that are in use
        return cast(_product(E4M3.take(codes), scales.take(columns, 1)[rows]), "fp32", out, to)
    _look_up(codes, scales, rows, columns, out, to)
    return False


def _look_up(codes: Values, scales: Values, rows: Values, columns: Values, out: Values, to: str) -> None:
    """Decode e4m3 by a table of each block's 256 values, which is several times faster than multiplying."""
    step = max(_LOOKUP_ELEMENTS // codes.shape[1], 1)
    indices = np.empty((min(step, len(codes)), codes.shape[1]), "<i8")
    indices[:] = columns * 256
    low_bytes = indices.view(np.uint8)[:, ::8]  # the rest of each index says whose table it is in
    table = np.empty((scales.shape[1], 256), out.dtype)
    for number, row_scales in enumerate(scales):
        cast(_product(E4M3, row_scales[:, None]), "fp32", table, to)
        first, last = np.searchsorted(rows, (number, number + 1))
        for top in range(first, last, step):
            count = min(step, last - top)
            low_bytes[:count] = codes[top : top + count]
            table.take(indices[:count], out=out[top : top + count], mode="wrap")


def _product(levels: Values, scales: Values) -> Values:
    """A NaN has its level's sign, since CPUs disagree on the sign of one that they make."""
    with np.errstate(over="ignore", invalid="ignore"):
        values = levels * scales.view(np.float32)
    bits: Values = values.view(np.uint32)
    nan = np.isnan(values)
    if not nan.any():
        return bits
    return np.where(nan, levels.view(np.uint32) & _SIGN | _QUIET, bits)


def largest(bits: Values, dtype: str, block: Pair, out: Values, /) -> None:
    """The largest magnitude in each block, in fp32. NaN counts as the largest."""
    sizes = _floats(bits, dtype).view(np.uint32) & ~_SIGN
    for axis in (1, 0):
        sizes = np.maximum.reduceat(sizes, np.arange(0, sizes.shape[axis], block[axis]), axis)
    out.view(np.uint32)[...] = sizes


def encode(
    bits: Values, dtype: str, scales: Values, block: Pair, grid: Values | None, through_bf16: bool, out: Values, /
) -> tuple[float, float, float]:
    """The code of each value over its block's scale, which is positive. It keeps its sign, and is clamped.

    With no grid the codes are e4m3, rounded to even. `kernels.grid` makes one for codes of four bits.
    Returns the largest error, and the sums of the squared errors and values, whose last digits vary with their order.
    """
    values = _floats(bits, dtype)
    height, width = block
    by_column = scales.view(np.float32).take(np.arange(bits.shape[1]) // width, 1)
    spread = by_column[np.arange(len(bits)) // height]  # each value's scale
    with np.errstate(all="ignore"):
        sizes = np.fmin(np.abs(values / spread), np.float32(448))
    if through_bf16:
        sizes = sizes.astype(numeric("bf16")).astype(np.float32)
    negative = np.signbit(values).view(np.uint8)
    if grid is None:
        steps = sizes.astype(numeric("fp8")).view(np.uint8)
        levels = E4M3.take(steps)
        out[...] = steps | negative << 7
    else:
        steps, levels = _nearest(sizes, grid)
        codes = grid[:16].astype(np.uint8).take(steps | negative << 3)
        out[...] = codes[:, ::2] | codes[:, 1::2] << 4
    with np.errstate(all="ignore"):
        errors = np.abs(np.abs(values) - levels * spread)
        return float(errors.max()), float(np.square(errors).sum(dtype=float)), float(np.square(values).sum(dtype=float))


def _nearest(sizes: Values, grid: Values) -> tuple[Values, Values]:
    """The number of the grid's magnitude that is nearest to each size, and that magnitude."""
    least = grid[17:18].view(np.float32)[0]
    ties_down, ties_directed, mantissa = grid[18:].tolist()
    powers, rest = np.divmod(np.arange(8), 1 << mantissa)
    leading_one = np.where(powers > 0, 2.0**mantissa, 0.0)
    magnitudes = np.ldexp(rest + leading_one, np.maximum(powers - 1, 0) - mantissa).astype(np.float32) * least
    steps = np.zeros(sizes.shape, np.uint8)
    for step, middle in enumerate((magnitudes[:-1] + magnitudes[1:]) / 2):
        tie_goes_up = not ties_down if ties_directed else step % 2 == 1
        steps += sizes >= middle if tie_goes_up else sizes > middle
    return steps, magnitudes.take(steps)


def distance(a: Values, dtype_a: str, b: Values, dtype_b: str, /) -> tuple[float, float, float, int]:
    """The largest difference, the sums of the squared differences and of A's finite squares, and how many differ.

    NaN equals NaN, and any other value is infinitely far from one that is not finite. The arithmetic is in fp64, and
    the sums' last digits vary with their order.
    """
    with np.errstate(invalid="ignore"):
        values = _floats(a, dtype_a).astype(np.float64).ravel()
        others = _floats(b, dtype_b).ravel()
        errors = np.abs(values - others)
        if not np.isfinite(errors.max()):
            errors[np.isnan(errors)] = np.inf
            errors[(values == others) | (np.isnan(values) & np.isnan(others))] = 0
            values[~np.isfinite(values)] = 0
    return float(errors.max()), float(errors @ errors), float(values @ values), int(np.count_nonzero(errors))


def fingerprint(halves: Values, down: int, across: int, /) -> int:
    """The sum of each 16-bit element times `down ** row` and `across ** column`, modulo 2**64."""
    rows, columns = halves.shape
    by_row = np.einsum("rc,c->r", halves, _powers(across, columns), dtype=np.uint64)
    return int(np.dot(by_row, _powers(down, rows)))


def _powers(base: int, count: int) -> Values:
    factors = np.full(count, base, np.uint64)
    factors[0] = 1
    return np.cumprod(factors)


def column_sums(bits: Values, dtype: str, out: Values, /) -> None:
    """Each column's sum in two whole numbers: units of 2**-20, and 2**-30ths of those. Values are below 2**20."""
    scaled = _floats(bits, dtype) * np.float32(2**20)
    high = np.rint(scaled)
    low = np.rint((scaled - high) * np.float32(2**30))
    for row, part in enumerate((high, low)):
        out[row] = part.astype(np.int64).sum(0)


def add(bits: Values, dtype: str, share: float, total: Values | None, out: Values, to: str, /) -> bool:
    """Each value times the share, plus the total so far, which may be `out` itself. Returns as `cast` does.

    Both steps are in fp32, and their result is then rounded. CPUs disagree on the NaN they make, so all are one.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        sums = _floats(bits, dtype) * np.float32(share)
        if total is not None:
            sums += total.view(np.float32)
    np.copyto(sums.view(np.uint32), _QUIET, where=np.isnan(sums))
    return cast(sums.view(np.uint32), "fp32", out, to)


def merge(bits: Values, dtype: str, b: Values, a: Values, scale: float, out: Values, to: str, /) -> bool:
    """The weights plus the scale times the product of two fp32 factors. Returns as `cast` does.

    The product is summed in fp64, from the first term to the last, and is scaled before it is rounded to fp32.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        update = _scaled_product(b.astype(np.float64), a.astype(np.float64), scale)
    return add(bits, dtype, 1, update, out, to)


def _scaled_product(b: Values, a: Values, scale: float) -> Values:
    """A BLAS sums in an order of its own, so each element whose rounding could depend on that is summed again."""
    product = b @ a
    # No two orders of summing differ by as much as this.
    slack = np.outer(np.linalg.norm(b, axis=1) * (len(a) * 2.0**-50), np.linalg.norm(a, axis=0))
    update: Values = ((product - slack) * scale).astype(np.float32)
    highest = ((product + slack) * scale).astype(np.float32)
    rows, columns = np.nonzero((update.view(np.uint32) != highest.view(np.uint32)) | ~np.isfinite(slack))
    sums = np.zeros(len(rows))
    for of_b, of_a in zip(b.T, a, strict=True):
        sums += of_b.take(rows) * of_a.take(columns)
    update[rows, columns] = sums * scale
    return update
