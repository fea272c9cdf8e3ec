"""MiniMax-M3: MiniMax-M2's experts with a clamped gate, lightning indexers, and a tower that is kept whole."""

import dataclasses

from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, names, towers
from reshard.families.family import Config, Field, InMemory, Prefixes
from reshard.families.minimax_m2 import MINIMAX_M2, ROTARY_DIM, ROUTING_AND_NORMS
from reshard.families.multimodal import Multimodal
from reshard.loaders import BRIDGE, Build
from reshard.model import Arch
from reshard.vision import Shapes

_INDEXER = {  # each field's key, its key in the release's sparse_attention_config, and its default
    "index_heads": ("index_n_heads", "sparse_num_index_heads", 4),
    "index_dim": ("index_head_dim", "sparse_index_dim", 128),
    "block_size": ("index_block_size", "sparse_block_size", 128),
    "top_blocks": ("index_topk_blocks", "sparse_topk_blocks", 16),
    "local_blocks": ("index_local_blocks", "sparse_local_block", 1),
}

_BY_LAYER = ("sparse_attention_freq", "sparse_disable_index_value")
_USUAL_SPARSE = {"use_sparse_attention": True, "sparse_init_block": 0, "sparse_score_type": "max"}


def _sparse(config: Config) -> Config:
    return config.get("sparse_attention_config") or {}


def _indexer(field: str, name: str, release: str, default: int) -> Field:
    key = fields.key(f"lightning.{field}", name, default=default)

    def read(config: Config, known: Config) -> Config:
        """The release's key outranks transformers' own."""
        return key.read({name: _sparse(config).get(release, config.get(name))}, known)

    return Field(read, key.write)


def _has_experts(layer: int, config: Config) -> bool:
    marks = config.get("moe_layer_freq")
    return bool(marks[layer]) if marks else True


def _has_indexer(layer: int, config: Config) -> bool:
    marks = _sparse(config).get("sparse_attention_freq")
    return bool(marks[layer]) if marks else False


def _sparse_keys(config: Config, arch: Arch) -> Config:
    sizes = {release: arch.get(f"lightning.{field}") for field, (_, release, _) in _INDEXER.items()}
    layers = dict.fromkeys(_BY_LAYER, engine_keys.marked(arch, "lightning.layers"))
    return {"sparse_attention_config": {**_USUAL_SPARSE, **_sparse(config), **sizes, **layers}}


def _other_sparse_keys(config: Config, known: Config) -> Config:
    """transformers reads none of these, or lets layer_types outrank them."""
    return fields.ignored(*_BY_LAYER, *_USUAL_SPARSE).read(_sparse(config), known)


def _tower_keys(vision: Config, arch: Arch) -> Config:
    """SGLang's tower has no defaults for these. Those that the config has are kept."""
    compression = {name: vision.get(name, 2) for name in ("spatial_merge_size", "temporal_patch_size")}
    usual = {
        "img_token_compression_config": {"image_token_compression_method": "patch_merge", **compression},
        "position_embedding_type": "rope",
        "rope_mode": "3d",
        "vision_segment_max_frames": 4,
    }
    return {name: vision.get(name, value) for name, value in usual.items()}


def _tower(config: Config, vision: Config, width: int) -> Shapes:
    hidden, ffn, channels, patch = towers.sizes(
        vision, hidden_size=1280, intermediate_size=5120, num_channels=3, patch_size=14
    )
    frames, merge = towers.sizes(vision, temporal_patch_size=2, spatial_merge_size=2)
    (inner,) = towers.sizes(config, projector_hidden_size=6144)
    yield from towers.weight(
        "vision_tower.vision_model", "embeddings.patch_embedding", hidden, channels, frames, patch, patch
    )
    yield from towers.biased("vision_tower.vision_model", "pre_layrnorm", hidden)
    for layer in towers.layers("vision_tower.vision_model.encoder.layers", vision, 32):
        yield from towers.biased(layer, "layer_norm1 layer_norm2", hidden)
        yield from towers.biased(f"{layer}.self_attn", "q_proj k_proj v_proj out_proj", hidden, hidden)
        yield from towers.mlp(layer, hidden, ffn)
    for module, columns in (("multi_modal_projector", hidden), ("patch_merge_mlp", width * merge**2)):
        yield from towers.biased(module, "linear_1", inner, columns)
        yield from towers.biased(module, "linear_2", width, inner)


_TEXT = dataclasses.replace(
    MINIMAX_M2,
    fields=(
        *fields.sizes(max_positions=524288),
        fields.heads(kv_heads=4, head_dim=128),
        fields.rope(theta=5e6),
        fields.ignored("rotary_dim"),  # transformers goes by partial_rotary_factor
        *fields.uniform_experts(),
        *fields.keys(ffn="dense_intermediate_size", shared_ffn="shared_intermediate_size"),
        *fields.keys(routed_scale=("routed_scaling_factor", 2.0), glu_limit=("swiglu_limit", 7.0)),
        fields.sparse_layers(_has_experts),
        fields.marked_layers("lightning.layers", "indexed_attention minimax_m3_sparse", _has_indexer),
        *(_indexer(field, *keys) for field, keys in _INDEXER.items()),
        Field(lambda *_: {"activation": "clamped_glu"}, lambda _: {"hidden_act": "silu"}),  # hidden_act is unused
        fields.only("swiglu_alpha", 1.702),
        Field(_other_sparse_keys, lambda arch: {}),
        fields.ignored("moe_layer_freq", "n_shared_experts", "scoring_func", "use_routing_bias"),
        fields.ignored("use_qk_norm", "qk_norm_type", "use_gemma_norm"),
        fields.fixed(qk_norm=True, norm__zero_centered=True, scoring="sigmoid", score_bias=True),
    ),
    names={
        **MINIMAX_M2.names,
        **names.mlp("shared", "block_sparse_moe.shared_experts"),
        **{f"indexer.{x}": f"self_attn.index_{x}.weight" for x in ("q_proj", "q_norm", "k_proj", "k_norm")},
    },
    other_names=(
        {
            **names.IN_MEMORY,
            **names.BIAS_INSIDE,
            **names.fused_mlp("mlp", "mlp"),
            **names.fused_mlp("shared", "mlp.shared_experts"),
            **{f"indexer.{x}_proj": f"self_attn.indexer.{x}_proj.weight" for x in "qk"},
        },
    ),
    in_memory=InMemory({r"\.index_([qk])_norm\.": r".indexer.\1_norm."}),
    readings=(
        ROTARY_DIM,
        *ROUTING_AND_NORMS,
        *engine_keys.needed(qk_norm_type="per_head", use_gemma_norm=True, hidden_act="swigluoai"),
        engine_keys.marks("moe_layer_freq", "moe_layers", [SGLANG]),
        engine_keys.exactly(_sparse_keys),
        engine_keys.exactly(_tower_keys)._replace(tower=True),
        # SGLang's shared expert is this many experts wide. It stops at any other width.
        engine_keys.key("n_shared_experts", lambda arch: max(arch.shared_ffn // arch.expert_ffn, 1)),
    ),
)
_OWN = (
    "transformer_layer_spec index_head_dim index_n_heads lightning_indexer_layers"  # the tensors prove the last three
)
_TOWER_RENAMES = {
    r"\.patch_merge_mlp\.": ".multi_modal_projector.merge_",
    r"\.vision_model\.(encoder\.)?": ".",
    r"\.patch_embedding\.": ".proj.",
}

MINIMAX_M3_VL = Multimodal(
    "minimax_m3_vl",
    "MiniMaxM3SparseForConditionalGeneration",
    text_key="text_config",
    language=lambda _: _TEXT,
    tower=(
        fields.for_images(num_attention_heads=16, hidden_act="gelu", layer_norm_eps=1e-5, rope_parameters=None),
        fields.ignored("image_size", "img_token_compression_config", "position_embedding_type"),
        fields.ignored("rope_mode", "vision_segment_max_frames"),
    ),
    joint=(towers.whole(_tower), fields.ignored("merged_hidden_size")),
    prefixes=(Prefixes("language_model.model.", "language_model."), Prefixes("model.language_model.", "", "model.")),
    in_memory=InMemory(_TOWER_RENAMES),
    builds=(Build(BRIDGE, tower="", saved_as="MiniMaxM3VLModelConfig", own_settings=_OWN),),
)
