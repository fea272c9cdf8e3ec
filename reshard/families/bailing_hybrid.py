"""Ling 2.5 and 2.6: Ling 2's experts, with gated linear attention in most layers and latent attention in the rest."""

from reshard.families import engine_keys, fields, hard_coded
from reshard.families.bailing_moe import ENGINE_KEYS, MTP_NAMES, NAMES, PREFIXES, SHARED_IN_SWIFT, SINCE_LING_2
from reshard.families.deepseek_v2 import LATENT_NAMES
from reshard.families.family import Config, Family, Field, Fused, Numbered
from reshard.loaders import SWIFT, Build
from reshard.model import Arch

_GROUP = "layer_group_size"
_LING_3 = "this is Ling 3, and no release of megatron-core has the gate of its latent attention."


def _read_layers(config: Config, known: Config) -> Config:
    """Latent attention ends each group, and takes every layer after the last whole group."""
    group = fields.count(config, _GROUP)
    grouped = known["layers"] // group * group
    return {"gla.layers": tuple(layer for layer in range(grouped) if (layer + 1) % group)}


def _latent_layers(arch: Arch) -> list[int]:
    return [layer for layer in range(arch.layers) if layer not in arch.get("gla.layers")]


def _write_layers(arch: Arch) -> Config:
    return {_GROUP: min(_latent_layers(arch), default=arch.layers) + 1}


def _read_rope(config: Config, known: Config) -> Config:
    """partial_rotary_factor is about linear attention's heads. ms-swift has one table of positions for both kinds."""
    values = dict(fields.rope(theta=600000.0).read(config, known))
    if int(known["gla.size"] * values.pop("rope_fraction")) != known["rope_dim"]:
        raise ValueError("head_dim times partial_rotary_factor differs from qk_rope_head_dim")
    if config.get("num_kv_heads_for_linear_attn") not in (None, known["heads"]):
        raise ValueError("num_kv_heads_for_linear_attn differs from num_attention_heads")
    return values


def _write_rope(arch: Arch) -> Config:
    fraction = arch.rope_dim / (arch.get("gla.size") or arch.rope_dim or 1)
    return {**fields.rope().write(arch), "partial_rotary_factor": fraction}


_QKV = Fused("attention.query_key_value.weight", ("q", "k", "v"))
BAILING_HYBRID = Family(
    "bailing_hybrid",
    "BailingMoeV2_5ForCausalLM",
    fields=(
        *fields.sizes(max_positions=32768),
        *fields.keys(head_dim="qk_nope_head_dim", rope_dim="qk_rope_head_dim", v_dim="v_head_dim"),
        fields.key("kv_rank", "kv_lora_rank"),
        fields.nullable("q_rank", "q_lora_rank", absent=0),
        Field(lambda _, known: {"kv_heads": known["heads"]}, lambda arch: {"num_key_value_heads": arch.heads}),
        *fields.keys(gla__size="head_dim", gla__norm_groups="group_norm_size"),
        Field(_read_layers, _write_layers),
        Field(_read_rope, _write_rope),
        *SINCE_LING_2,
        fields.only("rope_interleave", True),
        *fields.assumed(linear_silu=False, use_linear_silu=False, linear_rope=True),
    ),
    names={
        **NAMES,
        **MTP_NAMES,
        **{name: str(key).replace("self_attn", "attention") for name, key in LATENT_NAMES.items()},
        "attn.q": "attention.q_proj.weight",
        **{f"gla.{part}": _QKV for part in _QKV.parts},
        **{f"gla.{part}": NAMES[f"attn.{part}"] for part in ("q_norm", "k_norm", "out")},
        "gla.gate": "attention.g_proj.weight",
        "gla.norm": "attention.g_norm.weight",
    },
    prefixes=PREFIXES,
    builds=(Build(SWIFT),),
    hard_coded={SWIFT: (SHARED_IN_SWIFT, hard_coded.SILU)},
    numbered=Numbered(lambda arch: arch.layers, "a layer's decay follows from the model's depth", whole=True),
    readings=(*ENGINE_KEYS, engine_keys.interval(_GROUP, _latent_layers, "latent attention", engine_keys.BOTH)),
    generations=dict.fromkeys(("BailingMoeV3", "BailingHybrid"), _LING_3),
)
