"""--fill-from: the MTP layers and the vision tower that training left out, from the model that it started with."""

import dataclasses

from reshard import gap_names
from reshard.checkpoint.checkpoint import Checkpoint, Description, Overlay
from reshard.checkpoint.describe import mtp_fields, with_fields, with_mtp
from reshard.checkpoint.inventory import DUMMY_HEADS_DROPPED
from reshard.checkpoint.side_files import CONFIG
from reshard.checkpoint.tensors import TOWER
from reshard.checkpoint.tokenizer.choice import choose_tokenizer
from reshard.edits.common import expressing, foreign_gaps, require_family, restated
from reshard.edits.selection import with_stale_state
from reshard.errors import InputError, some
from reshard.gaps import Gap
from reshard.model import OUTRANK_A_CONFIG, logical_tensors

FILL_FROM = "fill-from"  # the name of its store
_REMEDY = "Give the model that training started from."


def filled(source: Checkpoint, base: Checkpoint) -> Checkpoint:
    for one in (source, base):
        require_family(one, "--fill-from")
    model, warnings = _whole_model(source.model, base.model)
    shapes = logical_tensors(model.arch)
    missing = [name for name in shapes if name in base.tensors and name not in source.tensors and _part(name, model)]
    _require_same_model(source, base, model, missing)
    if not missing:
        # Another source of an average may still lack something, so `require_filled` decides.
        return dataclasses.replace(source, overlays=source.overlays | {FILL_FROM: Overlay(base.store, base.files)})
    if any(tensor.updates for tensor in base.tensors.values()):
        raise InputError(f"--fill-from {base.store.url} holds an adapter. {_REMEDY}")
    taken = {name: base.tensors[name]._replace(overlay=FILL_FROM) for name in missing}
    grown = with_stale_state(restated(source, model, *warnings), "The parts that --fill-from adds have none.")
    gaps = [*source.gaps, *base.model.gaps, *foreign_gaps(source, base)]
    if base.model.origin.factors != source.model.origin.factors:
        sentence = "The parts from --fill-from were made with other muP factors than the source."
        gaps.append(Gap(gap_names.USE_MUP, sentence))
    padding = [zeros._replace(overlay=FILL_FROM) for zeros in base.padding]
    dropped = dict(grown.dropped)
    if unchecked := base.dropped.get(DUMMY_HEADS_DROPPED):
        dropped[DUMMY_HEADS_DROPPED] = list(dict.fromkeys([*dropped.get(DUMMY_HEADS_DROPPED, ()), *unchecked]))
    return dataclasses.replace(
        grown,
        padding=[*source.padding, *padding],
        dropped=dropped,
        tensors={**source.tensors, **taken},
        overlays=source.overlays | {FILL_FROM: Overlay(base.store, base.files, base.model.config)},
        filled=list(dict.fromkeys(_part(name, model) for name in missing)),
        gaps=gaps,
        unrunnable=source.unrunnable or _why_unrunnable(source, base, model),
    )


def _require_same_model(source: Checkpoint, base: Checkpoint, model: Description, missing: list[str]) -> None:
    """The decoder's layers must have the base's shapes, and so must the tensors that are taken."""
    in_base = logical_tensors(base.model.arch)
    in_model = logical_tensors(model.arch)
    of_decoder = [name for name in in_model | in_base if name.startswith("layers.") and not _part(name, model)]
    differing = [name for name in of_decoder + missing if in_model.get(name) != in_base.get(name)]
    if differing:
        raise InputError(f"--fill-from {base.store.url} is another model: it differs in {some(differing)}. {_REMEDY}")
    if model.arch.vision and not base.model.arch.vision and not any(name.startswith(TOWER) for name in source.tensors):
        raise InputError(f"Neither {source.store.url} nor --fill-from has the vision tower. Give the whole model.")


def _why_unrunnable(source: Checkpoint, base: Checkpoint, model: Description) -> str:
    same_prefix = model.family.prefixes[0].body == source.model.family.prefixes[0].body
    if base.format == source.format == "hf" and same_prefix:
        return ""
    return "--fill-from is run only between two Hugging Face folders of one kind"


def require_filled(checkpoint: Checkpoint) -> Checkpoint:
    """Refuse a --fill-from that gives the result nothing."""
    if FILL_FROM in checkpoint.overlays and not checkpoint.filled:
        raise InputError(
            "--fill-from has no MTP layer or vision tower that the source lacks and that this job keeps. Leave it out. "
            "For its config and side files, give it as --like."
        )
    return checkpoint


def mtp_part(layer: int) -> str:
    """An MTP layer's name in a result's `filled`."""
    return f"MTP layer {layer}"


def _part(name: str, model: Description) -> str:
    """The part of a model that a tensor is in, if training may leave that out."""
    if name.startswith(TOWER):
        return "vision tower"
    if name.startswith("layers."):
        layer = int(name.split(".")[1])
        if layer >= model.arch.layers:
            return mtp_part(layer)
    return ""


def _with_mtp_settings(source: Description, base: Description) -> Description:
    """The source with the base's settings for MTP layers, unless it has such layers itself."""
    if source.arch.mtp_layers or not base.arch.mtp_layers:
        return source
    return with_fields(source, {name: base.arch.get(name) for name in mtp_fields(source.arch, base.arch)})


def _whole_model(source: Description, base: Description) -> tuple[Description, list[str]]:
    """The source's settings with the base's parts, and any warnings.

    Where the source's config has no place for those parts, the base's is used.
    """
    mtp = max(source.arch.mtp_layers, base.arch.mtp_layers)
    if source.family.model_type == base.family.model_type and CONFIG in source.side_files:
        return with_mtp(_with_mtp_settings(source, base), mtp), []
    parts = [name for name in base.arch.values() if name in ("vision", "image_settings") or name.startswith("mtp.")]
    wanted = source.arch.replace({name: base.arch.get(name) for name in parts} | {"mtp_layers": mtp})
    config, why = expressing(base.family, with_mtp(base, mtp).config, wanted)
    if why:
        raise InputError(f"--fill-from is a {base.family.model_type}, which the source is not. {why} {_REMEDY}")
    stored = {name: wanted.get(name) for name in OUTRANK_A_CONFIG}
    model = source._replace(family=base.family, arch=base.family.read(config).replace(stored), config=config)
    carried = source.side_files.only(set(source.side_files) - {CONFIG})
    return choose_tokenizer(carried, model.arch, fill_from=base.side_files.unvouched()).applied_to(model)
