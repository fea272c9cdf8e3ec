"""Stand-ins for SGLang's attention, quantised linear layers and quantised experts."""

from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.configs import update_config
from sglang.srt.layers import linear, parameter
from sglang.srt.layers.attention.mamba import mamba
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
from sglang.srt.layers.moe.fused_moe_triton import layer as experts
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, modelopt_quant
from sglang.srt.layers.quantization.compressed_tensors import compressed_tensors
from sglang.srt.layers.rotary_embedding import factory

from tests.engines.inside.attention import attend
from tests.engines.inside.dequantise import dequantise, run_linear
from tests.engines.inside.patching import allow_fp32, replaces

# Take the choices that SGLang makes on a GPU, where its CPU build has narrower ones.
factory.get_rope_cpu = lambda *args: factory.get_rope(*args[:8])
update_config.get_moe_padding_size = lambda block: 1
compressed_tensors._is_cpu = False
# On a CPU these pad a weight that is too small for its parameter, where a GPU would stop.
linear._is_cpu = False
parameter._is_cpu = False
experts._is_cpu = False
mamba.is_cpu = lambda: False
compressed_tensors.CompressedTensorsConfig._check_scheme_supported = lambda self, *_, **__: True
modelopt_quant.get_platform = lambda: mock.MagicMock(is_blackwell=True)
for quantisation in QUANTIZATION_METHODS.values():
    allow_fp32(quantisation)


@replaces(experts)
def _fuses_routed_scaling_factor_in_topk(*_):
    """Only NVFP4's GPU kernels want the factor in the router. On a CPU the model applies it after the experts."""
    return False


@replaces(TorchNativeAttnBackend)
def forward_extend(self, q, k, v, layer, batch, save_kv_cache=True, sinks=None, **_):
    lengths = list(batch.extend_seq_lens_cpu)
    queries = q.reshape(len(q), -1, layer.qk_head_dim).split(lengths)
    keys = k.reshape(len(k), -1, layer.qk_head_dim).split(lengths)
    values = v.reshape(len(v), -1, layer.v_head_dim).split(lengths)
    window = -1
    if (layer.sliding_window_size or -1) > 0:
        window = layer.sliding_window_size + 1  # SGLang does not count the token itself
    prompts = zip(queries, keys, values, strict=True)
    out = [attend(*prompt, layer.scaling, window, layer.logit_cap, sinks) for prompt in prompts]
    return torch.cat(out).flatten(1).to(q.dtype)


def _run_experts(layer, dispatch_output):
    x = dispatch_output.hidden_states
    plain = SimpleNamespace(num_experts=layer.num_experts)
    for part in ("w13_", "w2_"):
        matrices = [dequantise(layer, part, expert).to(x.dtype) for expert in range(layer.num_experts)]
        setattr(plain, part + "weight", matrices)
        setattr(plain, part + "weight_bias", getattr(layer, part + "weight_bias", None))
    if getattr(layer.quant_method, "load_up_proj_weight_first", False):
        plain.w13_weight = [both.roll(len(both) // 2, 0) for both in plain.w13_weight]
    return StandardCombineInput(moe_forward_native(plain, x, dispatch_output.topk_output, layer.moe_runner_config))


def stand_in(model: torch.nn.Module) -> None:
    """Give each quantised layer a forward in plain torch, and leave its parameters as they are loaded."""
    for layer in model.modules():
        if not isinstance(layer, LinearBase | FusedMoE) or "Unquantized" in type(layer.quant_method).__name__:
            continue
        layer.quant_method.apply = run_linear if isinstance(layer, LinearBase) else _run_experts
        layer.quant_method.process_weights_after_loading = lambda layer: None
