"""Qwen4: the model of qwen4_exp, whose config has defaults for the indexer and further keys for MTP."""

import dataclasses
from collections import ChainMap

from reshard.families import engine_keys, fields
from reshard.families.family import Config, Family, Field
from reshard.families.qwen4_exp import QWEN4_EXP
from reshard.model import Arch

# By key, its field and its default.
_INDEXER = {
    "indexer_n_heads": ("qsa.index_heads", 4),
    "indexer_head_dim": ("qsa.index_dim", 256),
    "indexer_budget": ("qsa.budget", 2048),
    "indexer_compress_ratio": ("qsa.ratio", 4),
}


def _with_defaults(field: Field) -> Field:
    defaults = {name: default for name, (_, default) in _INDEXER.items()}

    def read(config: Config, known: Config) -> Config:
        return field.read(ChainMap(config, defaults), known)  # type: ignore[arg-type]

    return field._replace(read=read)


def _indexer_keys(config: Config, arch: Arch) -> Config:
    """The engines read the config as qwen4_exp's, which has no indexer unless it says so."""
    return {name: arch.get(field) for name, (field, _) in _INDEXER.items()} | {"indexer_kv_heads": 1}


def _text(config: Config) -> Family:
    assert QWEN4_EXP.language
    inherited = QWEN4_EXP.language(config)
    return dataclasses.replace(
        inherited,
        fields=(
            *map(_with_defaults, inherited.fields),
            fields.key("mtp_layers", "num_mtp_layers", "mtp_num_hidden_layers", default=0),
            fields.ignored("mtp_layer_types"),  # the tensors prove it
        ),
        readings=(*inherited.readings, engine_keys.exactly(_indexer_keys)),
    )


QWEN4_MOE = dataclasses.replace(
    QWEN4_EXP, model_type="qwen4_moe", architecture="Qwen4MoeForConditionalGeneration", language=_text
)
