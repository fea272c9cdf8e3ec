"""MiMo-V2.5 and later: MiMo-V2-Flash's layers under the release's own keys, and in some models two towers.

transformers lacks the type. formats/hf/chunked_qkv.py reads the releases' fused attention.
"""

from reshard.families import engine_keys, fields, towers
from reshard.families.deepseek_v2 import ROUTED_EXPERTS
from reshard.families.family import Config, Family, Field, NoFamilyError
from reshard.families.mimo_v2_flash import MIMO_V2_FLASH
from reshard.families.multimodal import Multimodal
from reshard.loaders import SWIFT, Build
from reshard.model import Arch
from reshard.vision import Shapes

_LISTS = {"window_layers": "hybrid_layer_pattern", "moe_layers": "moe_layer_freq"}


def _read_lists(config: Config, known: Config) -> Config:
    values = {}
    for field, key in _LISTS.items():
        marks = config.get(key)
        if not isinstance(marks, list):
            raise NoFamilyError(f"config.json has no list of layers under {key}, which every loader of mimo_v2 needs.")
        values[field] = tuple(layer for layer in range(known["layers"]) if marks[layer])
    return values


def _write_lists(arch: Arch) -> Config:
    return {key: engine_keys.marked(arch, field) for field, key in _LISTS.items()}


def _read_window(config: Config, known: Config) -> Config:
    """sliding_window_size leaves out the token itself. ms-swift goes by sliding_window, and counts that token in it."""
    if config.get("sliding_window_size") is None:
        return {"window": fields.count(config, "sliding_window")}
    window = fields.count(config, "sliding_window_size") + 1
    narrower = window - fields.count(config, "sliding_window", default=window)
    if narrower not in (0, 1):
        raise ValueError("sliding_window and sliding_window_size describe different windows")
    return {"window": window, "sliding.spare_token": bool(narrower)}


def _write_window(arch: Arch) -> Config:
    counted = arch.window - 1 if arch.get("sliding.spare_token") else arch.window
    return {"sliding_window": counted, "sliding_window_size": arch.window - 1}


def _read_sliding(config: Config, known: Config) -> Config:
    same = {"swa_num_attention_heads": "heads", "swa_head_dim": "head_dim", "swa_v_head_dim": "gqa.value_dim"}
    for key, field in same.items():
        fields.only(key, known[field]).read(config, known)
    theta = fields.key("sliding.theta", "swa_rope_theta", default=known["rope_theta"])
    heads = fields.key("sliding.sliding_kv_heads", "swa_num_key_value_heads", default=known["kv_heads"])
    return {**theta.read(config, known), **heads.read(config, known)}


def _write_sliding(arch: Arch) -> Config:
    return {
        "swa_num_attention_heads": arch.heads,
        "swa_num_key_value_heads": arch.get("sliding.sliding_kv_heads"),
        "swa_head_dim": arch.head_dim,
        "swa_v_head_dim": arch.get("gqa.value_dim"),
        "swa_rope_theta": arch.get("sliding.theta"),
    }


def _vision(vision: Config, width: int) -> Shapes:
    hidden, ffn, heads, size = towers.sizes(
        vision, hidden_size=1280, intermediate_size=4608, num_heads=32, qk_channels=64
    )
    groups, frames, patch = towers.sizes(vision, num_key_value_heads=8, temporal_patch_size=2, patch_size=16)
    merge, channels = towers.sizes(vision, spatial_merge_size=2, in_chans=3)
    full_blocks = vision.get("fullatt_block_indexes") or ()
    yield from towers.weight("visual.patch_embed", "proj", hidden, channels, frames, patch, patch)
    for number, block in enumerate(towers.layers("visual.blocks", vision, 28, "depth")):
        yield from towers.weight(block, "norm1 norm2", hidden)
        yield from towers.biased(block, "attn.qkv", (heads + 2 * groups) * size, hidden)
        yield from towers.biased(block, "attn.proj", hidden, heads * size)
        yield from towers.biased(block, "mlp.gate_proj mlp.up_proj", ffn, hidden)
        yield from towers.biased(block, "mlp.down_proj", hidden, ffn)
        if vision.get("use_sink") and number not in full_blocks:
            yield f"{block}.attn.sinks", (heads,)
    merged = hidden * merge**2
    yield from towers.weight("visual.merger", "ln_q", hidden)
    yield from towers.weight("visual.merger", "mlp.0", merged, merged)
    yield from towers.weight("visual.merger", "mlp.2", width, merged)


def _audio(audio: Config, width: int) -> Shapes:
    hidden, ffn, group = towers.sizes(audio, input_local_dim=1024, input_local_intermediate_size=4096, group_size=4)
    for field in fields.assumed(add_post_norm=True, projection_layers=2):
        field.read(audio, {})
    for table in towers.layers("speech_embeddings", audio, 20, "audio_channels"):
        yield f"{table}.weight", (int(audio.get("speech_vocab_size", 1280)), hidden)  # the releases give it as text
    body = "audio_encoder.input_local_transformer"
    for layer in towers.layers(f"{body}.layers", audio, 6, "input_local_layers"):
        yield from towers.weight(layer, "input_layernorm post_attention_layernorm", hidden)
        yield from towers.biased(f"{layer}.self_attn", "q_proj k_proj v_proj", hidden, hidden)
        yield from towers.weight(f"{layer}.self_attn", "o_proj", hidden, hidden)
        yield from towers.weight(f"{layer}.mlp", "gate_proj up_proj", ffn, hidden)
        yield from towers.weight(f"{layer}.mlp", "down_proj", hidden, ffn)
    yield from towers.weight(body, "norm", hidden)
    yield from towers.weight("audio_encoder.projection", "mlp.0", 4 * group * hidden, group * hidden)
    yield from towers.weight("audio_encoder.projection", "mlp.2", width, 4 * group * hidden)
    fields.ignored(*_OF_SOUND.split()).read(audio, {})


def _both(config: Config, vision: Config, width: int) -> Shapes:
    if vision:
        yield from _vision(vision, width)
    if audio := config.get("audio_config"):
        yield from _audio(audio, width)


def _read_towers(config: Config, known: Config) -> Config:
    if not (config.get("vision_config") or config.get("audio_config")):
        return {}
    return towers.whole(_both).read(config, known)


# These shape no tensor, and only the config holds them, in every format.
_OF_SOUND = """
    audio_segment_size input_full_attention input_local_attn_heads input_local_head_dim input_local_hidden_dropout
    out_hidden_size partial_rotary_factor rope_theta speech_zeroemb_idx
"""
_TEXT = Family(
    "mimo_v2",
    "MiMoV2ForCausalLM",
    fields=(
        *fields.sizes(max_positions=32768),
        fields.key("norm_eps", "layernorm_epsilon", default=1e-6),
        fields.heads(),
        fields.rope(),
        Field(_read_lists, _write_lists),
        Field(_read_window, _write_window),
        fields.key("gqa.value_dim", "v_head_dim"),
        Field(_read_sliding, _write_sliding),
        *ROUTED_EXPERTS,
        *fields.keys(
            normalise_top_k=("norm_topk_prob", True), sliding__sliding_sinks=("add_swa_attention_sink_bias", False)
        ),
        *fields.keys(routed_scale=("routed_scaling_factor", 1.0), groups=("n_group", 1), top_groups=("topk_group", 1)),
        fields.nullable("constants.value_scale", "attention_value_scale", 0),
        fields.fixed(scoring="sigmoid", score_bias=True, mtp__mlp="dense"),
        *fields.assumed(scoring_func="sigmoid", topk_method="noaux_tc"),
        *fields.assumed(add_full_attention_sink_bias=False, n_shared_experts=None),
        # The tensors show the first three, and the lists and the window outrank the rest.
        fields.ignored("attention_projection_layout", "moe_router_dtype", fields.MTP_KEY),
        fields.ignored("hybrid_block_size", "attention_chunk_size"),
    ),
    names=MIMO_V2_FLASH.names,
    mtp_names=MIMO_V2_FLASH.mtp_names,
    readings=(engine_keys.SOME_LAYER_SLIDES, *engine_keys.needed(scoring_func="sigmoid", topk_method="noaux_tc")),
)

MIMO_V2 = Multimodal(
    "mimo_v2",
    "MiMoV2ForCausalLM",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=(
        fields.for_images(hidden_act="silu", vit_window_attn_types=None, visual_token_window_size=64, window_size=128),
        fields.ignored("num_query_groups", "out_hidden_size", "spatial_patch_size", "tokens_per_second"),
    ),
    joint=(
        Field(_read_towers, lambda arch: {}),
        fields.ignored("processor_config", "vision_model_type", "audio_start_token_id", "audio_end_token_id"),
    ),
    audio=True,
    prefixes=MIMO_V2_FLASH.prefixes,
    builds=(Build(SWIFT, tower="visual.", wrapped=True, omits=("audio_encoder", "speech_embeddings")),),
)
