"""Gemma 4's towers for images and for audio, which every format keeps whole."""

from reshard.families import fields, towers
from reshard.families.family import Config
from reshard.vision import Shapes

_STANDARD = ("vision_tower.std_bias", "vision_tower.std_scale")
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
_CHANNELS = "subsampling_conv_channels"
# These change how a sound is computed, and no shape. Only the config holds them.
_OF_SOUNDS = fields.ignored(
    *("attention_chunk_size", "attention_context_left", "attention_context_right", "attention_logit_cap"),
    *("attention_invalid_logits_value", "gradient_clipping", "hidden_act", "residual_weight", "rms_norm_eps"),
)


def _linear(clipped: object, prefix: str, modules: str, *shape: int) -> Shapes:
    """Linear layers, which if `clipped` have a bound on each side of their inputs and of their outputs."""
    for module in modules.split():
        yield from towers.weight(f"{prefix}.{module}", "linear", *shape)
        if clipped:
            yield from ((f"{prefix}.{module}.{bound}", ()) for bound in _BOUNDS)


def _vision(vision: Config, width: int) -> Shapes:
    hidden, ffn, size, patch = towers.sizes(vision, hidden_size=768, intermediate_size=3072, head_dim=64, patch_size=16)
    heads, groups, places = towers.sizes(
        vision, num_attention_heads=12, num_key_value_heads=12, position_embedding_size=10240
    )
    clipped = vision.get("use_clipped_linears")
    yield from towers.weight("vision_tower.patch_embedder", "input_proj", hidden, 3 * patch**2)
    yield "vision_tower.patch_embedder.position_embedding_table", (2, places, hidden)
    for layer in towers.layers("vision_tower.encoder.layers", vision, 16):
        yield from towers.weight(layer, "input_layernorm post_attention_layernorm", hidden)
        yield from towers.weight(layer, "pre_feedforward_layernorm post_feedforward_layernorm", hidden)
        yield from towers.weight(f"{layer}.self_attn", "q_norm k_norm", size)
        yield from _linear(clipped, f"{layer}.self_attn", "q_proj", heads * size, hidden)
        yield from _linear(clipped, f"{layer}.self_attn", "k_proj v_proj", groups * size, hidden)
        yield from _linear(clipped, f"{layer}.self_attn", "o_proj", hidden, heads * size)
        yield from _linear(clipped, f"{layer}.mlp", "gate_proj up_proj", ffn, hidden)
        yield from _linear(clipped, f"{layer}.mlp", "down_proj", hidden, ffn)
    if vision.get("standardize"):
        yield from ((name, (hidden,)) for name in _STANDARD)
    yield from towers.weight("embed_vision", "embedding_projection", width, hidden)


def _subsampling(audio: Config, hidden: int) -> Shapes:
    module = "audio_tower.subsample_conv_projection"
    first, second = (fields.count({_CHANNELS: size}, _CHANNELS) for size in audio.get(_CHANNELS, (128, 32)))
    yield from towers.weight(f"{module}.layer0", "conv", first, 1, 3, 3)
    yield from towers.weight(f"{module}.layer0", "norm", first)
    yield from towers.weight(f"{module}.layer1", "conv", second, first, 3, 3)
    yield from towers.weight(f"{module}.layer1", "norm", second)
    yield from towers.weight(module, "input_proj_linear", hidden, first // 4 * second)


def _audio(audio: Config, width: int) -> Shapes:
    hidden, heads, taps, out = towers.sizes(
        audio, hidden_size=1024, num_attention_heads=8, conv_kernel_size=5, output_proj_dims=1536
    )
    size = hidden // heads
    clipped = audio.get("use_clipped_linears", True)
    yield from _subsampling(audio, hidden)
    for layer in towers.layers("audio_tower.layers", audio, 12):
        yield from towers.weight(layer, "norm_pre_attn norm_post_attn norm_out", hidden)
        for mlp in (f"{layer}.feed_forward1", f"{layer}.feed_forward2"):
            yield from towers.weight(mlp, "pre_layer_norm post_layer_norm", hidden)
            yield from _linear(clipped, mlp, "ffw_layer_1", 4 * hidden, hidden)
            yield from _linear(clipped, mlp, "ffw_layer_2", hidden, 4 * hidden)
        yield from _linear(clipped, f"{layer}.self_attn", "q_proj k_proj v_proj", heads * size, hidden)
        yield from _linear(clipped, f"{layer}.self_attn", "post", hidden, hidden)
        yield from towers.weight(f"{layer}.self_attn", "relative_k_proj", heads * size, hidden)
        yield f"{layer}.self_attn.per_dim_scale", (size,)
        yield from towers.weight(f"{layer}.lconv1d", "pre_layer_norm conv_norm", hidden)
        yield from _linear(clipped, f"{layer}.lconv1d", "linear_start", 2 * hidden, hidden)
        yield from towers.weight(f"{layer}.lconv1d", "depthwise_conv1d", hidden, 1, taps)
        yield from _linear(clipped, f"{layer}.lconv1d", "linear_end", hidden, hidden)
    yield from towers.biased("audio_tower", "output_proj", out, hidden)
    yield from towers.weight("embed_audio", "embedding_projection", width, out)
    _OF_SOUNDS.read(audio, {})


def _both(config: Config, vision: Config, width: int) -> Shapes:
    yield from _vision(vision, width)
    if config.get("audio_config") is not None:
        yield from _audio(config["audio_config"], width)


TOWERS = towers.whole(_both, buffers=(*_STANDARD, *_BOUNDS))
