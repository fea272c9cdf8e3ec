"""Stand-ins for the kernels of Mamba-2, and of the gated DeltaNet of Qwen3-Next and Qwen3.5."""

import torch
import torch.nn.functional as F
from vllm import _cpu_ops as ops
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.mamba.ops.cpu import gdn_attention
from vllm.utils.torch_utils import LayerNameType

from tests.engines.inside.patching import replaces


def _unit_heads(x: torch.Tensor, heads: int) -> torch.Tensor:
    unit = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
    return unit.repeat_interleave(heads // x.shape[1], 1)


def _delta_rule(layer, x: torch.Tensor, b: torch.Tensor, a: torch.Tensor) -> torch.Tensor:
    kernel = layer.conv1d.weight.float()
    padded = F.pad(x.T, (kernel.shape[-1] - 1, 0))
    x = F.silu(F.conv1d(padded, kernel, layer.conv1d.bias, groups=len(kernel))).T
    q, k, v = (part[0] for part in layer.rearrange_mixed_qkv(x))
    heads = v.shape[1]
    q = _unit_heads(q, heads)
    k = _unit_heads(k, heads)
    decay = torch.exp(-layer.A_log.float().exp() * F.softplus(a + layer.dt_bias))
    state = torch.zeros(heads, k.shape[2], v.shape[2], dtype=torch.float32)
    out = []
    for t in range(len(x)):
        state = state * decay[t, :, None, None]
        change = (v[t] - torch.einsum("hk,hkv->hv", k[t], state)) * b[t, :, None].sigmoid()
        state = state + k[t, :, :, None] * change[:, None]
        out.append(torch.einsum("hk,hkv->hv", q[t], state) * k.shape[2] ** -0.5)
    return torch.stack(out)


@replaces(gdn_attention)
def cpu_gdn_attention_core(  # vLLM reads the operator's schema from the annotations
    mixed_qkv: torch.Tensor, b: torch.Tensor, a: torch.Tensor, core_attn_out: torch.Tensor, layer_name: LayerNameType
) -> None:
    """One request at a time. Its inputs so far are kept on the layer, and the rule is run from the first token."""
    context = get_forward_context()
    if context.attn_metadata is None:  # a warm-up
        return
    layer = context.no_compile_layers[gdn_attention._resolve_layer_name(layer_name)]
    batch = context.attn_metadata[layer.prefix]
    inputs = [mixed_qkv.float(), b.float(), a.float()]
    if batch.num_decodes or batch.has_initial_state.any():
        inputs = [torch.cat(pair) for pair in zip(layer.inputs_so_far, inputs, strict=True)]
    layer.inputs_so_far = inputs
    core_attn_out.copy_(_delta_rule(layer, *inputs)[-len(core_attn_out) :])


@replaces(ops)
def mamba_chunk_scan_fwd_cpu(out, states, x, dt, A, B, C, D, z, starts, *_):
    B = B.float().repeat_interleave(x.shape[1] // B.shape[1], 1)
    C = C.float().repeat_interleave(x.shape[1] // C.shape[1], 1)
    for row, state in enumerate(states):
        for t in range(starts[row], starts[row + 1]):
            state.mul_((dt[t] * A).exp()[:, None, None])
            state.add_((dt[t, :, None] * x[t])[..., None] * B[t, :, None])
            out[t] = torch.einsum("hdn,hn->hd", state, C[t]) + D[:, None] * x[t]
