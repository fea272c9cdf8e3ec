"""Stand-ins for the experts' kernels, with and without LoRA."""

from unittest import mock

import torch
import torch.nn.functional as F
from vllm.lora.layers import fused_moe as expert_lora
from vllm.model_executor.layers.fused_moe.router.cpu_router import CPURouter

from tests.engines.inside.dequantise import dequantise
from tests.engines.inside.patching import replaces

_GATES = {"silu": F.silu, "gelu": F.gelu, "gelu_tanh": lambda x: F.gelu(x, approximate="tanh")}


def _activate(hidden: torch.Tensor, layer) -> torch.Tensor:
    name = layer.activation.value
    limit = getattr(layer, "swiglu_limit", None)
    if name == "relu2_no_mul":
        return F.relu(hidden) ** 2
    if name == "swigluoai":
        gate, up = hidden.unflatten(-1, (-1, 2)).unbind(-1)
    else:
        gate, up = hidden.chunk(2, -1)
    if name.startswith("swigluoai"):
        limit = limit or 7.0
        alpha = getattr(layer, "swiglu_alpha", None) or 1.702
        gate = gate.clamp(max=limit)
        return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)
    if limit:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    return _GATES[name](gate) * up


def _project(layer, part: str, expert: int, x: torch.Tensor) -> torch.Tensor:
    """Apply an expert's matrix, plus the update in the first LoRA slot as vLLM's LoRA manager filled it."""
    weight = dequantise(layer, part, expert)
    wrapper = vars(layer).get("adapted")
    if wrapper is not None:
        factors = zip(getattr(wrapper, part + "lora_b_stacked"), getattr(wrapper, part + "lora_a_stacked"), strict=True)
        weight = weight + torch.cat([b[0, expert].float() @ a[0, expert].float() for b, a in factors])
    out = F.linear(x, weight)
    bias = getattr(layer, part + "bias", None)
    if bias is None:
        return out
    return out + bias[expert]


def run_experts(layer, x, topk_weights, topk_ids, **_) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in topk_ids.unique().tolist():
        rows, choice = torch.where(topk_ids == expert)
        if layer.expert_map is not None:  # under EP, this rank's number for it
            expert = int(layer.expert_map[expert])
        if expert < 0:
            continue
        share = topk_weights[rows, choice, None]
        hidden = x[rows].float()
        if layer.apply_router_weight_on_input:
            hidden = hidden * share
        hidden = _activate(_project(layer, "w13_", expert, hidden), layer)
        hidden = _project(layer, "w2_", expert, hidden)
        if not layer.apply_router_weight_on_input:
            hidden = hidden * share
        out.index_add_(0, rows, hidden)
    return out.to(x.dtype)


_wrap = expert_lora.FusedMoEWithLoRA.__init__
expert_lora.FusedMoEWithLoRA.set_mapping = expert_lora.BaseLayerWithLoRA.set_mapping


@replaces(expert_lora.FusedMoEWithLoRA, "__init__")
def _wrap_experts(self, base_layer):
    """vLLM's wrapper holds the factors, and `_project` applies them."""
    experts = base_layer.routed_experts
    kernel = mock.MagicMock(impl=mock.MagicMock(spec=expert_lora.FusedMoEKernelModularImpl), is_monolithic=False)
    with (
        mock.patch.object(experts.quant_method, "moe_kernel", kernel),
        mock.patch.object(type(base_layer), "_replace_quant_method"),
        mock.patch.object(expert_lora, "FusedMoEModularMethod"),
    ):
        _wrap(self, base_layer)
    vars(experts)["adapted"] = self  # not as a submodule, which would make a cycle


_route = CPURouter._compute_routing


@replaces(CPURouter)
def _compute_routing(self, hidden, logits, *args, **kwargs):
    """vLLM's CPU router ignores the score bias under softmax, as in ERNIE 4.5. Its GPU router does not."""
    bias = self.e_score_correction_bias
    if bias is None or self.use_grouped_topk or self.scoring_func != "softmax" or self.custom_routing_function:
        return _route(self, hidden, logits, *args, **kwargs)
    scores = logits.float().softmax(-1)
    chosen = (scores + bias).topk(self.top_k).indices
    shares = scores.gather(1, chosen)
    if self.renormalize:
        shares = shares / shares.sum(-1, keepdim=True)
    return shares * self.routed_scaling_factor, chosen.int()
