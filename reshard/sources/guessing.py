"""Find what --family goes by: the config that will describe a source, and the headers of a Hugging Face folder."""

import contextlib
import dataclasses

from reshard.checkpoint.checkpoint import Checkpoint, ReadOptions
from reshard.checkpoint.outline import NoArchitectureError
from reshard.errors import InputError
from reshard.families.family import NoFamilyError
from reshard.families.registry import lenders
from reshard.families.resolved import Resolved
from reshard.formats.hf.files import FORMAT, read_arrays
from reshard.formats.hf.fitting import Sought, guesses
from reshard.sources.detect import ConfigOnlyError, open_checkpoint
from reshard.sources.locations import names_a_config, side_files_at
from reshard.sources.open import SourceSpec


def sought_for(source: SourceSpec) -> Sought | None:
    """The model that a family is to be found for. None if a checkpoint of another format already knows its own."""
    keep_mtp = source.reading.keep_mtp
    saved = _by_itself(source)
    if saved and saved.format == FORMAT:
        return _of_checkpoint(saved, keep_mtp)
    if source.like is None and saved and saved.model.family_name:
        return None
    if source.like is not None:
        source = SourceSpec(source.like, source.options_for(source.like))
        if release := _by_itself(source):
            return _of_checkpoint(release, keep_mtp)
    elif saved:
        raise InputError(f"--family needs the model that {source.store.url} came from. Give that with --like.")
    config = side_files_at(source.location, source.store_options).config() or {}
    return Sought(config, source.store, {}, keep_mtp)


def _by_itself(source: SourceSpec) -> Checkpoint | None:
    """The checkpoint with no --like, or None if it has no weights, or does not say what they are."""
    if names_a_config(source.location):
        return None
    try:
        return open_checkpoint(source.store, ReadOptions(iteration=source.reading.iteration))
    except ConfigOnlyError:
        return None
    except (NoArchitectureError, NoFamilyError):
        if source.like is None:
            raise
        return None


def _of_checkpoint(checkpoint: Checkpoint, keep_mtp: bool) -> Sought:
    arrays = read_arrays(checkpoint.store, checkpoint.files) if checkpoint.format == FORMAT else {}
    config = checkpoint.model.side_files.config() or {}
    return Sought(config, checkpoint.store, arrays, keep_mtp)


def with_advice(checkpoint: Checkpoint) -> Checkpoint:
    """A Hugging Face checkpoint with no family, whose refusal by other formats names those that would fit."""
    model = checkpoint.model
    if model.family_name or checkpoint.format != FORMAT or not model.formats or "model_type" not in model.config:
        return checkpoint
    with contextlib.suppress(InputError):
        # Only the ranks of a forward check have transformers, so the config is taken as it stands.
        fitting = guesses(_of_checkpoint(checkpoint, keep_mtp=False), Resolved("", model.config), lenders())
        name = fitting[0].family
        reason = (
            f"{model.formats.reason} Its tensors fit {name}: with --family {name} or --family auto it is converted as "
            "that, if a forward check against transformers' own class passes."
        )
        return dataclasses.replace(checkpoint, model=model._replace(formats=model.formats._replace(reason=reason)))
    return checkpoint
