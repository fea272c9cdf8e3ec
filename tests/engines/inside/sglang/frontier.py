"""What SGLang needs in order to build the models of `tests/engines/twins.py` without CUDA."""

import os

import torch
from sglang.srt.mem_cache import kv_cache_configurator

os.environ["SGLANG_OPT_USE_TILELANG_MHC_PRE"] = "0"  # or DeepSeek-V4 compiles a kernel as it loads
kv_cache_configurator.cpu_has_amx_support = lambda: True  # for DeepSeek-V4's FP8 cache, which stays empty
torch.cuda.get_device_capability = lambda *_, **__: (9, 0)  # by this it chooses the cache's type for GLM-5.3
