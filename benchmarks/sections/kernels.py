"""Each kernel on one core, band by band as a mover calls it, beside memcpy of the wider side in the same bands."""

import functools
import itertools
import time
from collections.abc import Callable

import numpy as np

from benchmarks.harness import Bench, Run
from reshard import kernels
from reshard.dtypes import BITS
from reshard.kernels import loops

ROWS = 16384
COLUMNS = 7168
BAND = 32  # far more than any cache holds
LEVELS = np.arange(16, dtype=np.float32)
GRID = kernels.grid(range(16), 6, 1, 1, "even")


def banded(call: Callable[[slice], object]) -> Run:
    started = time.perf_counter()
    for top in range(0, ROWS, BAND):
        call(slice(top, top + BAND))
    return {"wall": time.perf_counter() - started}


def run(bench: Bench) -> None:
    random = np.random.default_rng(0)
    usual = np.tile(random.normal(0, 0.02, (BAND, COLUMNS)).astype(np.float32), (ROWS // BAND, 1))
    held, tiny, out = ({name: np.ones(usual.shape, BITS[name]) for name in kernels.TYPES} for _ in range(3))
    for name in kernels.TYPES:
        loops.cast(usual, "fp32", held[name], name)
        loops.cast(usual * np.float32(1e-4), "fp32", tiny[name], name)  # subnormal in fp16
    codes = random.integers(0, 127, usual.shape, np.uint8)
    halves = np.ascontiguousarray(codes[:, ::2])

    def cast(values: dict, a: str, b: str, rows: slice) -> None:
        loops.cast(values[a][rows], a, out[b][rows], b)

    def decode(stored: np.ndarray, levels: np.ndarray | None, block: tuple[int, int]) -> Callable[[slice], object]:
        scales = np.full((-(-BAND // block[0]), COLUMNS // block[1]), 0.01, np.float32)
        return lambda rows: loops.decode(stored[rows], levels, scales, block, (0, 0), out["bf16"][rows], "bf16")

    def encode(stored: np.ndarray, grid: np.ndarray | None, block: tuple[int, int]) -> Callable[[slice], object]:
        scales = np.empty((-(-BAND // block[0]), COLUMNS // block[1]), np.float32)

        def both(rows: slice) -> None:
            loops.largest(held["bf16"][rows], "bf16", block, scales)
            loops.encode(held["bf16"][rows], "bf16", scales, block, grid, False, stored[rows])

        return both

    wide = {name: lambda rows, name=name: np.copyto(out[name][rows], held[name][rows]) for name in ("bf16", "fp32")}
    reading = {
        "digest": lambda rows: loops.digest(held["bf16"][rows], rows.start, 0),
        "block FP8 to bf16": decode(codes, None, (128, 128)),
        "MXFP8 to bf16": decode(codes, None, (1, 32)),
        "MXFP4 or int4 to bf16": decode(halves, LEVELS, (1, 32)),
        "NVFP4 to bf16": decode(halves, LEVELS, (1, 16)),
        **{f"{a} to {b}": functools.partial(cast, held, a, b) for a, b in itertools.permutations(kernels.TYPES, 2)},
        "tiny bf16 to fp16": functools.partial(cast, tiny, "bf16", "fp16"),
    }
    writing = {
        "bf16 to block FP8": encode(codes.copy(), None, (128, 128)),
        "bf16 to MXFP4 or int4": encode(halves.copy(), GRID, (1, 32)),
    }
    bench.interleave({name: functools.partial(banded, call) for name, call in (wide | reading | writing).items()})
    for name in reading | writing:
        share = bench.ratio("fp32" if "fp32" in name else "bf16", name)
        bench.figure(f"{name} with {kernels.NAME}, share of memcpy", share, at_least=0.7 if name in reading else None)
    bench.figure("memcpy, GB a second", held["bf16"].nbytes / 1e9 / bench.median("bf16"))
