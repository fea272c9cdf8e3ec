"""Find the families that account for every key and shape of a model whose model_type has none."""

from collections.abc import Iterable
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Description, ReadOptions
from reshard.checkpoint.side_files import SideFiles
from reshard.containers.sharded import Arrays
from reshard.errors import InputError, some
from reshard.families.borrowed import IN_ANY_SPELLING, ROPE_IN_PAIRS, SWITCHES, borrowed, key_of, other_keys
from reshard.families.family import Config, Family, Guess
from reshard.families.resolved import Resolved
from reshard.formats.hf.read import in_any_spelling, with_prefix
from reshard.formats.hf.stored_spelling import in_stored_spelling
from reshard.model import Arch
from reshard.storage import Reader


class Sought(NamedTuple):
    """A model that a family is sought for."""

    config: Config
    store: Reader
    arrays: Arrays  # empty where only its config is at hand
    keep_mtp: bool = True


class IdleSettingError(InputError):
    """A family accounts for the tensors, but no forward check could show that it computes the model."""


class _Fit(NamedTuple):
    guess: Guess
    arch: Arch

    @property
    def distance(self) -> tuple[int, int]:
        return len(self.guess.switches), len(self.arch.unmapped)


def guesses(sought: Sought, resolved: Resolved, families: Iterable[Family]) -> list[Guess]:
    """Those that fit, the nearest first. Of families that describe one architecture, only the nearest is given."""
    fits = []
    refusals: dict[str, InputError] = {}
    for family in families:
        try:
            fits.append(_fit(sought, resolved, family))
        except InputError as error:
            refusals[family.model_type] = error
    if not fits:
        raise _none_fits(sought, refusals)
    distinct: list[_Fit] = []
    for fit in sorted(fits, key=lambda fit: fit.distance):
        if all(fit.arch != other.arch for other in distinct):
            distinct.append(fit)
    return [fit.guess for fit in distinct]


def require_exercised(family: Family, config: Config, resolved: Resolved) -> None:
    """Refuse a config with a setting that the forward check could pass over."""
    if idle := resolved.idle(family.read(config)):
        raise IdleSettingError(
            f"{config['model_type']} has the tensors of {family.model_type}, but the forward check cannot exercise "
            f"{some(idle)}, so it would prove nothing of that. The model needs a family of its own: "
            "docs/adding-a-family.md shows how to add one."
        )


def _fit(sought: Sought, resolved: Resolved, family: Family) -> _Fit:
    config = sought.config
    guess = Guess(config["model_type"], resolved.architecture, family.model_type, resolved.beyond(config), {}, {}, [])
    model = _described(family, guess, config)
    if not model.arch.layers:
        raise InputError("It is no language model.")
    if resolved.rope_in_pairs and not model.arch.kv_rank and not model.arch.get(ROPE_IN_PAIRS):
        guess = guess._replace(switches={ROPE_IN_PAIRS: True})
        model = _described(family, guess, config)
    if sought.arrays:
        guess = guess._replace(keys=_keys_of_any_type(family, sought.arrays))
        model = _described(family, guess, config)
        guess = guess._replace(switches={**guess.switches, **_switches(model, sought.arrays)})
        model = _described(family, guess, config)
        arrays = with_prefix(model, sought.arrays)
        in_any_spelling(model, arrays, ReadOptions(keep_mtp=sought.keep_mtp), sought.store, any_head=False)
        stored = in_stored_spelling(family, model.arch, lambda: arrays, always=True)
        guess = guess._replace(keys={**other_keys(family, stored.names), **guess.keys})
    require_exercised(model.family, config, resolved)
    return _Fit(guess._replace(judged=resolved.judged(model.arch, config)), model.arch)


def _described(family: Family, guess: Guess, config: Config) -> Description:
    lent = borrowed(family, guess, config)
    return Description(lent, lent.read(config), dict(config), SideFiles())


def _keys_of_any_type(family: Family, arrays: Arrays) -> dict[str, str]:
    """By logical tensor, the stored keys that are not the family's, and that have one meaning everywhere."""
    candidates = other_keys(family, IN_ANY_SPELLING)
    return {name: key for name, key in candidates.items() if _is_stored(key, arrays)}


def _is_stored(key: str, arrays: Arrays) -> bool:
    """Whether some layer has this key."""
    return any(stored.endswith(f".{key}") for stored in arrays)


def _switches(model: Description, arrays: Arrays) -> dict[str, bool]:
    """The switches in which the headers contradict the family's reading of the config."""
    if model.arch.kv_rank:  # latent attention has other tensors
        return {}
    switches = {}
    for switch, name in SWITCHES.items():
        spelling = model.family.names.get(name.removesuffix(".bias"))
        if spelling is None:
            continue
        key = key_of(spelling)
        if name.endswith(".bias"):
            key = key.removesuffix("weight") + "bias"
        is_stored = _is_stored(key, arrays)
        if is_stored != model.arch.get(switch):
            switches[switch] = is_stored
    return switches


def _none_fits(sought: Sought, refusals: dict[str, InputError]) -> InputError:
    for error in refusals.values():
        if isinstance(error, IdleSettingError):
            return error
    model_type = sought.config["model_type"]
    if len(refusals) == 1:
        ((name, error),) = refusals.items()
        return InputError(f"The family {name} does not fit this {model_type}. {error}")
    return InputError(
        f"No family accounts for every tensor of this {model_type}. --family NAME says what one lacks, and "
        "docs/adding-a-family.md shows how to add one."
    )
