"""Fields that give a model its shapes: its widths, its heads, its experts and a classifier's labels."""

from reshard.families.family import Config, Field
from reshard.families.fields.layer_kinds import EVERY_LAYER_SPARSE
from reshard.families.fields.plain import checked_value, count, derived, key

CLASSIFIER = "ForSequenceClassification"
TOKEN_CLASSIFIER = "ForTokenClassification"
HEAD_BIAS = "token_classification_bias"
MTP_KEY = "num_nextn_predict_layers"


def sizes(max_positions: int, norm_eps: float = 1e-6, dense: bool = True, tied: bool = False) -> tuple[Field, ...]:
    """What every family's config has. `dense` is off for one that has no dense MLP, and so no width for it."""
    return (
        key("layers", "num_hidden_layers"),
        key("hidden", "hidden_size"),
        key("heads", "num_attention_heads"),
        key("ffn", "intermediate_size") if dense else Field(_no_mlp, lambda arch: {}),
        key("vocab", "vocab_size"),
        key("max_positions", "max_position_embeddings", default=max_positions),
        key("tied", "tie_word_embeddings", default=tied),
        key("norm_eps", "rms_norm_eps", default=norm_eps),
        key("activation", "hidden_act", default="silu"),
        Field(key("causal", "is_causal", default=True).read, lambda arch: {} if arch.causal else {"is_causal": False}),
        Field(_classifier, lambda arch: {"num_labels": arch.labels} if arch.labels else {}),
    )


def _classifier(config: Config, _: Config) -> Config:
    names = [str(name) for name in config.get("architectures") or ()]
    biased = bool(config.get(HEAD_BIAS, True))
    if not any(name.endswith((CLASSIFIER, TOKEN_CLASSIFIER)) for name in names):
        return {}
    labels = len(config.get("id2label") or ()) or count(config, "num_labels", default=2)
    by_token = any(name.endswith(TOKEN_CLASSIFIER) for name in names)
    return {"labels": labels, "tied": False, "head_bias": biased and by_token}


def _no_mlp(config: Config, known: Config) -> Config:
    config.get("intermediate_size")
    return {"ffn": 4 * known["hidden"]}  # Megatron's default


def heads(kv_heads: int | None = None, head_dim: int | None = None) -> Field:
    """Grouped-query attention. Without a default, there is a KV head for each head, and heads share out the width."""

    def read(config: Config, known: Config) -> Config:
        usual = known["heads"]
        if kv_heads and "num_key_value_heads" not in config:
            usual = kv_heads
        groups = checked_value(config, "kv_heads", ["num_key_value_heads"], usual)
        if not groups or known["heads"] % groups:
            raise ValueError(f"{known['heads']} attention heads do not divide among {groups} KV heads")
        size = checked_value(config, "head_dim", ["head_dim"], head_dim or known["hidden"] // known["heads"])
        if not size:
            raise ValueError(f"{known['heads']} attention heads do not fit a width of {known['hidden']}")
        return {"kv_heads": groups, "head_dim": size}

    return Field(read, lambda arch: {"num_key_value_heads": arch.kv_heads, "head_dim": arch.head_dim})


def attention_bias(default: bool = False) -> tuple[Field, ...]:
    """One switch for the biases of all four attention projections."""
    return key("qkv_bias", "attention_bias", default=default), derived("out_bias", lambda known: known["qkv_bias"])


def uniform_experts() -> tuple[Field, ...]:
    """Every layer has experts, and intermediate_size is their width."""
    return (
        key("experts", "num_local_experts", "num_experts"),
        key("top_k", "num_experts_per_tok"),
        key("expert_ffn", "intermediate_size"),
        EVERY_LAYER_SPARSE,
    )


def shared_experts(default: int, name: str = "n_shared_experts") -> Field:
    """A shared MLP that is some number of experts wide."""

    def read(config: Config, known: Config) -> Config:
        count = checked_value(config, "experts", [name], 0 if name in config else default)
        return {"shared_ffn": count * known["expert_ffn"]}

    return Field(read, lambda arch: {name: arch.shared_ffn // max(arch.expert_ffn, 1)})
