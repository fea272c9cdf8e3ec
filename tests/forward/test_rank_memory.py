"""A rank's memory does not grow with the layers that it has run."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# Each expert of each layer gets another number of tokens.
MANY_SHAPES = """
import psutil
from reshard.forward.rank import device
device._set_environment()
import torch
weight = torch.ones(512, 1024, dtype=torch.bfloat16)
def run(counts):
    for tokens in counts:
        torch.nn.functional.linear(torch.ones(tokens, 1024, dtype=torch.bfloat16), weight)
    return psutil.Process().memory_info().rss >> 20
before = run(range(300, 270, -1))
print(run(range(270, 0, -1)) - before)
"""


def test_bf16_kernels_for_many_shapes_are_not_all_kept():
    grown_mib = int(subprocess.check_output([sys.executable, "-c", MANY_SHAPES]))
    assert grown_mib < 40  # 172 with the libraries' own limits, on a CPU that has bf16
