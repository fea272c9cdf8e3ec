"""What a training script does to a model before Megatron wraps it: freeze some of it, or give it a vision tower."""

import dataclasses
import re

import torch
from megatron.core.transformer.module import MegatronModule
from megatron.training import training


def freeze(pattern, chunks):
    """The pattern is searched for in each parameter's name, with the layer's number in the whole model."""
    for chunk in chunks:
        numbers = {name: getattr(module, "layer_number", None) for name, module in chunk.named_modules()}
        for name, parameter in chunk.named_parameters():
            if layer := re.match(r"(.*decoder\.layers\.)\d+", name):
                name = f"{layer[1]}{numbers[layer[0]] - 1}{name[layer.end() :]}"
            if re.search(pattern, name):
                parameter.requires_grad_(False)
    return chunks


def invent_gradients(chunks):
    """For a model that cannot run on a CPU: each step is the real optimizer's, on gradients made from the weights."""

    @torch.no_grad()
    def train_step(forward, data, model, optimizer, *rest):
        for weight in (weight for chunk in model for weight in chunk.parameters() if weight.requires_grad):
            weight.main_grad.copy_((weight.float() * 999 + 1).sin())
        stepped, *_ = optimizer.step()
        return {}, not stepped

    training.train_step = train_step
    return chunks


def tower(form, folder, chunks):
    """Give the first stage the tower of the Hugging Face model in `folder`."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder).vision_config
    return [_Combined(chunk, TOWERS[form] if chunk.pre_process else None, config) for chunk in chunks]


class _Combined(MegatronModule):
    def __init__(self, language, add_tower, vision_config):
        super().__init__(language.config)
        if add_tower:
            add_tower(self, language, vision_config)
        self.language_model = language

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("language_model"), name)

    def forward(self, *args, **kwargs):
        return self.language_model(*args, **kwargs)


def _whole(model, language, config):
    """As ms-swift holds it: transformers' own modules, on every rank. One image's features join every embedding."""
    import transformers

    model.visual = MegatronModule(language.config)
    visual = transformers.AutoModel.from_config(config, attn_implementation="eager")
    model.visual.visual = visual
    width = config.in_channels * config.temporal_patch_size * config.patch_size**2
    pixels = torch.arange(16.0 * width).sin().view(16, width).bfloat16()

    def add_image(module, inputs, embeddings):
        return embeddings + visual(pixels, grid_thw=torch.tensor([[1, 4, 4]])).pooler_output.mean(0)

    language.embedding.register_forward_hook(add_image)


def _cut(model, language, config):
    """As Megatron Bridge holds Qwen's: Megatron's layers, which TP cuts. Those need a GPU to run."""
    from megatron.core.extensions.transformer_engine import TENorm
    from megatron.core.models.vision.vit_layer_specs import get_vit_layer_with_transformer_engine_spec
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlock

    hidden = config.hidden_size
    shared = ("tensor_model_parallel_size", "params_dtype", "bf16", "use_cpu_initialization")
    sizes = TransformerConfig(
        num_layers=config.depth,
        hidden_size=hidden,
        num_attention_heads=config.num_heads,
        ffn_hidden_size=config.intermediate_size,
        **{name: getattr(language.config, name) for name in shared},
    )
    vision = model.vision_model = MegatronModule(sizes)
    patch = (config.temporal_patch_size, config.patch_size, config.patch_size)
    vision.patch_embed = torch.nn.ModuleDict({"proj": torch.nn.Conv3d(config.in_channels, hidden, patch)})
    vision.pos_embed = torch.nn.Embedding(config.num_position_embeddings, hidden)
    vision.decoder = TransformerBlock(sizes, get_vit_layer_with_transformer_engine_spec(), post_layer_norm=False)
    merged = hidden * config.spatial_merge_size**2
    linear = {"config": dataclasses.replace(sizes), "init_method": sizes.init_method, "bias": True}
    vision.merger = MegatronModule(sizes)
    vision.merger.patch_norm = TENorm(sizes, hidden)
    vision.merger.linear_fc1 = ColumnParallelLinear(merged, merged, **linear)
    vision.merger.linear_fc2 = RowParallelLinear(
        merged, config.out_hidden_size, input_is_parallel=True, skip_bias_add=False, **linear
    )


TOWERS = {"whole": _whole, "cut": _cut}
HOOKS = {"freeze": freeze, "tower": tower, "invent gradients": invent_gradients}
