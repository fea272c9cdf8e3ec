"""Several checkpoints of one model, as their weighted mean."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np

from reshard import gap_names
from reshard.checkpoint.checkpoint import Checkpoint, Overlay
from reshard.checkpoint.gaps import heeded_keys, setting_names
from reshard.checkpoint.tensors import LogicalTensor, Operand, Replica
from reshard.checkpoint.tokenizer import Tokenizer
from reshard.config import flattened
from reshard.containers.elements import read_elements
from reshard.dtypes import PLAIN_FLOATS, Values, numeric
from reshard.edits.common import differences, foreign_gaps
from reshard.edits.selection import with_stale_state
from reshard.errors import InputError, some
from reshard.families.rope import depends_on_context
from reshard.families.unmapped import HARMLESS
from reshard.formats.megatron import familyless
from reshard.gaps import Gap
from reshard.model import matrix, weights
from reshard.ops.average import Mean
from reshard.pieces import Box


class _LaterSource:
    """A source after the first, under the names that the mean gives its stores and its tensors."""

    def __init__(self, number: int, checkpoint: Checkpoint) -> None:
        self.number = number
        self.checkpoint = checkpoint
        self.store_names = {"": f"source {number}"}  # its own store goes by the empty name among its tensors
        for overlay in checkpoint.overlays:
            self.store_names[overlay] = f"the {overlay} of source {number}"

    def operand(self, name: str) -> Operand:
        return Operand(f"#{self.number}", self.checkpoint.tensors[name].in_overlays(self.store_names))

    def padding(self) -> list[Replica]:
        return [zeros._replace(overlay=self.store_names[zeros.overlay]) for zeros in self.checkpoint.padding]


def averaged(sources: Sequence[Checkpoint], shares: Sequence[float]) -> Checkpoint:
    """The mean of the sources. The first gives the config and the side files."""
    first, *others = sources
    for source in sources:
        _require_alike(first, source)
    _require_one_vocabulary(sources)
    later = [_LaterSource(number, other) for number, other in enumerate(others, 2)]
    mean = dataclasses.replace(first, tensors=_mean_tensors(first, later, shares))
    incomplete = _in_only_some(sources)
    if incomplete:  # these are one loader's own, and start afresh
        left_out = set(incomplete)
        mean.tensors = {name: tensor for name, tensor in mean.tensors.items() if name not in left_out}
        mean.dropped = mean.dropped | {"tensors that only some of the sources have": incomplete}
    for later_source in later:
        mean = _joined(mean, first, later_source)
    mean.unrunnable = "a mean of checkpoints is no model that transformers or Megatron has in its files"
    return with_stale_state(mean, "It belongs to one source's weights, not to the mean.")


def _mean_tensors(first: Checkpoint, later: list[_LaterSource], shares: Sequence[float]) -> dict[str, LogicalTensor]:
    """The first source's tensors, each updated to the mean if it is a weight that all the sources have."""
    formula = Mean(tuple(share / sum(shares) for share in shares))
    others = [source.checkpoint for source in later]
    tensors = dict(first.tensors)
    for name in weights(first.model.arch):
        if not all(name in source.tensors for source in (first, *others)):
            continue
        tensor = tensors[name]
        if tensor.encoding or tensor.dtype in PLAIN_FLOATS:
            tensors[name] = tensor.updated(formula, *[source.operand(name) for source in later])
        else:
            _require_equal(name, first, others)
    return tensors


def _in_only_some(sources: Sequence[Checkpoint]) -> list[str]:
    names = []
    for name in weights(sources[0].model.arch):
        present = [name in source.tensors for source in sources]
        if any(present) and not all(present):
            names.append(name)
    return names


def _joined(mean: Checkpoint, first: Checkpoint, source: _LaterSource) -> Checkpoint:
    """The mean with a later source's stores, and with whatever else must be said of that source."""
    other = source.checkpoint
    gaps = [*other.all_gaps, *foreign_gaps(first, other), *foreign_gaps(other, first), *_lost_tokens(first, other)]
    warnings = [f"Source {source.number}: {warning}" for warning in other.warnings if warning not in first.warnings]
    heeded, ignored = _differing_unknown_keys(first, other)
    for key in heeded:
        sentence = f"The sources' configs differ in {key[:80]!r}, which may change the model."
        gaps.append(Gap(gap_names.of_setting(key), sentence))
    if ignored:
        warnings.append(
            f"The sources differ in {setting_names(ignored)}, which transformers ignores. The first's is kept."
        )
    overlays = {"": Overlay(other.store, other.files), **other.overlays}
    return dataclasses.replace(
        mean,
        overlays=mean.overlays | {source.store_names[name]: overlay for name, overlay in overlays.items()},
        padding=[*mean.padding, *source.padding()],
        optimizer=mean.optimizer or other.optimizer,
        filled=list(dict.fromkeys([*mean.filled, *other.filled])),
        dropped=other.dropped | mean.dropped,
        gaps=mean.gaps + gaps,
        warnings=list(dict.fromkeys([*mean.warnings, *warnings])),
    )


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
    return [Gap(gap_names.ADDED_TOKENS, sentence)]


def _differing_unknown_keys(first: Checkpoint, other: Checkpoint) -> tuple[list[str], list[str]]:
    """The unknown keys in which two configs differ: those that the model may read, and those that it does not."""
    if first.model.family_name is None:
        in_first = flattened(first.model.config)
        in_other = flattened(other.model.config)
        keys = [key for key in in_first | in_other if HARMLESS.isdisjoint(key.split("."))]
        return [key for key in keys if in_first.get(key) != in_other.get(key)], []
    in_first = dict(first.model.arch.unmapped)
    in_other = dict(other.model.arch.unmapped)
    differing = [key for key in in_first | in_other if in_first.get(key) != in_other.get(key)]
    heeded = [key for key in differing if key in heeded_keys(first.model) or key in heeded_keys(other.model)]
    return heeded, [key for key in differing if key not in heeded and key in in_first and key in in_other]


def _require_equal(name: str, first: Checkpoint, others: Sequence[Checkpoint]) -> None:
    values = _whole(first, name)
    for other in others:
        if not np.array_equal(_whole(other, name), values):
            raise InputError(
                f"{name} holds whole numbers, which cannot be averaged, and {other.store.url} has others than "
                f"{first.store.url}. Average checkpoints of one run."
            )


def _require_alike(first: Checkpoint, other: Checkpoint) -> None:
    if other.model.dtypes and "fp32" not in other.model.dtypes.allowed:
        raise InputError(f"{other.store.url} cannot be averaged: {other.model.dtypes.reason}")
    differing = _architectural_differences(first, other)
    if not differing:
        return
    remedy = "Average checkpoints of one model."
    if first.model.arch.mtp_layers != other.model.arch.mtp_layers and len(differing) == 1:
        remedy = "Give --mtp drop."
    raise InputError(
        f"{first.store.url} and {other.store.url} have different architectures, in {', '.join(differing[:3])}. {remedy}"
    )


def _architectural_differences(first: Checkpoint, other: Checkpoint) -> list[str]:
    one = first.model.arch
    two = other.model.arch
    free = [] if depends_on_context(one.rope_scaling) else ["max_positions"]
    differing = [f"{name} ({one.get(name)!r:.60} and {two.get(name)!r:.60})" for name in differences(one, two, free)]
    in_one = {keyed.key: keyed.shape for keyed in one.keyed}
    in_two = {keyed.key: keyed.shape for keyed in two.keyed}
    differing += [repr(key) for key in in_one | in_two if in_one.get(key) != in_two.get(key)]
    if first.model.origin.factors != other.model.origin.factors:
        differing.append("muP's factors")
    if first.model.family_name is None and one.layers:  # only its saved arguments say what it computes
        differing += familyless.differing_args(one, first.saved_run.args, other.saved_run.args)
    same_type = first.model.config.get("model_type") == other.model.config.get("model_type")
    if not differing and not one.layers and not same_type:
        differing.append("model_type")
    return differing


def _whole(source: Checkpoint, name: str) -> Values:
    """The values of a table of whole numbers. Those are small, so the driver reads them."""
    tensor = source.stored[name]
    store = source.stores()[source.ref(name).source]
    whole = Box.whole(*matrix(tensor.shape))
    values = np.empty(whole.shape, numeric(tensor.dtype))
    if not whole.size:
        return values
    for blob, piece in tensor.parts:
        bits = read_elements(store, blob, piece.offset, piece.end)
        values[piece.box.within(whole)] = piece.view(bits, piece.offset).view(values.dtype)
    return values
