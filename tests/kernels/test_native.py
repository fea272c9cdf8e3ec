"""The C kernels against their numpy twins, with each instruction set that this CPU has."""

import os
import shutil
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

import numpy as np
import pytest

from reshard import kernels
from reshard.kernels import _native as native
from tests.kernels import cases

SOURCES = Path(kernels.__file__).parent


@pytest.fixture(autouse=True)
def as_it_was():
    yield
    native.choose(kernels.NAME)


@pytest.mark.parametrize("name", cases.CASES)
def test_it_gives_the_bits_of_its_twin(name):
    assert not list(cases.disagreements(native, name))


@pytest.mark.parametrize("grid", cases.GRIDS)
def test_it_measures_the_error_that_its_twin_does(grid):
    values = np.random.default_rng(0).normal(0, 1, (70, 262)).astype(np.float32)
    scales, out = np.full((70, 9), 0.4, np.float32), np.empty((70, 262 if grid is None else 131), np.uint8)
    wanted = kernels.twin.encode(values, "fp32", scales, (1, 32), grid, False, out)
    assert wanted[2] == pytest.approx((values**2).sum(), rel=1e-5) and 0 < wanted[1] < wanted[2] / 20
    for name in cases.SETS:
        native.choose(name)
        assert native.encode(values, "fp32", scales, (1, 32), grid, False, out) == pytest.approx(wanted, rel=1e-5)


def test_the_best_instruction_set_is_chosen():
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert native.choose("") == ("avx512" if "avx512bw" in flags else "avx2" if "avx2" in flags else "portable")
    assert native.choose("portable") == "portable"


def sanitised(folder, names, *change):
    shutil.copytree(SOURCES, folder / "c")
    if change:
        text = (folder / "c/loops.h").read_text()
        assert change[0] in text
        (folder / "c/loops.h").write_text(text.replace(*change))
    flags = ["-O1", "-ffp-contract=off", "-fsanitize=address,undefined", "-fno-sanitize-recover", "-shared", "-fPIC"]
    built, include = folder / "_native.so", f"-I{sysconfig.get_paths()['include']}"
    subprocess.run(["gcc", *flags, include, *(folder / "c").glob("*.c"), "-o", built], check=True)
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    settings = {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0", "PYTHONMALLOC": "malloc"}
    command = [sys.executable, "-m", "tests.kernels.cases", built, *names]
    return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)


@pytest.mark.slow
def test_under_address_sanitizer(tmp_path):
    done = sanitised(tmp_path, cases.CASES)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("right", "wrong", "said"),
    [
        ("spare.in, in, left * BYTES(from)", "spare.in, in, LANES * BYTES(from)", "heap-buffer-overflow"),
        ("0x7FFF + (bits >> 16 & 1)", "0x8000", "They differ"),
    ],
    ids=["overrun", "ties"],
)
def test_a_planted_fault_is_found(tmp_path, right, wrong, said):
    assert said in sanitised(tmp_path, ["cast"], right, wrong).stderr


HALF, BYTE, ONE = np.zeros((4, 8), np.uint16), np.zeros((4, 8), np.uint8), np.ones((1, 1), np.float32)
WHOLE = (4, 8)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("digest", (HALF[0], 0, 0)),
        ("digest", (HALF[:, ::2], 0, 0)),
        ("scan", (HALF[:, ::2], 0, 0, (0, 1, 1))),
        ("scan", (HALF, 0, 1, (0, 1, 1))),
        ("scan", (BYTE, 0, 0, (0, 0x7FFF, 0x7C00))),
        ("scan", (np.zeros((2, 2), np.complex128), 0, 0, (0, 1, 1))),
        ("cast", (HALF, "bf16", HALF[:3].copy(), "fp16")),
        ("cast", (HALF, "bf16", HALF.copy(), "fp32")),
        ("cast", (HALF, "fp8", HALF.copy(), "fp16")),
        ("cast", (HALF, "bf16", np.broadcast_to(HALF, HALF.shape), "fp16")),
        ("decode", (BYTE[:, :7], None, ONE, WHOLE, (0, 0), HALF.copy(), "bf16")),
        ("decode", (BYTE, None, ONE, WHOLE, (0, 1), HALF.copy(), "bf16")),
        ("decode", (BYTE, None, ONE, WHOLE, (-1, 0), HALF.copy(), "bf16")),
        ("decode", (BYTE, None, ONE, (0, 8), (0, 0), HALF.copy(), "bf16")),
        ("decode", (BYTE, None, ONE, (sys.maxsize, 8), (0, 0), HALF.copy(), "bf16")),
        ("decode", (BYTE[:, :4], np.ones(15, np.float32), ONE, WHOLE, (0, 0), HALF.copy(), "bf16")),
        ("largest", (HALF, "bf16", (2, 8), ONE.copy())),
        ("encode", (HALF, "bf16", ONE, (4, 7), None, False, BYTE.copy())),
        ("encode", (HALF, "bf16", ONE, WHOLE, cases.GRIDS[1], False, BYTE.copy())),
        ("encode", (HALF, "bf16", ONE, (4, 9), cases.GRIDS[1], False, BYTE[:, :4].copy())),
        ("distance", (HALF, "bf16", HALF[:3], "fp16")),
        ("distance", (HALF, "bf16", HALF, "fp32")),
        ("fingerprint", (BYTE, 3, 5)),
        ("column_sums", (HALF, "bf16", np.zeros((2, 7), np.int64))),
        ("add", (HALF, "bf16", 1, ONE, HALF.copy(), "bf16")),
        ("add", (HALF, "bf16", 1, None, HALF[:3].copy(), "bf16")),
        ("merge", (HALF, "bf16", ONE, np.ones((1, 8), np.float32), 1, HALF.copy(), "bf16")),
        ("merge", (HALF, "bf16", np.ones((4, 1), np.float32), ONE, 1, HALF.copy(), "bf16")),
        ("merge", (HALF, "bf16", np.ones((4, 2), np.float32), np.ones((1, 8), np.float32), 1, HALF.copy(), "bf16")),
    ],
)
def test_arguments_that_do_not_fit_are_refused(name, arguments):
    with pytest.raises(ValueError):
        getattr(native, name)(*arguments)


def test_other_threads_run_while_a_kernel_does():
    """With the GIL held, no thread could see the output half written."""
    bits, out = np.broadcast_to(np.ones((1, 4096), np.uint16), (16384, 4096)), np.zeros((16384, 4096), np.uint16)
    seen = False
    for _ in range(50):
        out[[0, -1]] = 0
        thread = threading.Thread(target=native.cast, args=(bits, "fp16", out, "bf16"))
        thread.start()
        while thread.is_alive():
            seen |= bool(out[0, 0] and not out[-1, -1])
        if seen:
            break
    assert seen
