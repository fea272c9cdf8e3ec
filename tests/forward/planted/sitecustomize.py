"""Gives the ranks' transformers further types. Each has the keys and shapes of Qwen3, or of Qwen3-MoE."""

import copy

import torch
import transformers
from transformers.models.qwen3 import modeling_qwen3 as qwen3


def unchanged(model):
    pass


def other_rope_order(model):
    """Neighbouring rows of a head are rotated together."""
    size = model.config.head_dim
    order = torch.arange(size, device="cpu").view(-1, 2).T.flatten()
    for layer in model.layers:
        for norm in (layer.self_attn.q_norm, layer.self_attn.k_norm):
            norm.register_forward_hook(lambda module, args, output: output[..., order])


class NormOverAllHeads(qwen3.Qwen3RMSNorm):
    def forward(self, states):
        return self.weight * states * torch.rsqrt(states.pow(2).mean((-2, -1), keepdim=True) + self.variance_epsilon)


def norm_on_other_axes(model):
    for layer in model.layers:
        layer.self_attn.q_norm.__class__ = NormOverAllHeads


def no_positions(model):
    def still(module, args, kwargs):
        cos, sin = kwargs["position_embeddings"]
        return args, kwargs | {"position_embeddings": (torch.ones_like(cos), torch.zeros_like(sin))}

    model.layers[2].self_attn.register_forward_pre_hook(still, with_kwargs=True)


def clamp_in_the_code(model):
    """No activation of a prompt comes near it."""
    model.layers[1].mlp.up_proj.register_forward_hook(lambda module, args, output: output.clamp(max=100.0))


def window_everywhere(model):
    """Whatever layer_types says."""
    model.config = copy.copy(model.config)
    model.config.layer_types = ["sliding_attention"] * len(model.layers)
    model.has_sliding_layers = True


def looped(model):
    """The decoder runs its layers twice, as only it can know."""

    class Twice(torch.nn.ModuleList):
        def __getitem__(self, index):
            return [*self, *self] if isinstance(index, slice) else super().__getitem__(index)

    model.layers.__class__ = Twice
    model.config.layer_types = model.config.layer_types[: len(model.layers)] * 2


def never_normalised(model):
    pass


def always_normalised(model):
    for layer in model.layers:
        layer.mlp.gate.norm_topk_prob = True


def register(change, base):
    class Config(base.config_class):
        model_type = change.__name__

    class Model(base):
        config_class = Config

        def __init__(self, config):
            super().__init__(config)
            change(self.model)

    transformers.AutoConfig.register(Config.model_type, Config)
    transformers.AutoModelForCausalLM.register(Config, Model)


register(unchanged, transformers.Qwen3ForCausalLM)
for planted in (other_rope_order, norm_on_other_axes, no_positions, clamp_in_the_code, window_everywhere, looped):
    register(planted, transformers.Qwen3ForCausalLM)
for planted in (never_normalised, always_normalised):
    register(planted, transformers.Qwen3MoeForCausalLM)
