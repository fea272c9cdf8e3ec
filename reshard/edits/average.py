"""Several checkpoints of one model, as their weighted mean."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from reshard.checkpoint.checkpoint import Checkpoint, Overlay
from reshard.checkpoint.gaps import heeded_keys, setting_names
from reshard.checkpoint.tensors import Operand
from reshard.checkpoint.tokenizer import Tokenizer
from reshard.config import flattened
from reshard.containers.elements import read_elements
from reshard.dtypes import PLAIN_FLOATS, Values, numeric
from reshard.edits.common import differences, foreign_gaps, restated
from reshard.edits.selection import with_stale_state
from reshard.errors import InputError, some
from reshard.families.rope import depends_on_context
from reshard.families.unmapped import HARMLESS
from reshard.formats.megatron import familyless
from reshard.gaps import Gap
from reshard.model import matrix, weights
from reshard.ops.average import Mean
from reshard.pieces import Box


def averaged(sources: Sequence[Checkpoint], shares: Sequence[float]) -> Checkpoint:
    """The first gives the config and the side files."""
    first, *others = sources
    for source in sources:
        _require_alike(first, source)
    _require_one_vocabulary(sources)
    names = weights(first.model.arch)
    everywhere = {name: None for name in names if all(name in source.tensors for source in sources)}
    tensors = {name: tensor for name, tensor in first.tensors.items() if name in everywhere or name not in names}
    mean = Mean(tuple(share / sum(shares) for share in shares))
    stores = [_store_names(other, number) for number, other in enumerate(others, 2)]
    for name in everywhere:
        if not tensors[name].encoding and tensors[name].dtype not in PLAIN_FLOATS:
            _require_equal(name, first, others)
            continue
        operands = []
        for number, (other, store_names) in enumerate(zip(others, stores, strict=True), 2):
            operands.append(Operand(f"#{number}", other.tensors[name].in_overlays(store_names)))
        tensors[name] = tensors[name].updated(mean, *operands)
    made = dataclasses.replace(first, tensors=tensors)
    # These are one loader's own, and start afresh.
    left = [name for name in names if name not in everywhere and any(name in source.tensors for source in sources)]
    if left:
        made.dropped = made.dropped | {"tensors that only some of the sources have": left}
    notes = []
    for other, store_names in zip(others, stores, strict=True):
        _join(made, other, store_names)
        notes += [warning for warning in other.warnings if other.store.url in warning]
        made.gaps = [*made.gaps, *other.all_gaps, *foreign_gaps(first, other), *foreign_gaps(other, first)]
        made.gaps += _lost_tokens(first, other)
        heeded, ignored = _differing_unknown_keys(first, other)
        for key in heeded:
            made.gaps.append(Gap(key[:80], f"The sources' configs differ in {key[:80]!r}, which may change the model."))
        if ignored:
            notes.append(
                f"The sources differ in {setting_names(ignored)}, which transformers ignores. The first's is kept."
            )
    made.unrunnable = "a mean of checkpoints is no model that transformers or Megatron has in its files"
    return with_stale_state(restated(made, made.model, *notes), "It belongs to one source's weights, not to the mean.")


def _require_one_vocabulary(sources: Sequence[Checkpoint]) -> None:
    """Every pair is compared, since two can each add other tokens to a third's. Equal tokenizers count once."""
    distinct: dict[int, Checkpoint] = {}
    for source in sources:
        distinct.setdefault(hash(frozenset(Tokenizer(source.model.side_files).ids.items())), source)
    for one, other in itertools.combinations(distinct.values(), 2):
        if phrase := Tokenizer(one.model.side_files).first_disagreement(Tokenizer(other.model.side_files)):
            raise InputError(
                f"The tokenizers of {one.store.url} and {other.store.url} disagree: {phrase}. A mean of their rows "
                "would mix different tokens. Average checkpoints that share a tokenizer."
            )


def _lost_tokens(first: Checkpoint, other: Checkpoint) -> list[Gap]:
    """The result has the first's tokenizer, and another's may go on where that ends."""
    count = Tokenizer(first.model.side_files).count
    rows = first.model.arch.vocab or np.inf  # a model with no family does not say
    lost = [token[:40] for token, number in Tokenizer(other.model.side_files).ids.items() if 0 < count <= number < rows]
    if not lost:
        return []
    sentence = (
        f"The tokenizer of {other.store.url} has {some(lost)}, which the first source's lacks, and so would the "
        "result's. To keep them, give that source first."
    )
    return [Gap("added_tokens", sentence)]


def _differing_unknown_keys(first: Checkpoint, other: Checkpoint) -> tuple[list[str], list[str]]:
    """Those that the model may read, and those that it does not."""
    if first.model.family_name is None:
        ours = flattened(first.model.config)
        theirs = flattened(other.model.config)
        keys = [key for key in ours | theirs if HARMLESS.isdisjoint(key.split("."))]
        return [key for key in keys if ours.get(key) != theirs.get(key)], []
    ours = dict(first.model.arch.unmapped)
    theirs = dict(other.model.arch.unmapped)
    differing = [key for key in ours | theirs if ours.get(key) != theirs.get(key)]
    heeded = [key for key in differing if key in heeded_keys(first.model) or key in heeded_keys(other.model)]
    return heeded, [key for key in differing if key not in heeded and key in ours and key in theirs]


def _store_names(other: Checkpoint, number: int) -> dict[str, str]:
    """What the mean calls each store of a later source. That source's own goes by the empty name there."""
    name = f"source {number}"
    return {"": name} | {overlay: f"the {overlay} of {name}" for overlay in other.overlays}


def _join(made: Checkpoint, other: Checkpoint, store_names: Mapping[str, str]) -> None:
    overlays = {"": Overlay(other.store, other.files), **other.overlays}
    made.overlays = made.overlays | {store_names[name]: overlay for name, overlay in overlays.items()}
    made.optimizer = made.optimizer or other.optimizer
    made.filled = list(dict.fromkeys([*made.filled, *other.filled]))
    made.dropped = other.dropped | made.dropped


def _require_equal(name: str, first: Checkpoint, others: Sequence[Checkpoint]) -> None:
    values = _whole(first, name)
    for other in others:
        if not np.array_equal(_whole(other, name), values):
            raise InputError(
                f"{name} holds whole numbers, which cannot be averaged, and {other.store.url} has others than "
                f"{first.store.url}. Average checkpoints of one run."
            )


def _require_alike(first: Checkpoint, other: Checkpoint) -> None:
    one = first.model.arch
    two = other.model.arch
    if other.model.dtypes and "fp32" not in other.model.dtypes.allowed:
        raise InputError(f"{other.store.url} cannot be averaged: {other.model.dtypes.reason}")
    keys = [{keyed.key: keyed.shape for keyed in arch.keyed} for arch in (one, two)]
    free = [] if depends_on_context(one.rope_scaling) else ["max_positions"]
    odd = [f"{n} ({one.get(n)!r:.60} and {two.get(n)!r:.60})" for n in differences(one, two, free)]
    odd += [repr(key) for key in keys[0] | keys[1] if keys[0].get(key) != keys[1].get(key)]
    if first.model.origin.factors != other.model.origin.factors:
        odd.append("muP's factors")
    if first.model.family_name is None and one.layers:  # only its saved arguments say what it computes
        odd += familyless.differing_args(one, first.saved_run.args, other.saved_run.args)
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
    tensor = source.stored[name]
    store = source.stores()[source.ref(name).source]
    whole = Box.whole(*matrix(tensor.shape))
    values = np.empty(whole.shape, numeric(tensor.dtype))
    for blob, piece in tensor.parts if whole.size else ():
        bits = read_elements(store, blob, piece.offset, piece.end)
        values[piece.box.within(whole)] = piece.view(bits, piece.offset).view(values.dtype)
    return values
