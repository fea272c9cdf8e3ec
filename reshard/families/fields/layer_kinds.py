"""Fields that say which layers slide, which have experts, or which are of some other kind."""

from collections.abc import Callable
from typing import Any

from reshard.families.family import Config, Field
from reshard.families.fields.plain import checked_value, derived
from reshard.model import Arch

FULL = "full_attention"
SLIDING = "sliding_attention"


def marked_layers(
    field: str, kind: str, otherwise: Callable[[int, Config], Any], rest: str = FULL, name: str = "layer_types"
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


def _listed(config: Config, layers: int, kind: str, rest: str = FULL, name: str = "layer_types") -> list[int]:
    """The layers to which the config's list gives this kind. Refuses a kind that the family lacks."""
    types = config.get(name)
    if types is None:
        return []
    if len(types) < layers:
        raise ValueError(f"{name} has fewer entries than there are layers")
    if others := [other for other in types if other not in (*kind.split(), *rest.split(), "attention")]:
        raise ValueError(f"{name} has {str(others[0])[:40]!r}, which this family does not compute")
    return [i for i in range(layers) if types[i] in kind.split()]


def window(size: int | None, switch: str = "", layers: Callable[[int, Config], bool] | None = None) -> Field:
    """A sliding window: on every layer, or where layer_types (failing that, `layers`) says. `switch` turns it on."""

    def read(config: Config, known: Config) -> Config:
        usual = 0 if "sliding_window" in config else size or 0  # null means none
        width = checked_value(config, "window", ["sliding_window"], usual)
        is_on = not switch or config.get(switch)
        sliding = list(range(known["layers"])) if is_on and width else []
        if layers and config.get("layer_types"):
            sliding = sorted({*sliding} & {*_listed(config, known["layers"], SLIDING)})
        elif layers:
            sliding = [i for i in sliding if layers(i, config)]
        return {"window": width if sliding else 0, "window_layers": tuple(sliding)}

    def write(arch: Arch) -> Config:
        config: dict[str, Any] = {"sliding_window": arch.window or None}
        if switch:
            config[switch] = bool(arch.window)
        if layers and (arch.window or not switch):
            config["layer_types"] = [SLIDING if i in arch.window_layers else FULL for i in range(arch.layers)]
        return config

    return Field(read, write)


def dense_first(default: int) -> Field:
    """The first few layers are dense, and the rest have experts."""

    def read(config: Config, known: Config) -> Config:
        first = checked_value(config, "layers", ["first_k_dense_replace"], default)
        return {"moe_layers": tuple(range(first, known["layers"]))}

    return Field(read, lambda arch: {"first_k_dense_replace": arch.layers - len(arch.moe_layers)})


def _sparse_layers(config: Config, known: Config) -> Config:
    step = config.get("decoder_sparse_step", 1)
    dense = config.get("mlp_only_layers") or ()
    return {"moe_layers": tuple(i for i in range(known["layers"]) if i not in dense and (i + 1) % step == 0)}


SPARSE_STEP = Field(
    _sparse_layers,
    lambda arch: {"decoder_sparse_step": 1, "mlp_only_layers": sorted({*range(arch.layers)} - {*arch.moe_layers})},
)
EVERY_LAYER_SPARSE = derived("moe_layers", lambda known: tuple(range(known["layers"])))
