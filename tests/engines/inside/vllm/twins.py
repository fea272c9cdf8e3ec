"""What vLLM needs in order to build the models of `tests/engines/twins.py` without CUDA."""

import torch
from vllm.v1.attention.backends.triton_attn_diffkv import TritonAttentionDiffKVImpl

from tests.engines.inside.attention import attend
from tests.engines.inside.patching import replaces, stub_modules

stub_modules("cutlass", "cuda", "quack")  # MiniMax-M3 imports its kernels as it builds a layer
torch.ops._C.convert_weight_packed = lambda weight: weight  # DeepSeek-V4 repacks a matrix after the load


# MiMo's values are narrower than its keys, which takes a kernel of its own. A prompt is one step, so needs no cache.
TritonAttentionDiffKVImpl.do_kv_cache_update = lambda *_, **__: None


@replaces(TritonAttentionDiffKVImpl)
def forward(self, layer, query, key, value, cache, batch, output, **_):
    window = self.sliding_window[0] + 1  # the kernel does not count the token itself
    output.copy_(attend(query, key, value, self.scale, window, self.logits_soft_cap, self.sinks))
    return output
