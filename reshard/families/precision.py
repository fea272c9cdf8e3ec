"""What each family keeps in fp32, beside the tensors that its blocks mark with `keeps_precision`.

Each entry is a glob for the names of logical tensors, without their layer's prefix.
"""

# The family's releases or its trainer hold these in fp32, so no cast narrows them.
_ALWAYS = {
    "beam": ("router",),
    "ernie4_5_moe": ("router",),
    "glm5_next": ("indexer.pool_positions",),
    "kimi_k3": ("kda.?_conv", "kda.norm"),
    "mimo_v2": ("router", "attn.sinks"),
    "mimo_v2_flash": ("router", "attn.sinks"),
    "minimax_m2": ("router",),
    "minimax_m3_vl": ("router", "vision.*.patch_embedding.weight"),
    "muse_spark": ("router", "*_residual_gate"),
    "nemotron_h": ("router",),
}

# Releases hold these in 16 bits, but transformers or a trainer may load them in fp32, and then saves them so.
_SOMETIMES_IN_ANY = ("router", "attn.sinks", "*.dt_bias", "indexer.weighting")
_SOMETIMES = {
    "bailing_hybrid": ("gla.norm",),
    "deepseek_v4": ("*norm", "*compressor.kv", "*compressor.gate"),
    "glm5_next": ("kda.?_conv",),
    "gpt_oss": ("*norm",),
    "inkling2": ("*_conv",),
}


def always_fp32(model_type: str) -> tuple[str, ...]:
    return _ALWAYS.get(model_type, ())


def sometimes_fp32(model_type: str) -> tuple[str, ...]:
    return _SOMETIMES_IN_ANY + _SOMETIMES.get(model_type, ())
