"""Change each field of megatron-core's config in turn, and see what happens to the logits: python -m ... JOBS OUT."""

import dataclasses
import json
import sys
import typing
from pathlib import Path

import torch

from tests.oracle.ranks import launch, stand_ins

stand_ins.install()
with stand_ins.mocked("triton"):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

    from tests.oracle.ranks import forward

# Where the type suggests no value, or only one that would change nothing.
CHOSEN = {
    "window_size": [(3, 0)],
    "no_rope_freq": [2],
    "rope_type": ["yarn"],
    "rotary_base": [50],
    "layernorm_epsilon": [0.1],
    "moe_layer_freq": [2],
    "moe_router_load_balancing_type": ["seq_aux_loss", "sinkhorn", "quantile_balancing"],
}


def other_values(field, value):
    if field.name in CHOSEN:
        return CHOSEN[field.name]
    kinds = [field.type, *typing.get_args(field.type)]
    if words := [word for kind in kinds if typing.get_origin(kind) is typing.Literal for word in typing.get_args(kind)]:
        return [word for word in words if word != value]
    if bool in kinds:
        return [not value]
    if float in kinds:
        return [(value or 1.0) / 2]
    return [(value or 1) + 1] if int in kinds else []


def build(kind, fields, options):
    config = kind(**{"activation_func": torch.nn.functional.silu, "use_cpu_initialization": True} | fields)
    return forward.build(config, None, False, **options)


@torch.no_grad()
def logits(model):
    ids = torch.arange(32).view(2, 16) * 7 % 101
    return model(ids, torch.arange(16).repeat(2, 1), torch.ones(1, 1, 16, 16, dtype=torch.bool).triu(1))


def effect(kind, fields, options, state, usual):
    try:
        model = build(kind, fields, options)
        if {k: getattr(v, "shape", None) for k, v in model.state_dict().items()} != {
            k: getattr(v, "shape", None) for k, v in state.items()
        }:
            return "tensors"
        model.load_state_dict(state)
        return "none" if torch.allclose(logits(model).float(), usual, atol=1e-4) else "logits"
    except Exception:
        return "cannot run"


def walk(jobs, out):
    parallel_state.initialize_model_parallel(create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    found = {"fields": [field.name for field in dataclasses.fields(MLATransformerConfig)], "effects": []}
    common = {field.name for field in dataclasses.fields(TransformerConfig)}
    for name, (fields, options) in jobs.items():
        latent = fields.get("multi_latent_attention")
        kind = MLATransformerConfig if latent else TransformerConfig
        del fields["activation_func"]
        fields["transformer_impl"] = "local"
        model = build(kind, fields, options)
        for parameter in model.parameters():
            parameter.data.normal_(float(parameter.ndim == 1), 0.2)
        state, usual = model.state_dict(), logits(model)
        for field in dataclasses.fields(kind):
            if latent and field.name in common and not field.name.startswith(("moe_router", "rotary", "soft", "qk_")):
                continue  # the other model has tried these
            for value in other_values(field, getattr(model.config, field.name)):
                seen = effect(kind, fields | {field.name: value}, options, state, usual)
                found["effects"].append((name, field.name, value, seen))
    Path(out).write_text(json.dumps(found))


if __name__ == "__main__":
    sys.exit(launch.launch(1, walk, json.loads(sys.argv[1]), sys.argv[2], patience=600))
