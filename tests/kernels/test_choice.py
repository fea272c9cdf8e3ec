"""Which kernels a job runs, and what it says of them."""

import json
import os
import subprocess
import sys

import pytest

from tests.support import plain_model, weights

pytestmark = pytest.mark.slow


def test_the_twin_gives_the_same_files_and_the_log_says_that_it_ran(tmp_path):
    source, said = plain_model.save(tmp_path / "source"), {}
    for name in ("native", "numpy"):
        command = [sys.executable, "-m", "reshard", "convert", source, tmp_path / name, "--to", "hf", "--dtype", "fp8"]
        done = subprocess.run([*command, "--json"], env=os.environ | {"RESHARD_KERNELS": name}, capture_output=True)
        assert json.loads(done.stdout)["kernels"] == name
        said[name] = b"The kernels ran in numpy" in done.stderr
    assert said == {"native": False, "numpy": True}
    assert weights.contents(tmp_path / "native") == weights.contents(tmp_path / "numpy")
