"""Muse Spark: gated attention and residuals, experts in a latent space, and towers for images and for sound."""

import math

from reshard.families import fields, names, towers
from reshard.families.family import Config, Family, Field, Prefixes
from reshard.families.multimodal import Multimodal
from reshard.loaders import BRIDGE, Build
from reshard.model import Arch
from reshard.vision import Shapes


def _read_attention(config: Config, known: Config) -> Config:
    layers = range(known["layers"])
    thetas = config.get("layer_rope_theta")
    if not thetas:
        thetas = [known["rope_theta"] if _slides(i, config) else 0.0 for i in layers]
    if len(thetas) < len(layers):
        raise ValueError("layer_rope_theta has fewer entries than there are layers")
    scale = float(config.get("qk_scale_factor", 5.4730064863875)) * known["head_dim"] ** -0.5
    return {"gqa.no_rope": tuple(i for i in layers if not thetas[i]), "attention_scale": scale}


def _write_attention(arch: Arch) -> Config:
    thetas = [0.0 if i in arch.get("gqa.no_rope") else arch.rope_theta for i in range(arch.layers)]
    return {"layer_rope_theta": thetas, "qk_scale_factor": (arch.attention_scale or 0) * arch.head_dim**0.5}


def _slides(layer: int, config: Config) -> bool:
    return bool((config["num_hidden_layers"] - 1 - layer) % 4)


def _towers(config: Config, vision: Config, width: int) -> Shapes:
    hidden, ffn, patch, frames = towers.sizes(
        vision, hidden_size=1536, intermediate_size=8960, patch_size=14, patch_temporal=2
    )
    places = math.prod(towers.sizes(vision, pos_emb_height=32, pos_emb_width=32))
    merged, inner = towers.sizes(config, out_hidden_size=6144, projector_hidden_size=4096)
    yield from towers.weight("vision_tower.patch_embedder", "patch_embedding", hidden, frames * 3 * patch**2)
    yield from towers.weight("vision_tower.patch_embedder", "position_embedding_table", places, hidden)
    yield from towers.biased("vision_tower", "ln_pre ln_post", hidden)
    for layer in towers.layers("vision_tower.layers", vision, 50):
        yield from towers.biased(layer, "norm1 norm2", hidden)
        yield from towers.biased(f"{layer}.attn", "q_proj k_proj v_proj proj", hidden, hidden)
        yield from towers.mlp(layer, hidden, ffn)
    yield from towers.weight("vision_adapter", "fc1", inner, merged)
    yield from towers.weight("vision_adapter", "fc2", inner, inner)
    yield from towers.weight("", "vision_projection", width, inner)
    yield from _audio(config.get("audio_config") or {}, width)


def _audio(audio: Config, width: int) -> Shapes:
    stages = (audio.get(name, usual) for name, usual in _STAGES.items())
    (taps,) = towers.sizes(audio, conv_kernel_size=7)
    before = 1
    for layer, patch, hidden, depth in zip(towers.layers("audio_tower.layers", audio, 4), *stages, strict=True):
        yield from towers.biased(layer, "patch_embedder.proj", hidden, before * patch)
        yield from towers.weight(layer, "patch_embedder.norm", hidden)
        for block in towers.layers(f"{layer}.conv_blocks", {}, depth):
            yield from towers.biased(block, "conv", hidden, 1, taps)
            yield from towers.weight(block, "norm", hidden)
            yield from towers.mlp(block, hidden, int(hidden * audio.get("mlp_ratio", 4)))
        before = hidden
    yield from towers.weight("audio_tower", "norm", before)
    yield from towers.biased("audio_tower", "proj", width, before)
    yield from towers.weight("audio_tower", "post_proj_norm", width)
    fields.ignored("hidden_act", "rms_norm_eps", "out_hidden_size").read(audio, {})


_STAGES = {"patch_sizes": (16, 6, 5, 4), "hidden_sizes": (256, 512, 1024, 2048), "depths": (2, 2, 2, 2)}
_TEXT = Family(
    "muse_spark_text",
    "MuseSparkForCausalLM",
    fields=(
        *fields.sizes(max_positions=1048576, norm_eps=1e-5),
        fields.heads(kv_heads=16, head_dim=64),
        fields.rope(theta=500000.0, whole_head=True),
        fields.window(2048, layers=_slides),
        Field(_read_attention, _write_attention),
        *fields.keys(
            experts="num_local_experts",
            top_k="num_experts_per_tok",
            expert_ffn="moe_intermediate_size",
            moe__latent="moe_hidden_size",
            routed_scale=("routed_scaling_factor", 1.0),
            constants__logit_scale=("output_multiplier", 0.1767766952966369),
            sandwich__eps=("post_norm_eps", 1e-8),
            sandwich__gate_temperature=("residual_gate_temperature", 0.3),
        ),
        fields.cap(20.0),
        fields.sparse_layers(lambda *_: True),
        fields.fixed(scoring="sigmoid", score_bias=True, moe__latent_norms=True, norm__zero_centered=True),
        fields.fixed(gqa__output_gate=True, gqa__gate_apart=True, sandwich__norms=("mlp",), norm__plain_final=True),
    ),
    names={
        **names.DENSE,
        **names.SANDWICH,
        **names.IN_MEMORY,
        "attn.gate": "self_attn.gate_proj.weight",
        "attn_residual_gate": "post_attention_residual_gate.gate",
        "mlp_residual_gate": "post_feedforward_residual_gate.gate",
        **names.BIAS_INSIDE,
        "latent.down": "mlp.pre_expert_proj.weight",
        "latent.up": "mlp.post_expert_proj.weight",
        "latent.input_norm": "mlp.pre_expert_norm.weight",
        "latent.output_norm": "mlp.experts.post_expert_norm.weight",
    },
)

MUSE_SPARK = Multimodal(
    "muse_spark",
    "MuseSparkForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=(
        fields.for_images(num_attention_heads=16, hidden_act="gelu", layer_norm_eps=1e-5, merge_size=2),
        fields.for_images(layer_types=None, rope_parameters=None),
        fields.ignored("max_position_embeddings"),
    ),
    joint=(towers.whole(_towers), fields.for_images(projector_hidden_act="gelu")),
    audio=True,
    prefixes=(Prefixes("model.language_model.", "", "model."),),
    builds=(Build(BRIDGE, hybrid=True, tower="", language="", style="muse", saved_as="MuseSparkModelConfig"),),
)
