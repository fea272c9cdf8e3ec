"""Every encoding."""

from reshard.encodings import fp8, minus_one, mxfp4
from reshard.encodings.base import QUANTISATION, Config, Encoding, method
from reshard.errors import InputError

ENCODINGS: tuple[type[Encoding], ...] = (fp8.BlockFp8, mxfp4.Mxfp4, minus_one.MinusOne)

QUANTISATIONS = tuple(kind for kind in ENCODINGS if kind.quantised)
WRITABLE = {kind.name: kind() for kind in QUANTISATIONS if kind.writable}  # by their --dtype


def named(encoding: Encoding | str) -> Encoding:
    return next(kind() for kind in ENCODINGS if kind.name == encoding) if isinstance(encoding, str) else encoding


def declared(config: Config) -> list[Encoding]:
    """The quantisations that a config.json declares. Refuses one that we cannot read."""
    known = [kind.from_config(config) for kind in QUANTISATIONS if kind.declared_by(config)]
    if config.get(QUANTISATION) and not known:
        name, titles = method(config), [kind.title for kind in QUANTISATIONS]
        raise InputError(
            f"The model is quantised with {repr(name) if name else 'a method that its config does not name'}. "
            f"reshard reads {', '.join(titles[:-1])} and {titles[-1]}; convert the model's unquantised release instead."
        )
    return known
