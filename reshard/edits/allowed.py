"""The values that --set may give: those with which transformers loads a model and runs it.

transformers is not imported here. The tests hold these rules against it.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard.checkpoint.checkpoint import Description
from reshard.config import ModelConfig
from reshard.edits import generation
from reshard.edits.common import Config
from reshard.edits.generation import COUNT, POSITIVE, SHARE, SWITCH, ValueRule, is_number
from reshard.errors import InputError
from reshard.families import rope
from reshard.model import Arch

ROPE_OBJECTS = ("rope_scaling", "rope_parameters")  # transformers 4's and 5's
# All of transformers' that have no weights of their own.
ACTIVATIONS = """
    gelu gelu_10 gelu_accurate gelu_fast gelu_new gelu_python gelu_python_tanh gelu_pytorch_tanh hardswish laplace
    leaky_relu linear mish quick_gelu relu relu2 relu6 sigmoid silu sqrtsoftplus swish tanh
""".split()  # noqa: SIM905


def _one_of(*choices: str) -> ValueRule:
    return ValueRule(lambda value: value in choices, f"one of {', '.join(choices)}")


def _is_labels(value: Any) -> bool:
    return isinstance(value, dict) and all(key.isdecimal() and isinstance(name, str) for key, name in value.items())


def _is_label_ids(value: Any) -> bool:
    return isinstance(value, dict) and all(type(number) is int for number in value.values())


_ACTIVATION = _one_of(*ACTIVATIONS)
_FROM_ZERO = ValueRule(lambda value: is_number(value) and 0 <= value < 1e30, "a number from 0")
_BELOW_ZERO = ValueRule(lambda value: is_number(value) and -1e30 < value < 0, "a number below 0")
_BASE = ValueRule(lambda value: is_number(value) and 1 < value < 1e30, "a number above 1")
_DROPOUT = ValueRule(lambda value: is_number(value) and 0 <= value < 1, "a number from 0, and below 1")
_FACTORS = ValueRule(
    lambda value: isinstance(value, list) and all(map(POSITIVE.allows, value)), "a list of numbers above 0"
)
# These change nothing that a model computes at inference. Every family reads them, whether its config has them or not.
OF_EVERY_MODEL = {
    "attention_dropout": _DROPOUT,
    "initializer_range": SHARE,
    "id2label": ValueRule(_is_labels, "an object from numbers to names"),
    "label2id": ValueRule(_is_label_ids, "an object from names to numbers"),
    "problem_type": _one_of("regression", "single_label_classification", "multi_label_classification"),
}
OF_EXPERTS = {"router_aux_loss_coef": _FROM_ZERO, "output_router_logits": SWITCH}
# A number that has no rule here must be above 0.
_RULES = {
    **generation.RULES,
    **OF_EVERY_MODEL,
    **OF_EXPERTS,
    **dict.fromkeys(("hidden_act", "hidden_activation", "projector_hidden_act"), _ACTIVATION),
    **dict.fromkeys(("first_k_dense_replace", "max_window_layers", "moe_layer_start_index", "seed"), COUNT),
    **dict.fromkeys(("index_local_blocks", "sparse_local_block"), COUNT),
    **dict.fromkeys(("mscale", "mscale_all_dim", "attn_scale", "aux_loss_alpha", "router_jitter_noise"), _FROM_ZERO),
    **dict.fromkeys(("linear_lower_bound", "gate_lower_bound"), _BELOW_ZERO),
    **dict.fromkeys(("dropout", "hidden_dropout_prob", "projection_dropout", "drop_path_rate"), _DROPOUT),
    **dict.fromkeys(("short_factor", "long_factor"), _FACTORS),
    **dict.fromkeys(("rope_type", "type"), _one_of(*rope.HEEDED)),
    rope.ORIGINAL: generation.LENGTH,
    **dict.fromkeys(("rope_theta", "compress_rope_theta", "rope_local_base_freq", "swa_rope_theta"), _BASE),
    "truncate": SWITCH,
    "factor": ValueRule(lambda value: is_number(value) and 1 <= value < 1e30, "a number from 1"),
    "partial_rotary_factor": ValueRule(lambda value: is_number(value) and 0 < value <= 1, "above 0, and at most 1"),
    "output_gate_type": _one_of("silu", "sigmoid"),
}
# Where null turns a thing off.
_NULLABLE = (*ROPE_OBJECTS, "sliding_window", "final_logit_softcapping", "auto_map")
_NEEDED_BY_ROPE = {
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
    "longrope": ("short_factor", "long_factor"),
}


def has_rule(key: str) -> bool:
    return key in _RULES or key in _NULLABLE or generation.is_token_key(key)


def checked(name: str, value: Any, usual: Any, vocab: int) -> Any:
    """The value as a config must spell it. `usual` is a value of the right type, or None if none is known."""
    key = name.rpartition(".")[2]
    if value is None:
        if key in _NULLABLE or (key in generation.KEYS and key != "use_cache"):
            return None
        raise InputError(f"--set {name} cannot be null. Give it a value.")
    if isinstance(value, dict) and key not in _RULES and (usual is None or isinstance(usual, dict)):
        usual_items = usual or {}
        return {inner: checked(f"{name}.{inner}", item, usual_items.get(inner), vocab) for inner, item in value.items()}
    rule = _rule_for(key, value, usual, vocab)
    if not rule.allows(value):
        raise InputError(f"--set {name} is {str(value)[:40]!r}, which is not a usable value. Give {rule.wanted}.")
    # transformers refuses 1 where it has declared a float, and 1.0 where it has declared a whole number.
    if type(value) is int and (type(usual) is float or key == "final_logit_softcapping"):
        return float(value)
    if type(value) is float and type(usual) is int and value.is_integer():
        return int(value)
    return value


def _rule_for(key: str, value: Any, usual: Any, vocab: int) -> ValueRule:
    if generation.is_token_key(key):
        return _token_rule(key, vocab)
    if key in _RULES:
        return _RULES[key]
    if type(usual) is int:
        return ValueRule(lambda given: POSITIVE.allows(given) and given == int(given), "a whole number from 1")
    if is_number(usual) or (usual is None and is_number(value)):
        return POSITIVE
    if isinstance(usual, list) and usual:
        kinds = {type(item) for item in usual}
        if float in kinds:
            kinds.add(int)
        return ValueRule(
            lambda given: isinstance(given, list) and all(type(item) in kinds for item in given),
            f"a list such as {str(usual)[:40]}",
        )
    return ValueRule(lambda given: usual is None or type(given) is type(usual), f"a value such as {str(usual)[:40]!r}")


def _token_rule(key: str, vocab: int) -> ValueRule:
    def is_id(value: Any) -> bool:
        return type(value) is int and 0 <= value < vocab

    def is_list(value: Any) -> bool:
        return isinstance(value, list) and bool(value) and all(map(is_id, value))

    within = f"in the vocabulary, from 0 to {vocab - 1}"
    if key in generation.ID_LISTS:
        return ValueRule(is_list, f"a list of ids {within}")
    if key.endswith("eos_token_id"):
        return ValueRule(lambda value: is_id(value) or is_list(value), f"an id or a list of ids {within}")
    return ValueRule(is_id, f"an id {within}")


def require_no_new_conflict(before: Description, after: Description, flag: str) -> None:
    """Refuse settings that do not go together. A conflict that the source has already stays."""
    standing = list(_conflicts(before.config, before.arch))
    for conflict in _conflicts(after.config, after.arch):
        if conflict not in standing:
            raise InputError(f"{flag} would give a model that does not load or run: {conflict}.")


def _conflicts(config: Config, arch: Arch) -> Iterator[str]:
    """Why settings that are each valid do not go together."""
    text = ModelConfig(config).language
    yield from _routing_conflicts(arch)
    for name in ROPE_OBJECTS:
        given = text.get(name)
        if isinstance(given, dict):
            by_kind = [inner for inner in given.values() if isinstance(inner, dict)]
            for scaling in by_kind or [given]:
                yield from _rope_conflicts(scaling, arch, bool(by_kind))
    for name in ("layer_types", "mlp_layer_types"):
        if isinstance(text.get(name), list) and len(text[name]) != arch.layers:
            yield f"{name} must have an entry for each of the {arch.layers} layers"
    if "sliding_attention" in (text.get("layer_types") or ()) and not (arch.window or arch.get("csa.span")):
        yield "layer_types has sliding layers, and there is no sliding window"
    if arch.get("csa.span") and text.get("sliding_window", 1) is None:
        yield "compressed attention needs a sliding_window"
    if arch.get("constants.logit_scale") and not arch.get("constants.logit_cap"):
        yield "logits that are scaled need a final_logit_softcapping"
    pads_images = arch.get("parallel_moe.on") or arch.get("scaled_layer.on")
    if pads_images and text.get("pad_token_id", 0) is None:
        yield "an image's tokens are embedded as pad_token_id, so there must be one"
    if arch.vision and arch.get("gqa.head_gate") and text.get("pad_token_id", 0) is None:
        yield "transformers takes only a number as this model's pad_token_id"
    if arch.get("dsa.index_top_k") % arch.get("dsa.pool"):
        yield "index_topk must be a multiple of index_kpool"
    if arch.get("qsa.ratio") and arch.get("qsa.budget") % arch.get("qsa.ratio"):
        yield "indexer_budget must be a multiple of indexer_compress_ratio"
    # Proportional RoPE spans the whole head, and stills the frequencies beyond its fraction.
    spanned = 1 if arch.rope_scaling.get("rope_type") == "proportional" else arch.rope_fraction
    if arch.get("qsa.ratio") and arch.head_dim * spanned > arch.get("qsa.index_dim"):
        yield "the part of a head that RoPE turns must fit in the indexer's"
    if arch.get("ngram.layers") and arch.get("ngram.end_token") < 0:
        yield "the table of n-grams needs an eos_token_id"


def _routing_conflicts(arch: Arch) -> Iterator[str]:
    if not arch.moe_layers:
        return
    in_a_group = arch.experts // arch.groups
    if arch.top_k > arch.experts:
        yield f"a token cannot go to {arch.top_k} of {arch.experts} experts"
    elif arch.experts % arch.groups:
        yield f"{arch.experts} experts do not divide into {arch.groups} groups"
    elif arch.top_groups > arch.groups:
        yield f"a token cannot go to {arch.top_groups} of {arch.groups} groups"
    elif arch.top_k > arch.top_groups * in_a_group:
        yield f"{arch.top_groups} groups of {in_a_group} hold fewer than the {arch.top_k} experts of a token"
    elif arch.groups > 1 and in_a_group < 2 and arch.score_bias:
        yield "a group is scored by its two best experts, and would have only one"


def _rope_conflicts(scaling: Mapping[str, Any], arch: Arch, of_one_kind: bool) -> Iterator[str]:
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    if scaling.get("type", kind) not in (kind, "mrope"):
        yield f"RoPE's type is {scaling['type']!r}, and its rope_type is {kind!r}"
    needed = list(_NEEDED_BY_ROPE.get(kind, ()))
    if of_one_kind:  # not every family fills these in for a kind of layer
        needed.append("rope_theta")
        if rope.ORIGINAL in rope.HEEDED.get(kind, ()):
            needed.append(rope.ORIGINAL)
    missing = [key for key in needed if scaling.get(key) is None]
    if missing:
        yield f"{kind} RoPE needs {' and '.join(missing)}"
        return
    for key in sorted(scaling.keys() & rope.KNOWN - set(rope.HEEDED.get(kind, rope.KNOWN))):
        yield f"{kind} RoPE does not read {key}"
    if kind == "llama3" and scaling["high_freq_factor"] <= scaling["low_freq_factor"]:
        yield "high_freq_factor must be above low_freq_factor"
    if kind == "longrope":
        turned = arch.rope_dim or int(arch.head_dim * arch.rope_fraction)
        for key in _NEEDED_BY_ROPE[kind]:
            if not isinstance(scaling[key], list) or len(scaling[key]) != turned // 2:
                yield f"{key} must have {turned // 2} numbers"
