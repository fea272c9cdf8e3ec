"""Qwen3.8-Flash-Next: Qwen3.5 with gated residual streams, an indexer and a table of n-grams."""

import dataclasses
import math
from typing import Any

from reshard import gap_names
from reshard.config import flattened
from reshard.families import engine_keys, fields, hard_coded
from reshard.families.family import Config, Field, HardCoded, InMemory, Names, Parts
from reshard.families.qwen2_5_vl import mrope
from reshard.families.qwen3_5 import EXPERTS, QWEN3_5, QWEN3_5_MOE_TEXT
from reshard.families.qwen3_next import DELTANET, FULL_INTERVAL, linear_layers
from reshard.families.qwen3_vl import INTERLEAVED_MROPE
from reshard.loaders import BRIDGE, SWIFT, Build
from reshard.model import Arch

_NGRAM = fields.keys(
    ngram__taps=("ple_conv_kernel_size", 4),
    ngram__order=("ngram_size", 3),
    ngram__heads_each=("heads_per_ngram", 8),
    ngram__least_rows=("ngram_vocab_size_base", 20_000_000),
    ngram__multiple=("make_ngram_vocab_size_divisible_by", 128),
    ngram__seed=("seed", 1234),
)


def _end_token(given: Any) -> int:
    """The first of the ids that end a text, or -1."""
    if given is None:
        return -1
    return int(given[0] if isinstance(given, list) else given)


def _read_table(config: Config, known: Config) -> Config:
    end = config.get("eos_token_id")
    return {
        "ngram.layers": tuple(layer - 1 for layer in sorted({*(config.get("ple_layer_ids") or ())})),
        "ngram.streams": known["gated_residual.streams"],
        "ngram.width": fields.count(config, "ple_embed_dim") if config.get("ple_embed_dim") else known["hidden"],
        "ngram.parts": fields.count(config, "split_ngram_parts", default=512),
        "ngram.end_token": _end_token(end),
    }


def _write_table(arch: Arch) -> Config:
    return {
        "ple_layer_ids": [layer + 1 for layer in arch.get("ngram.layers")],
        "ple_embed_dim": arch.get("ngram.width"),
        "split_ngram_parts": arch.get("ngram.parts") or math.gcd(arch.get("ngram.multiple"), 128),  # the release's
        "eos_token_id": arch.get("ngram.end_token"),
    }


def _streams(name: str, key: str) -> Names:
    parts = {
        "norm": "hc_norm",
        "down": "input_mix_weight_down",
        "up": "input_mix_weight_up",
        "inject": "block_inject_weight",
    }
    return {f"{name}.{part}": f"{key}.{module}.weight" for part, module in parts.items()}


_WHOLE_TABLE: Names = {"ngram.table": "ple.ple_embedding.ngram_embedding.weight"}
_USUAL_FRACTION = HardCoded(
    gap_names.PARTIAL_ROTARY_FACTOR,
    lambda config, _: any(key.endswith("partial_rotary_factor") for key in flattened(config)),
    "RoPE on a quarter of a head, unless partial_rotary_factor is set",
)
_TEXT = dataclasses.replace(
    QWEN3_5_MOE_TEXT,
    fields=(
        *fields.sizes(max_positions=32768, dense=False),
        fields.heads(kv_heads=2, head_dim=256),
        fields.rope(),
        mrope([11, 11, 10]),
        *DELTANET,
        linear_layers("indexed_attention full_attention"),
        *EXPERTS,
        *_NGRAM,
        *fields.keys(
            normalise_top_k=("norm_topk_prob", True),
            deltanet__gate=("output_gate_type", "silu"),
            gated_residual__streams=("hc_count", 4),
            gated_residual__rank=("hc_lowrank", 320),
            qsa__index_heads="indexer_n_heads",
            qsa__index_dim="indexer_head_dim",
            qsa__budget="indexer_budget",
            qsa__ratio="indexer_compress_ratio",
        ),
        Field(_read_table, _write_table),
        fields.fixed(deltanet__apart=True),
        fields.only("indexer_kv_heads", 1),
        fields.key("mtp_layers", "mtp_num_hidden_layers", default=0),
        fields.ignored("mamba_ssm_dtype", "number_of_conv_states", "mtp", "mtp_use_dedicated_embeddings"),
    ),
    names={
        **QWEN3_5_MOE_TEXT.names,
        "mtp.proj": "fc_embedding.weight",
        "mtp.hidden_proj": "fc_hidden.weight",
        **_streams("mtp.merge", "hyper_connection_mixer"),
        **_streams("attn_streams", "attn_hyper_connection"),
        **_streams("mlp_streams", "mlp_hyper_connection"),
        **_streams("merge", "{body}hyper_connection_mixer"),
        **{f"indexer.{x}_norm": f"self_attn.indexer.{x}_layernorm.weight" for x in "qk"},
        **{f"ngram.{x}": f"ple.{x}_proj.weight" for x in ("key", "value")},
        **{f"ngram.{x}_norm": f"ple.norm_{x}.weight" for x in ("key", "query", "conv")},
        "indexer.qk": "self_attn.indexer.index_qk_proj.weight",
        "ngram.conv": "ple.conv1d.weight",
        "ngram.multipliers": "ple.ple_embedding.layer_multipliers",
        "ngram.sizes": "ple.ple_embedding.ngram_heads_vocab_sizes",
        "ngram.offsets": "ple.ple_embedding.ngram_heads_offsets",
        "ngram.table": Parts("ple.ple_embedding.ngram_embedding.shard_{}.weight", "ngram.parts"),
    },
    mtp_names={},  # its experts are fused, as the decoder's are
    other_names=(*QWEN3_5_MOE_TEXT.other_names, _WHOLE_TABLE),
    in_memory=InMemory(names=_WHOLE_TABLE),
    hard_coded={BRIDGE: (hard_coded.UNSCALED_ROPE, hard_coded.NORMALISED_ROUTING, _USUAL_FRACTION)},
    # Here SGLang goes by layer_types too, so layers that no interval describes do no harm.
    readings=(FULL_INTERVAL._replace(engines=()), engine_keys.usual(mamba_ssm_dtype="float32"), INTERLEAVED_MROPE),
)
_OWN = "ple_embedding_sharding=tp ple_freeze_ngram_embeddings ple_unigram_vocab_size qsa_force_sparse qwen4_mrope"

QWEN4_EXP = dataclasses.replace(
    QWEN3_5,
    model_type="qwen4_exp",
    architecture="Qwen4ExpForConditionalGeneration",
    language=lambda _: _TEXT,
    joint=fields.assumed(language_model_only=False),
    builds=(
        Build(BRIDGE, hybrid=True, tower="qwen_vit", saved_as="Qwen4ExpVLModelConfig", own_settings=_OWN),
        Build(SWIFT),
    ),
)
