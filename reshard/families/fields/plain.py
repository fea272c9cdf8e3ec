"""Fields of plain keys: one key for one value, which is checked as it is read."""

import sys
import typing
from collections.abc import Callable
from typing import Any

from reshard.errors import ConfigValueError, InputError
from reshard.families.family import Config, Field
from reshard.model import field_type

REQUIRED: Any = object()
MAX_COUNT = {"layers": 4096, "heads": 4096, "experts": 65536, "mtp_layers": 64}
_NEVER_ZERO = ("head_dim", "max_positions", "groups", "top_groups")


def key(field: str, *names: str, default: Any = REQUIRED) -> Field:
    """A field under the first of these names that the config has. The first name is the one written."""

    def read(config: Config, _: Config) -> Config:
        return {field: checked_value(config, field, names, default)}

    return Field(read, lambda arch: {names[0]: arch.get(field)})


def keys(**fields: tuple[str, Any] | str) -> tuple[Field, ...]:
    """Several of `key`, each a name or a name and its default. Two underscores stand for a field's dot."""
    listed = []
    for field, given in fields.items():
        name, default = (given, REQUIRED) if isinstance(given, str) else given
        listed.append(key(field.replace("__", "."), name, default=default))
    return tuple(listed)


def nullable(field: str, name: str, absent: float) -> Field:
    """A number where null means that there is no such part."""

    def read(config: Config, _: Config) -> Config:
        return {field: checked_value(config, field, [name], 0 if name in config else absent)}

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


def assumed(**values: Any) -> tuple[Field, ...]:
    """Keys of which reshard converts one value, and which it leaves out of a config that it writes."""
    return tuple(only(name, value, written=False) for name, value in values.items())


def count(config: Config, name: str, most: int = 2**40, default: int | None = None) -> int:
    """A size. Without a default, the config must have it."""
    value = config.get(name, default)
    if type(value) is not int or not 0 < value <= most:
        raise ConfigValueError(
            f"config.json needs {name} as a whole number from 1 to {most:,}, and has {str(value)[:40]}."
        )
    return value


def checked_value(config: Config, field: str, names: typing.Sequence[str], default: Any) -> Any:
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
