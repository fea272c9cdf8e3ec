"""DeepSeek-V4: compressed attention, hyper-connections, and first layers that route by token."""

from reshard.blocks.csa import HEAVY, SPARSE
from reshard.engines import SGLANG
from reshard.families import engine_keys, fields, names
from reshard.families.deepseek_v3 import SIGMOID_ROUTING
from reshard.families.family import Config, Family, Field, InMemory, Names, Prefixes, Reading
from reshard.families.rope import read_scaling
from reshard.loaders import BRIDGE, CORE, Build
from reshard.model import Arch

_KINDS = {0: "sliding_attention", SPARSE: "compressed_sparse_attention", HEAVY: "heavily_compressed_attention"}
_UNSCALED = {"mscale": 1.0, "mscale_all_dim": 1.0}  # how YaRN says that it leaves attention's temperature alone


def _read_layers(config: Config, known: Config) -> Config:
    usual = [SPARSE if layer > 1 and layer % 2 else HEAVY for layer in range(known["layers"])]
    ratios = config.get("compress_ratios") or usual
    by_kind = {kind: ratio for ratio, kind in _KINDS.items()}
    if kinds := config.get("layer_types"):
        ratios = [by_kind[kind] for kind in kinds]
    ratios = ratios[: known["layers"]]
    if len(ratios) < known["layers"] or not _KINDS.keys() >= {*ratios}:
        raise ValueError(f"each layer needs a compression ratio of 0, {SPARSE} or {HEAVY}")
    hashed = _HASHED.read(config, known)["hashed"]
    if hashed != tuple(range(len(hashed))):
        raise ValueError("the layers that route by token are not the first")
    return {"csa.ratios": tuple(ratios), "moe.hash_layers": len(hashed)}


def _write_layers(arch: Arch) -> Config:
    mlps = ["hash_moe" if layer < arch.get("moe.hash_layers") else "moe" for layer in range(arch.layers)]
    return {"layer_types": [_KINDS[ratio] for ratio in arch.get("csa.ratios")], "mlp_layer_types": mlps}


def _ratios(arch: Arch) -> list[int]:
    """SGLang's list goes on through the MTP layers, which compress nothing."""
    return [*arch.get("csa.ratios"), *[0] * arch.mtp_layers]


def _read_rope(config: Config, known: Config) -> Config:
    """Only the layers that compress are scaled."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    main = given.get("main") or {}
    scaled = given.get("compress") or given
    scaling = read_scaling(scaled, known["max_positions"])
    if scaling.pop("attention_factor", 1) != 1 or read_scaling(main, None) or scaling.keys() & _UNSCALED.keys():
        raise ValueError("RoPE is scaled in a way that DeepSeek-V4 does not have")
    size = known["v_dim"]
    fractions = [part.get("partial_rotary_factor") for part in (main, scaled, config)]
    turned = fields.count(config, "qk_rope_head_dim", size - 1, size // 8)
    turned = next((int(size * fraction) for fraction in fractions if fraction), turned)
    compress_theta = scaled.get("rope_theta") if "compress" in given else None
    return {
        "rope_theta": float(main.get("rope_theta") or known["rope_theta"]),
        "csa.theta": float(compress_theta or known["csa.theta"]),
        "rope_scaling": scaling | _UNSCALED if scaling else {},
        "rope_dim": turned,
        "head_dim": size - turned,
        "kv_rank": size - turned,
        "kv_heads": known["heads"],
    }


def _write_rope(arch: Arch) -> Config:
    scaling = {name: value for name, value in arch.rope_scaling.items() if _UNSCALED.get(name) != value}
    return {"qk_rope_head_dim": arch.rope_dim, "rope_scaling": scaling or None}


def streams(name: str, key: str) -> Names:
    return {f"{name}.{part}": f"{key}_{part}" for part in ("fn", "base", "scale")}


def _compressor(module: str) -> Names:
    parts = {"positions": "ape", "kv": "wkv.weight", "gate": "wgate.weight", "norm": "norm.weight"}
    return {f"{module}.{name}": f"attn.{module}.{key}" for name, key in parts.items()}


_HASHED = fields.marked_layers(
    "hashed", "hash_moe", lambda i, c: i < c.get("num_hash_layers", 3), "moe", "mlp_layer_types"
)
STREAMS = (
    *fields.keys(
        mhc__streams=("hc_mult", 4), mhc__iterations=("hc_sinkhorn_iters", 20), glu_limit=("swiglu_limit", 10.0)
    ),
    fields.only("hc_eps", 1e-6),  # Megatron's is fixed
)
STREAM_NAMES: Names = {**streams("attn_streams", "hc_attn"), **streams("mlp_streams", "hc_ffn")}
_ATTENTION = {
    "q_down": "wq_a",
    "q_down_norm": "q_norm",
    "q_up": "wq_b",
    "kv": "wkv",
    "kv_norm": "kv_norm",
    "out_down": "wo_a",
    "out": "wo_b",
}
_MTP = {"mtp": "mtp.{mtp}.", "mtp_layer": "mtp.{mtp}."}
_LINEARS = {"q_down": "q_a", "q_up": "q_b", "kv": "kv", "out_down": "o_a", "out": "o_b"}
_IN_MEMORY: Names = {  # the linear layers, as an adapter names them
    **{f"attn.{name}": f"self_attn.{key}_proj.weight" for name, key in _LINEARS.items()},
    **{f"compressor.{x}": f"self_attn.compressor.{x}_proj.weight" for x in ("kv", "gate")},
    **{f"indexer.compressor.{x}": f"self_attn.compressor.indexer.{x}_proj.weight" for x in ("kv", "gate")},
    **names.mlp("shared", "mlp.shared_experts"),
    "indexer.q": "self_attn.compressor.indexer.q_b_proj.weight",
    "indexer.weighting": "self_attn.compressor.indexer.scorer.weights_proj.weight",
}
STREAM_RENAMES = {r"\.hc_(attn|ffn)_": r".\1_hc."}
_RENAMES = {
    **STREAM_RENAMES,
    r"^(model\.)?hc_head_": "model.hc_head.hc_",
    r"\.attn_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.ffn\.gate\.bias": ".ffn.gate.e_score_correction_bias",
    r"\.ffn\.": ".mlp.",
    r"\.attn\.": ".self_attn.",
    r"\.indexer\.(compressor\.)?": ".compressor.indexer.",
    r"\.weights_proj\.": ".scorer.weights_proj.",
    r"\.w(q_a|q_b|kv|gate|o_a|o_b)\.": r".\1_proj.",
    r"\.w1\.": ".gate_proj.",
    r"\.w2\.": ".down_proj.",
    r"\.w3\.": ".up_proj.",
    r"\.(compressor|indexer)\.norm\.": r".\1.kv_norm.",
    r"\.q_norm\.": ".q_a_norm.",
    r"\.ape$": ".position_bias",
    r"\.attn_sink$": ".sinks",
}

DEEPSEEK_V4 = Family(
    "deepseek_v4",
    "DeepseekV4ForCausalLM",
    fields=(
        *fields.sizes(max_positions=1048576, dense=False),
        *fields.keys(
            v_dim="head_dim",
            q_rank="q_lora_rank",
            rope_theta=("rope_theta", 10000.0),
            csa__theta=("compress_rope_theta", 160000.0),
            csa__span=("sliding_window", 128),
            csa__out_groups="o_groups",
            csa__out_rank="o_lora_rank",
            csa__index_heads="index_n_heads",
            csa__index_dim="index_head_dim",
            csa__index_top_k="index_topk",
            routed_scale=("routed_scaling_factor", 1.5),
        ),
        Field(_read_rope, _write_rope),
        Field(_read_layers, _write_layers),
        *SIGMOID_ROUTING,
        *STREAMS,
        fields.EVERY_LAYER_SPARSE,
        fields.fixed(scoring="sqrtsoftplus", mhc__learned_merge=True, mtp__apart=True),
        fields.only("num_key_value_heads", 1),
        *fields.assumed(
            scoring_func="sqrtsoftplus", topk_method="noaux_tc", compress_rates={_KINDS[r]: r for r in (SPARSE, HEAVY)}
        ),
        fields.ignored("expert_dtype", "compress_ratios", "num_hash_layers"),
    ),
    names={
        **{f"attn.{name}": f"attn.{key}.weight" for name, key in _ATTENTION.items()},
        **_compressor("compressor"),
        **_compressor("indexer.compressor"),
        **names.mlp("experts", "ffn.experts.{}", "w1", "w3", "w2"),
        **names.mlp("shared", "ffn.shared_experts", "w1", "w3", "w2"),
        **STREAM_NAMES,
        **streams("merge", "hc_head"),
        **streams("mtp.merge", "hc_head"),
        "attn_norm": "attn_norm.weight",
        "attn.sinks": "attn.attn_sink",
        "indexer.q": "attn.indexer.wq_b.weight",
        "indexer.weighting": "attn.indexer.weights_proj.weight",
        "mlp_norm": "ffn_norm.weight",
        "router": "ffn.gate.weight",
        "router.score_bias": "ffn.gate.bias",
        "router.table": "ffn.gate.tid2eid",
        "mtp.embed_norm": "enorm.weight",
        "mtp.hidden_norm": "hnorm.weight",
        "mtp.proj": "e_proj.weight",
        "mtp.hidden_proj": "h_proj.weight",
        "mtp.norm": "norm.weight",
    },
    other_names=(_IN_MEMORY,),
    in_memory=InMemory(_RENAMES, names.fused_experts("mlp.experts.gate_up_proj", "mlp.experts.down_proj")),
    resaved={r"\.attn\.norm\.": ".attn.kv_norm."},
    prefixes=(Prefixes("", embed="embed.weight", output="head.weight", **_MTP), Prefixes(**_MTP)),
    builds=(
        Build(
            BRIDGE,
            hybrid=True,
            saved_as="DeepSeekV4ModelConfig",
            own_settings="moe_router_load_balancing_type=noaux_tc",
        ),
        Build(CORE, hybrid=True),
    ),
    readings=(
        Reading(
            [SGLANG],
            holds=lambda config, arch: engine_keys.starts_with(config.get("compress_ratios"), _ratios(arch)),
            keys=lambda config, arch: {"compress_ratios": _ratios(arch)},
        ),
        engine_keys.key("num_hash_layers", lambda arch: arch.get("moe.hash_layers")),
        engine_keys.key("qk_rope_head_dim", lambda arch: arch.rope_dim, absent=64),
        *engine_keys.needed(topk_method="noaux_tc"),
        engine_keys.usual(scoring_func="sqrtsoftplus", attention_bias=False),
    ),
)
