"""Run the vLLM wheel, which is built for CUDA, on a CPU. What must precede vLLM's own imports is here."""

import importlib

import torch

from tests.engines.inside.patching import stub_modules

_COMMUNICATOR = "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"


def _prepare_torch() -> None:
    # The same path on any CPU.
    torch.cpu._is_avx512_bf16_supported = lambda: False
    torch.cpu._is_amx_tile_supported = lambda: False
    torch.ops._C.init_cpu_memory_env = lambda nodes: None


def _prepare_platform() -> None:
    from vllm.platforms import CpuArchEnum
    from vllm.platforms.cpu import CpuPlatform

    # vLLM has a runner without Triton, but offers it only to CPUs other than x86.
    CpuPlatform.get_cpu_architecture = classmethod(lambda cls: CpuArchEnum.OTHER)
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda cls: True)
    CpuPlatform.import_kernels = classmethod(lambda cls: None)
    CpuPlatform.get_device_communicator_cls = classmethod(lambda cls: _COMMUNICATOR)
    importlib.import_module("vllm.v1.worker.cpu.shm")  # it must precede the other workers' modules


_prepare_torch()
stub_modules("torchvision", "cv2", "numba", "torchaudio", "torchcodec")
_prepare_platform()
importlib.import_module("vllm.plugins").load_general_plugins()  # before its loaders are imported, as `vllm serve` does
