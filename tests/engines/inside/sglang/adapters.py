"""Serve every request with the adapter of `lora_paths`, and stand in for the kernel that applies it to experts.

SGLang's own code reads the adapter, wraps the modules, fills its pool of factors and applies those of linear layers.
"""

from types import SimpleNamespace
from unittest import mock

import torch
from sglang.benchmark import model_batch
from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
from sglang.srt.lora.layers import FusedMoEWithLoRA
from sglang.srt.lora.lora_manager import LoRAManager
from sglang.srt.lora.lora_registry import LoRARef

from tests.engines.inside.patching import replaces

_extend = model_batch.extend
_read_adapters = LoRAManager.init_lora_adapters
_wrap = FusedMoEWithLoRA.__init__


def _without_pinning(make):
    return lambda *args, pin_memory=False, **kwargs: make(*args, **kwargs)


@replaces(LoRAManager)
def init_lora_adapters(self, paths):
    """The server, which does not run here, makes a reference of each path."""
    # Pinned memory needs CUDA. Each job is a fork, so this reaches no other.
    torch.Tensor.pin_memory = lambda tensor: tensor
    torch.tensor = _without_pinning(torch.tensor)
    torch.zeros = _without_pinning(torch.zeros)
    _read_adapters(self, [LoRARef(lora_name=path, lora_path=path, pinned=False) for path in paths])


@replaces(model_batch)
def extend(requests, runner):
    if runner.lora_manager is not None:
        (adapter,) = runner.lora_manager.loras
        for request in requests:
            request.lora_id = adapter
    return _extend(requests, runner)


@replaces(FusedMoEWithLoRA, "__init__")
def _wrap_experts(self, base_layer, *args, **kwargs):
    with (
        mock.patch("sglang.srt.layers.moe.moe_runner.runner.MoeRunner"),
        mock.patch.object(base_layer, "runner", None),
        mock.patch.object(base_layer.quant_method, "get_triton_quant_info", lambda layer: layer),
    ):
        _wrap(self, base_layer, *args, **kwargs)


def _gate_up_update(layer: FusedMoEWithLoRA, slot: int) -> torch.Tensor:
    """The pool holds the gate's A above the up projection's, and each half of B goes with one of them."""
    a = layer.gate_up_lora_a_weights[slot]
    b = layer.gate_up_lora_b_weights[slot]
    parts = a.shape[1] // b.shape[2]
    return torch.cat([left @ right for left, right in zip(b.chunk(parts, 1), a.chunk(parts, 1), strict=True)], 1)


@replaces(FusedMoEWithLoRA)
def forward(self, hidden_states, topk_output, **_):
    base = self.base_layer
    slot = int(self.lora_backend.batch_info.weight_indices[0])
    merged = SimpleNamespace(
        num_experts=base.num_experts,
        w13_weight=base.w13_weight + _gate_up_update(self, slot),
        w2_weight=base.w2_weight + self.down_lora_b_weights[slot] @ self.down_lora_a_weights[slot],
        w13_weight_bias=getattr(base, "w13_weight_bias", None),
        w2_weight_bias=getattr(base, "w2_weight_bias", None),
    )
    return moe_forward_native(merged, hidden_states, topk_output, base.moe_runner_config)
