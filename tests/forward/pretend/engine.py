"""The kernels that Transformer Engine's own Python needs to run forward, written in torch."""

import importlib.util
import os
from pathlib import Path

import torch

from reshard.forward.rank import cpu
from tests.oracle.ranks import stand_ins

DTYPES = {}


def install():
    os.environ["NVTE_MASKED_SOFTMAX_FUSION"] = "0"
    kernels = (generic_gemm, te_general_grouped_gemm, rmsnorm_fwd, layernorm_fwd, get_fused_attn_backend)
    stand_ins.KERNELS.update({kernel.__name__: kernel for kernel in kernels})
    cpu.backport_python()
    stand_ins.import_transformer_engine(Path(importlib.util.find_spec("transformer_engine").origin).parent)
    from transformer_engine.pytorch.constants import TE_DType

    DTYPES.update({TE_DType[dtype]: dtype for dtype in (torch.float32, torch.float16, torch.bfloat16)})


def generic_gemm(weight, transposed, rows, rows_transposed, out, quantizer, dtype, bias, *args, **kwargs):
    _require_fit(weight, rows, bias)
    assert (transposed, rows_transposed, weight.dtype) == (True, False, rows.dtype)
    product = torch.nn.functional.linear(rows.float(), weight.float(), None if bias is None else bias.float())
    product = product.to(rows.dtype if dtype is None else DTYPES[dtype])
    return (product if out is None else out.copy_(product)), None, None, None


def te_general_grouped_gemm(weights, transposed, rows, rows_transposed, out, dtype, splits, biases, _, single, *args):
    outs = out[0].split(list(splits)) if single else out
    for weight, part, result, bias in zip(weights, rows, outs, biases, strict=True):
        generic_gemm(weight, transposed, part, rows_transposed, result, None, None, bias if bias.numel() else None)
    return biases


def rmsnorm_fwd(rows, weight, epsilon, out, quantizer, dtype, margin, zero_centered):
    _require_fit(rows, weight)
    scale = (rows.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (rows.float() * scale * (weight.float() + zero_centered)).to(DTYPES[dtype]), None, scale[..., 0]


def layernorm_fwd(rows, weight, bias, epsilon, out, quantizer, dtype, margin, zero_centered):
    _require_fit(rows, weight, bias)
    normed = torch.nn.functional.layer_norm(
        rows.float(), weight.shape, weight.float() + zero_centered, bias.float(), epsilon
    )
    return normed.to(DTYPES[dtype]), None, None


def get_fused_attn_backend(*args):
    """As on a GPU in fp32, the unfused back end then runs."""
    from transformer_engine.pytorch.cpp_extensions.fused_attn import FusedAttnBackend

    return FusedAttnBackend.No_Backend.value, "no cuDNN here"


def _require_fit(*tensors):
    assert all(tensor is None or (tensor.is_cuda and tensor.is_contiguous()) for tensor in tensors)
