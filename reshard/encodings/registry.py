"""Every encoding."""

from typing import Any, NamedTuple

from reshard.config import ModelConfig
from reshard.encodings import by_head, compressed_tensors, deepseek_v4, fp8, minus_one, modelopt, mxfp4
from reshard.encodings.base import Config, Encoding, UndecodableError, method, settings

ENCODINGS: tuple[type[Encoding], ...] = (  # of two that fit a weight, the earlier is taken
    deepseek_v4.Fp4,
    deepseek_v4.Fp8,
    by_head.ByHeadFp8,
    mxfp4.StoredMxfp4,
    fp8.BlockFp8,
    fp8.Mxfp8,
    fp8.ScaledFp8,
    fp8.TensorFp8,
    mxfp4.Mxfp4,
    compressed_tensors.Int4,
    compressed_tensors.CompressedMxfp4,
    compressed_tensors.CompressedMxfp8,
    fp8.ServedMxfp8,
    compressed_tensors.CompressedNvfp4,
    modelopt.Nvfp4,
    minus_one.MinusOne,
)
QUANTISATIONS = tuple(kind for kind in ENCODINGS if kind.quantised)
LIKE = "like"  # the --dtype that follows the headers of --like


class Scheme(NamedTuple):
    """What a --dtype writes."""

    encodings: tuple[Encoding, ...]  # a weight takes the first that covers it, of its family's own if there are any
    aligned: bool = False  # the parts of a matrix that engines fuse must end on a block
    respellings: tuple[Encoding, ...] = ()  # the first of `encodings` under other names, for engines that misread it

    def of(self, family: str) -> list[Encoding]:
        """The encodings that it writes for this family."""
        special = [kind for kind in self.encodings if family in kind.families]
        return special or [kind for kind in self.encodings if not kind.families]

    def spellings(self, kind: Encoding) -> list[Encoding]:
        """The ways to store what this one of its encodings stores, best first."""
        return [kind, *self.respellings] if kind == self.encodings[0] else [kind]


WRITABLE = {
    "fp8": Scheme(
        (fp8.BlockFp8(), deepseek_v4.Fp8(dtypes=("fp8", "fp32"))),
        aligned=True,
        respellings=(fp8.ScaledFp8((128, 128)),),
    ),
    "fp8-ue8m0": Scheme(
        (fp8.BlockFp8(powers=True), deepseek_v4.Fp8(powers=True)),
        aligned=True,
        respellings=(fp8.ScaledFp8((128, 128), powers=True),),
    ),
    "int4": Scheme((compressed_tensors.Int4(),)),
    "mxfp4": Scheme(
        (compressed_tensors.CompressedMxfp4(), mxfp4.Mxfp4(), deepseek_v4.Fp4(), deepseek_v4.Fp8(powers=True))
    ),
    "mxfp8": Scheme(
        (compressed_tensors.CompressedMxfp8(rounds_up=True),), respellings=(fp8.ServedMxfp8(), fp8.Mxfp8())
    ),
    "nvfp4": Scheme((modelopt.Nvfp4(),), respellings=(compressed_tensors.CompressedNvfp4(),)),
}


def named(encoding: Encoding | str) -> Encoding:
    return next(kind() for kind in ENCODINGS if kind.name == encoding) if isinstance(encoding, str) else encoding


def quantised_like(config: Config, other: Config) -> dict[str, Any]:
    """The config, declaring the other's quantisation or none."""
    result = ModelConfig(_with_declaration(config, other))
    if not result.language_key:
        return dict(result.document)
    declaring = ModelConfig(other)
    other_language = declaring.language if declaring.language_key else {}
    return result.with_language(_with_declaration(result.language, other_language))


def _with_declaration(part: Config, other: Config) -> dict[str, Any]:
    """One part of a config, with the other's keys that declare a quantisation in place of its own."""
    keys = {key for kind in QUANTISATIONS for key in kind.config_keys}
    kept = {key: value for key, value in part.items() if key not in keys or key in other}
    return kept | {key: other[key] for key in sorted(keys) if key in other}


def declared(config: Config) -> list[Encoding]:
    """The quantisations that a config.json declares. Refuses one that we cannot read."""
    known = [kind.from_config(config) for kind in QUANTISATIONS if kind.declared_by(config)]
    if known or not settings(config):
        return known
    name = method(config)
    if name == compressed_tensors.METHOD:  # it need not have a scheme for the weights
        return []
    how = repr(name)[:80] if name else "a method that its config does not name"
    raise UndecodableError(f"The model is quantised with {how}")
