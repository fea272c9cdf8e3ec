"""Run the SGLang wheel on a CPU, for prompts only. What must precede SGLang's own imports is here."""

import sys

import torch

from tests.engines.inside.patching import stub_modules


class _NoKernels:
    """SGLang looks its compiled CPU kernels up as it imports. Each fails only when it is called."""

    def __getattr__(self, name):
        def missing(*_, **__):
            raise NotImplementedError(f"sgl_kernel.{name} is compiled")

        return missing


sys.modules["vllm"] = None  # SGLang borrows vLLM's kernels when it finds them
torch.cpu._is_amx_tile_supported = lambda: False  # the same path on any CPU
torch.ops.sgl_kernel = _NoKernels()
stub_modules("torchvision", "torchaudio", "torchcodec", "sgl_kernel", "numba", "IPython", "datasets", "gguf")
stub_modules("soundfile", "sglang.srt.multimodal.exact_gpu_image_preprocess")
