"""A family as it serves a model_type that has none of its own."""

import dataclasses
from collections.abc import Iterator

from reshard.errors import InputError
from reshard.families import fields, names
from reshard.families.family import Config, Family, Field, Guess, Names, Spelling
from reshard.loaders import CORE

# What a config without these keys means. A family's own defaults would give the model a part that it lacks.
ABSENT = {
    "sliding_window": None,
    "partial_rotary_factor": 1.0,
    "first_k_dense_replace": 0,
    "routed_scaling_factor": 1.0,
    "n_group": 1,
    "topk_group": 1,
    fields.MTP_KEY: 0,
}
# By a switch, the logical tensor whose presence turns it on.
SWITCHES = {
    "qkv_bias": "attn.q.bias",
    "out_bias": "attn.out.bias",
    "mlp_bias": "mlp.down.bias",
    "qk_norm": "attn.q_norm",
}
ROPE_IN_PAIRS = "gqa.interleaved"  # the one switch that no header shows
# Spellings that mean the same in every type that has them, though no family need have them.
IN_ANY_SPELLING: Names = {**names.fused_qkv("self_attn.qkv_proj.weight"), **names.fused_mlp("mlp", "mlp")}
# Keys that mean the same in every type that has them. A borrowed family reads them, though its own type may not.
_IN_ANY_TYPE = {
    "attention_multiplier": fields.key("attention_scale", "attention_multiplier", default=None),
    "embedding_multiplier": fields.key("embedding_scale", "embedding_multiplier", default=1.0),
    "residual_multiplier": fields.key("residual_scale", "residual_multiplier", default=1.0),
    "logits_scaling": fields.key("logit_divisor", "logits_scaling", default=1.0),
    "sliding_window": fields.window(None, layers=lambda layer, config: True),
    "mlp_layer_types": fields.sparse_layers(lambda layer, config: False),
}


def borrowed(family: Family, guess: Guess, config: Config) -> Family:
    """The family for this config. Only Megatron-LM loads it: other tools and engines go by the model_type."""
    return dataclasses.replace(
        family,
        guess=guess,
        architecture=guess.architecture,
        fields=(*family.fields, *_further_fields(guess.completed(config)), fields.fixed(**guess.switches)),
        names={**family.names, **dict(_spelt(family, guess))},
        other_names=(*family.other_names, family.names),
        builds=tuple(build for build in family.builds if build.loader == CORE),
        follows_headers=False,
        readings=(),
        loaded_names=(),
        served=None,
    )


def _further_fields(config: Config) -> list[Field]:
    given = [field for key, field in _IN_ANY_TYPE.items() if config.get(key) is not None]
    return [*given, Field(_rope_fraction, lambda arch: {})]


def _rope_fraction(config: Config, known: Config) -> Config:
    """The part of a head that RoPE turns, which some families ignore. Latent attention has its own keys for that."""
    if known.get("kv_rank"):
        return {}
    return {"rope_fraction": fields.rope().read(config, known)["rope_fraction"]}


def key_of(spelling: Spelling) -> str:
    return spelling if isinstance(spelling, str) else spelling.key


def other_keys(family: Family, stored: Names) -> dict[str, str]:
    """By logical tensor, each key of these names that is not the family's usual one."""
    return {name: key_of(spelling) for name, spelling in stored.items() if spelling != family.names.get(name)}


def _spelt(family: Family, guess: Guess) -> Iterator[tuple[str, Spelling]]:
    """The family's spelling for each key that the guess names."""
    for name, key in guess.keys.items():
        known = (other[name] for other in (*family.other_names, IN_ANY_SPELLING) if name in other)
        spellings = [spelling for spelling in known if key_of(spelling) == key]
        if not spellings:
            raise InputError(f"The family {family.model_type} has no key {key[:80]!r}. Give --family again.")
        yield name, spellings[0]
