"""Every encoding."""

from typing import Any

from reshard.encodings import deepseek_v4, fp8, int4, minus_one, mxfp4
from reshard.encodings.base import TEXT, Config, Encoding, method, settings
from reshard.errors import InputError

ENCODINGS: tuple[type[Encoding], ...] = (  # of two that fit a weight, the earlier is taken
    deepseek_v4.Fp4,
    deepseek_v4.Fp8,
    fp8.BlockFp8,
    mxfp4.Mxfp4,
    int4.Int4,
    minus_one.MinusOne,
)

QUANTISATIONS = tuple(kind for kind in ENCODINGS if kind.quantised)
WRITABLE = {kind.name: kind() for kind in QUANTISATIONS if kind.writable}  # by their --dtype


def named(encoding: Encoding | str) -> Encoding:
    return next(kind() for kind in ENCODINGS if kind.name == encoding) if isinstance(encoding, str) else encoding


def quantised_like(config: Config, other: Config) -> dict[str, Any]:
    """The config, declaring the other's quantisation or none."""
    keys = {key for kind in QUANTISATIONS for key in kind.config_keys}
    found = {key: value for key, value in config.items() if key not in keys or key in other}
    if isinstance(config.get(TEXT), dict):
        found[TEXT] = quantised_like(config[TEXT], other[TEXT] if isinstance(other.get(TEXT), dict) else {})
    return found | {key: other[key] for key in sorted(keys) if key in other}


def declared(config: Config) -> list[Encoding]:
    """The quantisations that a config.json declares. Refuses one that we cannot read."""
    known = [kind.from_config(config) for kind in QUANTISATIONS if kind.declared_by(config)]
    if settings(config) and not known:
        name, titles = method(config), sorted({kind.title for kind in QUANTISATIONS}, key=str.lower)
        raise InputError(
            f"The model is quantised with {repr(name) if name else 'a method that its config does not name'}. "
            f"reshard reads {', '.join(titles[:-1])} and {titles[-1]}; convert the model's unquantised release instead."
        )
    return known
