"""Choose among the spellings of one quantisation, by which engines load each."""

from collections.abc import Mapping
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, Description
from reshard.encodings.base import Config, Encoding
from reshard.encodings.registry import Scheme
from reshard.engines import TRANSFORMERS
from reshard.formats.hf import engine_limits
from reshard.formats.hf.engine_limits import EngineLimit


class QuantisedSpelling(NamedTuple):
    encodings: Mapping[str, Encoding]
    first: Encoding  # the one that declares them all
    config: Config  # that declaration, as yet with no plain modules
    to_spare: list[tuple[EngineLimit, list[str]]]  # the weights that must stay plain, and why
    faults: list[EngineLimit]  # those that it meets even then


def best(model: Description, chosen: Mapping[str, Encoding], scheme: Scheme, loader: str | None) -> QuantisedSpelling:
    """The earliest spelling that suits --loader, is served most widely, and misleads no engine, in that order."""
    used = set(chosen.values())
    usual = next(kind for kind in scheme.encodings if kind in used)

    def cost(spelling: QuantisedSpelling) -> tuple[bool, int, bool]:
        failing = {fault.engine for fault in spelling.faults if not fault.spared}
        misleads = loader is None and any(fault.silent for fault in spelling.faults)
        return loader in failing, len(failing - {TRANSFORMERS}), misleads

    spellings = []
    for kind in scheme.spellings(usual):
        encodings = chosen if kind is usual else dict.fromkeys(chosen, kind)
        spelling = _judged(model, encodings, kind, loader)
        spellings.append(spelling)
        if not any(cost(spelling)):  # no later one can be better
            break
    return min(spellings, key=cost)


def _judged(
    model: Description, encodings: Mapping[str, Encoding], first: Encoding, loader: str | None
) -> QuantisedSpelling:
    config = first.to_config([])
    met = engine_limits.met(model, config, encodings)
    lost = {limit.engine for limit in met if not limit.spared}  # nothing is left plain for these in vain
    to_spare = []
    faults = []
    for limit, names in met.items():
        is_wanted = loader == limit.engine or (loader is None and not limit.in_releases)
        if limit.spared and limit.engine not in lost and is_wanted:
            to_spare.append((limit, names))
        else:
            faults.append(limit)
    return QuantisedSpelling(encodings, first, config, to_spare, faults)


def is_served(source: Checkpoint, loader: str | None) -> bool:
    """Whether a quantised source loads as it is, in the engine of --loader or else in both serving engines."""
    failing = {limit.engine for limit in engine_limits.met(source.model, source.model.config, source.quantised)}
    if loader:
        return loader not in failing
    return not failing - {TRANSFORMERS}
