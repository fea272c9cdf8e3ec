"""Calls of every kernel on hard values. As a program, it holds a build of the extension against the twin."""

import importlib.util
import itertools
import sys

import numpy as np

from reshard import kernels
from reshard.dtypes import BITS, PATTERNS, Pattern, numeric
from reshard.kernels import twin
from reshard.ops import quantise
from reshard.ops.dequantise import LEVELS

SETS = ("portable", "avx2", "avx512")
HALVES = np.arange(1 << 16, dtype=np.uint16)
BLOCKS = [(1, 16), (1, 32), (128, 128), (5, 6), (3, 50), (1, 1 << 40), (1 << 40, 1 << 40)]
SCALES = [1, 0, -1.5, 1e-45, 3e-40, 1e-38, 146.2, 146.3, 1.3e36, 1.4e36, 7.6e35, 3e38, np.inf, -np.inf, np.nan]
GRIDS = [None, *quantise.GRIDS.values()]


def every_value(dtype):
    """All 65,536. In fp32: every bf16 and fp16, the ties between them, and the neighbours of each."""
    if dtype != "fp32":
        return HALVES
    with np.errstate(invalid="ignore"):
        halves = HALVES.view(np.float16).astype(np.float32)
        ties = (halves[:-1] + halves[1:]) / 2
    exact = np.concatenate([HALVES.astype(np.uint32) << 16, halves.view(np.uint32), ties.view(np.uint32)])
    steps = np.array([0, 1, -1, 0x7FFF, 0x8000, 0x8001, 0x0FFF, 0x1000]).astype(np.uint32)
    return (exact[:, None] + steps).reshape(-1)


def shaped(flat, columns):
    """With gaps between its rows, an odd address, and nothing after its last element."""
    rows, step = -(-len(flat) // columns), (columns + 3) * flat.itemsize
    room = np.zeros(1 + (rows - 1) * step + columns * flat.itemsize, np.uint8)
    matrix = np.ndarray((rows, columns), flat.dtype, room, 1, (step, flat.itemsize))
    matrix[...] = np.resize(flat, matrix.shape)
    return matrix


def blank(shape, dtype):
    return np.full(shape, 0x55, dtype)


def grid_of(shape, block, corner=(0, 0)):
    return [-(-(count + at) // size) for count, at, size in zip(shape, corner, block, strict=True)]


def digest():
    random = np.random.default_rng(0)
    for size, columns, left in itertools.product((1, 2, 4, 8), (1, 2, 3, 37, 64, 8200), range(4)):
        bits = random.integers(0, 256, 3 * columns * size, np.uint8).view(f"<u{size}")
        yield shaped(bits, columns), (1 << 33) + left, left * size + (columns % 2 << 34)


def scan():
    """Zeros with one other element: at each place of a row, so in a vector, and before and after the vectors."""
    patterns = [(BITS[dtype], pattern) for dtype, pattern in PATTERNS.items()]
    patterns += [(BITS["int32"], Pattern(0x88888888, 0xFFFFFFFF, 0)), (BITS["bf16"], Pattern(0xBF80, 0xFFFF, 0x7F80))]
    for (kind, pattern), (columns, left) in itertools.product(patterns, ((1, 1), (70, 0), (70, 3), (8300, 1))):
        sign = 1 << 8 * kind.itemsize - 1
        largest_number = max(pattern.special - 1, 0)
        for place in range(0, columns, 1 if columns < 100 else 1037):
            for value in (pattern.zero, sign, 1, pattern.special, pattern.special | sign, largest_number):
                bits = shaped(np.full(3 * columns, pattern.zero, kind), columns)
                bits[place % 3, -1 - place] = value
                yield bits, 5, left * kind.itemsize, pattern
    for dtype in ("bf16", "fp16"):  # no number is taken for a special one, whatever its neighbours
        numbers = HALVES[HALVES & PATTERNS[dtype].special != PATTERNS[dtype].special]
        yield shaped(np.random.default_rng(5).permutation(numbers), 333), 0, 0, PATTERNS[dtype]


def cast():
    for dtype, to, columns in itertools.product(kernels.TYPES, kernels.TYPES, (4096, 37)):
        if dtype != to:
            bits = shaped(every_value(dtype), columns)
            yield bits, dtype, blank(bits.shape, BITS[to]), to
    for value in (65519.996, 65520, -65520, np.inf, np.nan):
        yield np.full((1, 1), value, np.float32).view(np.uint32), "fp32", blank((1, 1), np.uint16), "fp16"


def decode():
    random = np.random.default_rng(1)
    ties = (1 + np.arange(512) / 256) * 2.0**-7
    every = np.concatenate([SCALES, ties, np.exp(random.uniform(-30, 30, 500))]).astype(np.float32)
    for levels, to in itertools.product((None, *LEVELS.values()), kernels.TYPES):
        codes = np.tile(np.arange(256, dtype=np.uint8), (len(every), 1))
        out = blank((len(every), 256 if levels is None else 512), BITS[to])
        yield codes, levels, every[:, None], (1, 1024), (0, 0), out, to
        for block, columns, corner in itertools.product(BLOCKS, (1, 259), ((0, 0), (2, 3), (4, 4))):
            corner = corner[0] % block[0], corner[1]
            width = columns if levels is None else (columns + 1) // 2
            codes = shaped(random.integers(0, 256, 131 * width, np.uint8), width)
            scales = random.choice(every[: 40 if corner[1] else 6], grid_of((131, columns), block, corner))
            yield codes, levels, scales, block, corner, blank((131, columns), BITS[to]), to


def largest():
    for dtype, block, columns in itertools.product(kernels.TYPES, BLOCKS, (1, 259)):
        bits = shaped(np.random.default_rng(2).permutation(every_value(dtype))[: 300 * columns], columns)
        yield bits, dtype, block, blank(grid_of(bits.shape, block), np.uint32)


def encode():
    random = np.random.default_rng(3)
    for dtype, (grid, through) in itertools.product(kernels.TYPES, [(None, True), *((one, False) for one in GRIDS)]):
        flat, packing = every_value(dtype), 1 if grid is None else 2
        for block in [(1, 1 << 40), *BLOCKS]:
            bits = shaped(flat if block is BLOCKS[0] or dtype != "fp32" else flat[::23], 262)
            scales = np.exp(random.uniform(-12, 3, grid_of(bits.shape, block))).astype(np.float32)
            scales.flat[::2] = 1
            yield bits, dtype, scales, block, grid, through, blank((len(bits), 262 // packing), np.uint8)


def distance():
    """Each value against itself, against its neighbour and against any other; with NaN and infinity, and without."""
    random = np.random.default_rng(4)
    for dtype, other, columns in itertools.product(kernels.TYPES, kernels.TYPES, (1, 259)):
        a = random.permutation(every_value(dtype))[: 70 * columns]
        same = blank((1, len(a)), BITS[other])
        twin.cast(a[None], dtype, same, other)
        for b in (same[0], same[0] ^ 1, random.permutation(every_value(other))[: len(a)]):
            yield shaped(a, columns), dtype, shaped(b, columns), other
            yield shaped(finite(a, dtype), columns), dtype, shaped(finite(b, other), columns), other


def finite(bits, dtype):
    special = PATTERNS[dtype].special
    return np.where(bits & special == special, 0, bits)


def fingerprint():
    for columns in (1, 37, 4100):
        yield shaped(HALVES[::-1][: 5 * columns], columns), 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9


def column_sums():
    for dtype, columns in itertools.product(kernels.TYPES, (1, 259)):
        bits = np.random.default_rng(8).permutation(every_value(dtype))[:65536]
        with np.errstate(invalid="ignore"):
            small = np.abs(bits.view(numeric(dtype)).astype(np.float32)) < 2**20
        yield shaped(bits[small], columns), dtype, blank((2, columns), np.int64)


def add():
    random = np.random.default_rng(6)
    for dtype, to, share in itertools.product(kernels.TYPES, kernels.TYPES, (1 / 3, -0.0, 1e-30, 1e30)):
        bits = shaped(random.permutation(every_value(dtype))[:65536], 259)
        for total in (None, shaped(random.choice(every_value("fp32"), bits.size), 259)):
            yield bits, dtype, share, total, blank(bits.shape, BITS[to]), to


def factor(random, shape, kind):
    """Terms that cancel make a sum depend on its order, and short ones make it a tie."""
    values = random.normal(0, 1, shape).astype(np.float32)
    if kind == "cancelling":
        values = random.choice(np.float32([2**30, -(2**30), 1.1, 0, -0.0]), shape)
    elif kind == "short":
        values = (values.view(np.uint32) & 0xFFFF0000).view(np.float32)
    elif kind == "extreme":
        values.flat[::97] = random.choice(SCALES, len(values.flat[::97]))
    return shaped(values.reshape(-1), shape[1])


def merge():
    random = np.random.default_rng(7)
    types = itertools.cycle(itertools.product(kernels.TYPES, kernels.TYPES))
    sizes = [(1, 1, 1), (6, 16, 32), (13, 3, 1100), (7, 130, 291), (5, 1100, 70)]
    for (rows, rank, columns), kind in itertools.product(sizes, ("usual", "cancelling", "short", "extreme")):
        b, a = factor(random, (rows, rank), kind), factor(random, (rank, columns), kind)
        dtype, to = next(types)
        bits = shaped(random.choice(every_value(dtype), rows * columns), columns)
        yield bits, dtype, b, a, 0.3, blank(bits.shape, BITS[to]), to
        yield np.zeros_like(bits), dtype, b, a, -2.0, blank(bits.shape, BITS["fp32"]), "fp32"


KERNELS = (digest, scan, cast, decode, largest, encode, distance, fingerprint, column_sums, add, merge)
CASES = {case.__name__: case for case in KERNELS}
WRITTEN = {"cast": 2, "decode": 5, "largest": 3, "encode": 6, "column_sums": 2, "add": 4, "merge": 5}


def outcome(loops, name, arguments):
    arguments = [a.copy() if at == WRITTEN.get(name) else a for at, a in enumerate(arguments)]
    result = getattr(loops, name)(*arguments)
    if name == "distance":  # the last digits of its sums vary
        largest, *sums, unequal = result
        return largest, [f"{total:.8e}" for total in sums], unequal
    return None if name == "encode" else result, arguments[WRITTEN[name]].tobytes() if name in WRITTEN else b""


def disagreements(native, name):
    """The instruction set and number of each call in which the two differ."""
    for number, arguments in enumerate(CASES[name]()):
        wanted = outcome(twin, name, arguments)
        for asked in SETS:
            if native.choose(asked) == asked and outcome(native, name, arguments) != wanted:
                yield asked, number


if __name__ == "__main__":
    spec = importlib.util.spec_from_file_location("_native", sys.argv[1])
    built = importlib.util.module_from_spec(spec)
    found = [(name, *case) for name in sys.argv[2:] for case in disagreements(built, name)]
    sys.exit(f"They differ: {found}" if found else 0)
