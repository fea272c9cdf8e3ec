"""Several checkpoints of one model, as their weighted mean."""

from collections.abc import Sequence

import numpy as np

from reshard.containers.elements import read_elements
from reshard.dtypes import PLAIN_FLOATS, Values, numeric
from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint, Overlay
from reshard.formats.edits.common import differences, renamed, restated
from reshard.formats.stored import ACTIVATION
from reshard.formats.unmapped import setting_names
from reshard.model import matrix, weights
from reshard.ops.average import Mean
from reshard.pieces import Box


def averaged(sources: Sequence[Checkpoint], shares: Sequence[float]) -> Checkpoint:
    """The first gives the config and the side files."""
    first, *others = sources
    for source in sources:
        _require_alike(first, source)
    known, suffixes = weights(first.model.arch), [f"#{number}" for number in range(2, len(sources) + 1)]
    everywhere = [name for name in known if all(name in s.tensors or name in s.encodings for s in sources)]
    floats = {name for name in everywhere if name in first.encodings or first.tensors[name].dtype in PLAIN_FLOATS}
    for name in (name for name in everywhere if name not in floats):
        values = _whole(first, name)
        if odd := [other for other in others if not np.array_equal(_whole(other, name), values)]:
            raise InputError(
                f"{name} holds whole numbers, which cannot be averaged, and {odd[0].store.url} has others than "
                f"{first.store.url}. Average checkpoints of one run."
            )
    odd_ones = known.keys() - {*everywhere}  # of one loader's own, which then start afresh
    made = renamed(first, lambda name: None if name in odd_ones else name)
    mean = Mean(tuple(share / sum(shares) for share in shares), tuple(suffixes))
    made.updates = {name: (*first.updates.get(name, ()), mean) for name in floats}
    notes = []
    for other, suffix in zip(others, suffixes, strict=True):
        _join(made, renamed(other, lambda name, end=suffix: _suffixed(name, end, floats)), f"source {suffix[1:]}")  # type: ignore[misc]
        ours, theirs = first.model.arch.unmapped, other.model.arch.unmapped
        notes += [warning for warning in other.warnings if other.store.url in warning]
        if unknown := [key for key in {**ours, **theirs} if key in ours and key in theirs and ours[key] != theirs[key]]:
            notes.append(
                f"The sources differ in {setting_names(unknown)}, which reshard does not know. The first's is kept."
            )
    made.unrunnable = "a mean of checkpoints is no model that transformers or Megatron has in its files"
    return restated(made, made.model, *notes)


def _join(made: Checkpoint, other: Checkpoint, name: str) -> None:
    apart = {tensor for overlay in other.overlays.values() for tensor in overlay.tensors}
    made.overlays[name] = Overlay(other.store, other.files, other.tensors.keys() - apart)
    made.overlays |= {f"the {own} of {name}": overlay for own, overlay in other.overlays.items()}
    made.tensors |= other.tensors
    made.updates |= other.updates
    made.encodings = {**made.encodings, **other.encodings}
    made.replicas += [replica for replica in other.replicas if replica.first_key]


def _suffixed(name: str, suffix: str, floats: set[str]) -> str | None:
    """A tensor's scales and factors come after its own name."""
    stem, mark, rest = (name, "", "") if name in floats else name.rpartition("#")
    return f"{stem}{suffix}{mark}{rest}" if stem in floats and not name.endswith(ACTIVATION) else None


def _require_alike(first: Checkpoint, other: Checkpoint) -> None:
    one, two = first.model.arch, other.model.arch
    if other.model.dtypes and "fp32" not in other.model.dtypes.allowed:
        raise InputError(f"{other.store.url} cannot be averaged: {other.model.dtypes.reason}")
    keys = [{keyed.key: keyed.shape for keyed in arch.keyed} for arch in (one, two)]
    odd = [f"{n} ({one.get(n)!r:.60} and {two.get(n)!r:.60})" for n in differences(one, two, ["max_positions"])]
    odd += [repr(key) for key in keys[0] | keys[1] if keys[0].get(key) != keys[1].get(key)]
    if odd or (not one.layers and first.model.config.get("model_type") != other.model.config.get("model_type")):
        remedy = (
            "Give --mtp drop."
            if one.mtp_layers != two.mtp_layers and len(odd) == 1
            else "Average checkpoints of one model."
        )
        raise InputError(
            f"{first.store.url} and {other.store.url} have different architectures, in "
            f"{', '.join(odd[:3]) or 'model_type'}. {remedy}"
        )


def _whole(source: Checkpoint, name: str) -> Values:
    """Of a table of whole numbers. Those are small, so the driver reads them."""
    tensor, store = source.tensors[name], source.stores()[source.ref(name).source]
    whole = Box.whole(*matrix(tensor.shape))
    values = np.empty(whole.shape, numeric(tensor.dtype))
    for blob, piece in tensor.parts if whole.size else ():
        bits = read_elements(store, blob, piece.offset, piece.end)
        values[piece.box.within(whole)] = piece.view(bits, piece.offset).view(values.dtype)
    return values
