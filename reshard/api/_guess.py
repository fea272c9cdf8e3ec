"""--family: which guesses fit a source, and what a job must be for its forward check to prove one."""

import dataclasses

from reshard.api._forward import ForwardCheck, require_forward
from reshard.api._proof import UNPROVED, is_at_stake
from reshard.api.options import Options
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.dtypes import PLAIN_FLOATS
from reshard.errors import InputError
from reshard.families.family import Family, NoFamilyError
from reshard.families.registry import family_named, family_of, lenders
from reshard.formats.format import Format
from reshard.formats.hf.fitting import Sought, guesses, require_exercised
from reshard.formats.hf.format import HF
from reshard.forward.request import MEGATRON
from reshard.sources.guessing import sought_for
from reshard.sources.open import SourceSpec

AUTO = "auto"


def candidates(asked: Options, check: ForwardCheck) -> list[SourceSpec]:
    """The source as each family that --family allows and that fits, the likeliest first."""
    if asked.family is None:
        return [asked.source]
    sought = sought_for(asked.source)
    own = asked.source.open().model.family if sought is None else _own_family(sought)
    if own and asked.family not in (AUTO, own.model_type):
        raise InputError(f"{asked.source.store.url} has the family {own.model_type} already. Leave --family out.")
    if own or sought is None:
        return [asked.source]
    if asked.family == AUTO and not sought.arrays:
        raise InputError("--family auto goes by a model's tensors. Give its weights, or name a family.")
    families = list(lenders()) if asked.family == AUTO else [family_named(asked.family)]
    resolved = check.resolved(sought.config, sought.store.url)
    if asked.family != AUTO:  # a family that is named keeps its own order of RoPE
        resolved = resolved._replace(rope_in_pairs=False)
    fitting = guesses(sought, resolved, families)
    return [dataclasses.replace(asked.source, guess=guess) for guess in fitting]


def _own_family(sought: Sought) -> Family | None:
    try:
        return family_of(sought.config)
    except NoFamilyError:
        return None


def others_that_fit(sources: list[SourceSpec]) -> list[str]:
    """A plan's warning that it is for the likeliest of several candidates."""
    names = [source.guess.family for source in sources if source.guess]
    if len(names) < 2:
        return []
    return [f"This plan is for {names[0]}. convert tries {', '.join(names)} in turn, on one layer of each kind."]


def settled(asked: Options, source: Checkpoint, to: Format, check: ForwardCheck) -> Options:
    """The options, with the forward check where a guess needs it. Refuses a job in which that could not prove it."""
    model = source.model
    if model.family.guess is None:
        return asked
    if to.name not in (HF.name, *MEGATRON):
        raise InputError(f"{UNPROVED}, between transformers and Megatron. Use --to hf, megatron or megatron-legacy.")
    if asked.dtype not in ("keep", *PLAIN_FLOATS):
        raise InputError("A guess does not say which of a model's weights to quantise. Use another --dtype.")
    if edits := [name for name in ("layers", "set", "fill_from") if getattr(asked, name)]:
        flag = "--" + edits[0].replace("_", "-")
        raise InputError(f"{flag} needs the model's own family, and {model.family_name} is a guess. Leave it out.")
    if asked.source.guess and (source.format in MEGATRON) == (to.name in MEGATRON):
        raise InputError(
            "--family is for a change of framework. Here one would run both sides of the forward check, which "
            "would prove nothing of the guess. Leave it out."
        )
    if not is_at_stake(source, to):
        return asked
    require_forward(asked)
    _require_exact(asked, source)
    if model.arch.mtp_layers:
        raise InputError(f"{UNPROVED}, and transformers runs no MTP layers to compare with. Give --mtp drop.")
    # The config may have been changed since the guess was made, and so may transformers.
    resolved = check.resolved(model.config, source.store.url)
    guess = model.family.guess._replace(resolved=resolved.beyond(model.config))
    require_exercised(dataclasses.replace(model.family, guess=guess), model.config, resolved)
    return dataclasses.replace(asked, verify="forward")


def _require_exact(asked: Options, source: Checkpoint) -> None:
    """Rounding widens the check's tolerance to a percent or more, within which another model can hide."""
    if asked.verify == "none":
        raise InputError(f"{UNPROVED}. Leave out --verify none.")
    if asked.verify_dtype != "fp32":
        raise InputError(f"{UNPROVED}, and only in fp32 is that strict enough. Leave out --verify-dtype.")
    if asked.dtype == "fp32":
        return
    if source.quantised or source.overlays or asked.dtype not in ("keep", source.main_dtype):
        raise InputError(
            f"{UNPROVED}, and weights that are rounded on the way would let a wrong one pass. Give --dtype fp32, or "
            "cast or dequantise in a step of its own that keeps the format."
        )
