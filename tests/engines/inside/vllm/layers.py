"""Linear layers and experts are built with no GPU kernel, and keep their parameters as vLLM's loaders fill them."""

import sys
from collections.abc import Callable
from unittest import mock

import torch
import torch.nn.functional as F
from vllm.model_executor.kernels import linear as linear_kernels
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.oracle import fp8, int_wna16, mxfp4, mxfp8, nvfp4, unquantized
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization import QuantizationConfig, get_quantization_config

from tests.engines.inside.dequantise import dequantise, run_linear
from tests.engines.inside.patching import allow_fp32, replaces
from tests.engines.inside.vllm.experts import run_experts

_EXPERT_BACKENDS = {
    unquantized.select_unquantized_moe_backend: unquantized.UnquantizedMoeBackend.CPU,
    fp8.select_fp8_moe_backend: fp8.Fp8MoeBackend.TRITON,
    mxfp8.select_mxfp8_moe_backend: fp8.Fp8MoeBackend.TRITON,
    int_wna16.select_wna16_moe_backend: int_wna16.WNA16MoEBackend.MARLIN,
    nvfp4.select_nvfp4_moe_backend: nvfp4.NvFp4MoeBackend.MARLIN,
    mxfp4.select_mxfp4_moe_backend: mxfp4.Mxfp4MoeBackend.EMULATION,
    mxfp4.select_deepseek_v4_mxfp4_moe_backend: mxfp4.Mxfp4MoeBackend.EMULATION,
}


@replaces(layer_utils)
def dispatch_cpu_unquantized_gemm(layer, remove_weight):
    layer.cpu_linear = lambda x, weight, bias: F.linear(x, weight.to(x.dtype), bias)


def rebind(original: Callable, replacement: Callable) -> None:
    """Replace a function in every module that has imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("vllm") and vars(module).get(original.__name__) is original:
            setattr(module, original.__name__, replacement)


def _choose_no_kernels() -> None:
    choosers = [name for name in dir(linear_kernels) if name.startswith("init_") and name.endswith("_linear_kernel")]
    for name in [*choosers, "choose_mp_linear_kernel"]:
        rebind(getattr(linear_kernels, name), lambda *_, **__: mock.MagicMock(__name__="StandIn"))
    for select, backend in _EXPERT_BACKENDS.items():
        rebind(select, lambda *_, backend=backend, **__: (backend, CPUUnquantizedExperts))


def stand_in(model: torch.nn.Module) -> None:
    for layer in model.modules():
        method = getattr(layer, "quant_method", None)
        if isinstance(layer, RoutedExperts):
            method.apply = run_experts
            method.get_fused_moe_quant_config = lambda layer: None
        elif isinstance(layer, LinearBase) and "Unquantized" not in type(method).__name__:
            method.apply = run_linear
            method.dequantize_weight = dequantise
        else:
            continue
        method.process_weights_after_loading = lambda layer: None


CPUUnquantizedExperts._supports_grouped_gemm = classmethod(lambda cls, config: (True, None))
CPUUnquantizedExperts._supports_activation = staticmethod(lambda activation: True)
get_quantization_config("fp8")  # imports every method
allow_fp32(QuantizationConfig)
_choose_no_kernels()
