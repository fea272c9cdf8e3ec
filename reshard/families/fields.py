"""The ways that configs spell things. A family lists those that it uses.

Defaults are those of transformers' config classes. Configs are written in version 4's spelling, which 5 reads too.
"""

import sys
import typing
from collections.abc import Callable
from typing import Any

from reshard.errors import ConfigValueError, InputError
from reshard.families.family import Config, Field
from reshard.families.rope import ORIGINAL, read_scaling
from reshard.model import Arch, field_type

REQUIRED: Any = object()
MAX_COUNT = {"layers": 4096, "heads": 4096, "experts": 65536, "mtp_layers": 64}
_NEVER_ZERO = ("head_dim", "max_positions", "groups", "top_groups")
_PARTIAL = "partial_rotary_factor"
_FULL = "full_attention"
_SLIDING = "sliding_attention"


def key(field: str, *names: str, default: Any = REQUIRED) -> Field:
    """A field under the first of these names that the config has. The first name is the one written."""

    def read(config: Config, _: Config) -> Config:
        return {field: _value(config, field, names, default)}

    return Field(read, lambda arch: {names[0]: arch.get(field)})


def nullable(field: str, name: str, absent: float) -> Field:
    """A number where null means that there is no such part."""

    def read(config: Config, _: Config) -> Config:
        return {field: _value(config, field, [name], 0 if name in config else absent)}

    return Field(read, lambda arch: {name: arch.get(field) or None})


def cap(absent: float) -> Field:
    return nullable("constants.logit_cap", "final_logit_softcapping", absent)


def fixed(**values: Any) -> Field:
    """What is true of every model in the family. Two underscores stand for a field's dot."""
    values = {field.replace("__", "."): value for field, value in values.items()}
    return Field(lambda config, _: values, lambda arch: {})


def derived(field: str, value: Callable[[Config], Any]) -> Field:
    """An Arch field that follows from those listed before it."""
    return Field(lambda _, known: {field: value(known)}, lambda arch: {})


def ignored(*names: str) -> Field:
    """Keys that the family's configs carry, and that transformers does not heed for it."""

    def read(config: Config, _: Config) -> Config:
        for name in names:
            config.get(name)
        return {}

    return Field(read, lambda arch: {})


def for_images(**defaults: Any) -> Field:
    """Keys that change how an image is computed, and no shape. Only the config holds them, in every format."""

    def read(config: Config, known: Config) -> Config:
        given = {name: config.get(name, default) for name, default in defaults.items()}
        return {"image_settings": {**known.get("image_settings", {}), **given}}

    return Field(read, lambda arch: {name: arch.image_settings.get(name) for name in defaults})


def only(name: str, value: Any, written: bool = True) -> Field:
    """A config key of which reshard can convert one value."""

    def read(config: Config, _: Config) -> Config:
        given = config.get(name, value)
        if given != value and (given is not None or value is True):  # a null switch is off
            raise InputError(
                f"config.json sets {name} to {given!r}, and reshard converts this family only with {value!r}. "
                "If the model was trained with that value, correct the config."
            )
        return {}

    return Field(read, lambda arch: {name: value} if written else {})


def heads(kv_heads: int | None = None, head_dim: int | None = None) -> Field:
    """Grouped-query attention. Without a default, there is a KV head for each head, and heads share out the width."""

    def read(config: Config, known: Config) -> Config:
        usual = known["heads"]
        if kv_heads and "num_key_value_heads" not in config:
            usual = kv_heads
        groups = _value(config, "kv_heads", ["num_key_value_heads"], usual)
        if not groups or known["heads"] % groups:
            raise ValueError(f"{known['heads']} attention heads do not divide among {groups} KV heads")
        size = _value(config, "head_dim", ["head_dim"], head_dim or known["hidden"] // known["heads"])
        if not size:
            raise ValueError(f"{known['heads']} attention heads do not fit a width of {known['hidden']}")
        return {"kv_heads": groups, "head_dim": size}

    return Field(read, lambda arch: {"num_key_value_heads": arch.kv_heads, "head_dim": arch.head_dim})


def rope(
    theta: float = 10000.0, fraction: float = 1.0, scaling: Config | None = None, whole_head: bool = False
) -> Field:
    """RoPE's base, fraction and scaling. `whole_head` is for a family whose model ignores partial_rotary_factor."""

    def read(config: Config, known: Config) -> Config:
        older = config.get("rope_scaling")
        newer = config.get("rope_parameters")
        if newer is None:
            newer = scaling
        given = older or newer or {}
        scaled = read_scaling(given, known.get("max_positions"), config.get(ORIGINAL))

        def number(field: str, name: str, default: float) -> Any:
            part = config if given.get(name) is None else given
            return _value(part, field, [name], default)

        config.get("rope_theta")  # mapped, though the scaling's own outranks it
        values = {"rope_theta": number("rope_theta", "rope_theta", theta), "rope_scaling": scaled}
        absent = 1.0 if config.get(_PARTIAL, fraction) is None else fraction
        part = number("rope_fraction", _PARTIAL, absent)
        if whole_head and scaled.get("rope_type") == "proportional" and part != 1:  # it stills the other frequencies
            scaled[_PARTIAL] = part
        elif whole_head and scaled and part != 1:
            raise ValueError(f"{_PARTIAL} is {part}, on which transformers fails when this family's RoPE is scaled")
        if not whole_head:
            values["rope_fraction"] = part
        return values

    def write(arch: Arch) -> Config:
        plain = {"rope_type": "default"} if scaling else None
        config: dict[str, Any] = {"rope_theta": arch.rope_theta, "rope_scaling": dict(arch.rope_scaling) or plain}
        if fraction != 1 or (arch.rope_fraction != 1 and not whole_head):
            config[_PARTIAL] = arch.rope_fraction
        return config

    return Field(read, write)


def rope_by_kind(full: Config | None, sliding: Config, old: tuple[str, str] = ("", "")) -> Field:
    """rope_parameters for each kind of layer, with these defaults. `old` names the keys of the two bases before that.

    With `full` None, only the sliding layers have RoPE.
    """

    def part(config: Config, kind: str, usual: Config, theta: str) -> Config:
        given = (config.get("rope_parameters") or {}).get(kind) or {}
        scaling = (config.get("rope_scaling") or {}) if kind == _FULL else {}
        legacy = {"rope_theta": config[theta]} if config.get(theta) else {}
        merged = {**usual, **legacy}
        for source in (given, scaling):
            merged |= {name: source[name] for name in source}  # key by key, so that each counts as read
        return merged

    def read(config: Config, known: Config) -> Config:
        full_theta_key, sliding_theta_key = old
        whole = part(config, _FULL, full or {}, full_theta_key)
        local = part(config, _SLIDING, sliding, sliding_theta_key)
        of_sliding = rope().read({"rope_parameters": local}, known)
        if full is None and not whole:
            return of_sliding
        values = dict(rope().read({"rope_parameters": whole}, known))
        if values["rope_scaling"] == {"rope_type": "proportional"}:
            values |= {"rope_scaling": {}, "rope_fraction": 1.0, "sliding.full_fraction": values["rope_fraction"]}
        if full is None or of_sliding["rope_scaling"] or of_sliding["rope_fraction"] != values["rope_fraction"]:
            raise ValueError("rope_parameters differ between the kinds of layer in a way that this family lacks")
        return values | {"sliding.theta": of_sliding["rope_theta"]}

    def write(arch: Arch) -> Config:
        plain: dict[str, Any] = {"rope_type": "default"}
        if arch.rope_fraction != 1:
            plain[_PARTIAL] = arch.rope_fraction
        whole = plain | dict(arch.rope_scaling) | {"rope_theta": arch.rope_theta}
        if fraction := arch.get("sliding.full_fraction"):
            whole |= {"rope_type": "proportional", _PARTIAL: fraction}
        if full is None:
            return {"rope_parameters": {_FULL: None, _SLIDING: whole}}
        local = plain | {"rope_theta": arch.get("sliding.theta")}
        return {"rope_parameters": {_FULL: whole, _SLIDING: local}}

    return Field(read, write)


def marked_layers(
    field: str, kind: str, otherwise: Callable[[int, Config], Any], rest: str = _FULL, name: str = "layer_types"
) -> Field:
    """The layers to which this list (failing that, `otherwise`) gives `kind`. `rest` names the other layers' kinds.

    Either may be several words, of which the first is written.
    """

    def read(config: Config, known: Config) -> Config:
        if config.get(name) is None:
            return {field: tuple(i for i in range(known["layers"]) if otherwise(i, config))}
        return {field: tuple(_listed(config, known["layers"], kind, rest, name))}

    def write(arch: Arch) -> Config:
        marked = kind.split()[0]
        unmarked = rest.split()[0]
        return {name: [marked if i in arch.get(field) else unmarked for i in range(arch.layers)]}

    return Field(read, write)


def sparse_layers(otherwise: Callable[[int, Config], Any]) -> Field:
    return marked_layers("moe_layers", "sparse", otherwise, "dense", "mlp_layer_types")


def _listed(config: Config, layers: int, kind: str, rest: str = _FULL, name: str = "layer_types") -> list[int]:
    """The layers to which the config's list gives this kind. Refuses a kind that the family lacks."""
    types = config.get(name)
    if types is None:
        return []
    if len(types) < layers:
        raise ValueError(f"{name} has fewer entries than there are layers")
    if others := [other for other in types if other not in (*kind.split(), *rest.split(), "attention")]:
        raise ValueError(f"{name} has {str(others[0])[:40]!r}, which this family does not compute")
    return [i for i in range(layers) if types[i] in kind.split()]


def keys(**fields: tuple[str, Any] | str) -> tuple[Field, ...]:
    """Several of `key`, each a name or a name and its default. Two underscores stand for a field's dot."""
    listed = []
    for field, given in fields.items():
        name, default = (given, REQUIRED) if isinstance(given, str) else given
        listed.append(key(field.replace("__", "."), name, default=default))
    return tuple(listed)


def assumed(**values: Any) -> tuple[Field, ...]:
    """Keys of which reshard converts one value, and which it leaves out of a config that it writes."""
    return tuple(only(name, value, written=False) for name, value in values.items())


def window(size: int | None, switch: str = "", layers: Callable[[int, Config], bool] | None = None) -> Field:
    """A sliding window: on every layer, or where layer_types (failing that, `layers`) says. `switch` turns it on."""

    def read(config: Config, known: Config) -> Config:
        usual = 0 if "sliding_window" in config else size or 0  # null means none
        width = _value(config, "window", ["sliding_window"], usual)
        is_on = not switch or config.get(switch)
        sliding = list(range(known["layers"])) if is_on and width else []
        if layers and config.get("layer_types"):
            sliding = sorted({*sliding} & {*_listed(config, known["layers"], _SLIDING)})
        elif layers:
            sliding = [i for i in sliding if layers(i, config)]
        return {"window": width if sliding else 0, "window_layers": tuple(sliding)}

    def write(arch: Arch) -> Config:
        config: dict[str, Any] = {"sliding_window": arch.window or None}
        if switch:
            config[switch] = bool(arch.window)
        if layers and (arch.window or not switch):
            config["layer_types"] = [_SLIDING if i in arch.window_layers else _FULL for i in range(arch.layers)]
        return config

    return Field(read, write)


def _value(config: Config, field: str, names: typing.Sequence[str], default: Any) -> Any:
    """The value under the first of these names that the config has. Refuses one that the field cannot take."""
    present = [name for name in names if config.get(name) is not None]  # all are asked for, and so count as read
    if not present:
        if field_type(field) is bool and any(name in config for name in names):
            return False  # a null switch is off, whatever its default
        if default is REQUIRED:
            raise InputError(f"config.json lacks {names[0]}. Add it, or use the model's original config.")
        return default
    name = present[0]
    value = config[name]
    kind = field_type(field)
    if kind is int:
        least = 1 if default is REQUIRED or field in _NEVER_ZERO else 0
        most = MAX_COUNT.get(field, 2**40)
        if type(value) is int and value > most:
            raise ConfigValueError(f"config.json sets {name} to {str(value)[:40]!r}, past the limit of {most:,}.")
        good = type(value) is int and least <= value
    elif kind in (bool, str):
        good = type(value) is kind
    else:
        good = type(value) in (int, float) and abs(value) <= sys.float_info.max  # which NaN is not
    if not good:
        raise ConfigValueError(f"config.json sets {name} to {str(value)[:40]!r}, which is not a usable value.")
    return value if kind in (int, bool, str) else float(value)


def dense_first(default: int) -> Field:
    """The first few layers are dense, and the rest have experts."""

    def read(config: Config, known: Config) -> Config:
        first = _value(config, "layers", ["first_k_dense_replace"], default)
        return {"moe_layers": tuple(range(first, known["layers"]))}

    return Field(read, lambda arch: {"first_k_dense_replace": arch.layers - len(arch.moe_layers)})


def shared_experts(default: int, name: str = "n_shared_experts") -> Field:
    """A shared MLP that is some number of experts wide."""

    def read(config: Config, known: Config) -> Config:
        count = _value(config, "experts", [name], 0 if name in config else default)
        return {"shared_ffn": count * known["expert_ffn"]}

    return Field(read, lambda arch: {name: arch.shared_ffn // max(arch.expert_ffn, 1)})


def _sparse_layers(config: Config, known: Config) -> Config:
    step = config.get("decoder_sparse_step", 1)
    dense = config.get("mlp_only_layers") or ()
    return {"moe_layers": tuple(i for i in range(known["layers"]) if i not in dense and (i + 1) % step == 0)}


SPARSE_STEP = Field(
    _sparse_layers,
    lambda arch: {"decoder_sparse_step": 1, "mlp_only_layers": sorted({*range(arch.layers)} - {*arch.moe_layers})},
)
EVERY_LAYER_SPARSE = derived("moe_layers", lambda known: tuple(range(known["layers"])))
CLASSIFIER = "ForSequenceClassification"
TOKEN_CLASSIFIER = "ForTokenClassification"
HEAD_BIAS = "token_classification_bias"
MTP_KEY = "num_nextn_predict_layers"


def count(config: Config, name: str, most: int = 2**40, default: int | None = None) -> int:
    """A size. Without a default, the config must have it."""
    value = config.get(name, default)
    if type(value) is not int or not 0 < value <= most:
        raise ConfigValueError(
            f"config.json needs {name} as a whole number from 1 to {most:,}, and has {str(value)[:40]}."
        )
    return value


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
