"""What SGLang needs in order to build the models of `tests/engines/twins.py` without CUDA."""

import os
from unittest import mock

os.environ["SGLANG_OPT_USE_TILELANG_MHC_PRE"] = "0"  # or DeepSeek-V4 compiles a kernel as it loads


def pretend_hopper():
    """While it settles its arguments: the cache's type for sparse attention goes by the GPU's generation."""
    return mock.patch("torch.cuda.get_device_capability", return_value=(9, 0))
