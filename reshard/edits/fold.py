"""Multiply a muP run's factors into its weights, for a loader that has no setting for them."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from reshard import gap_names
from reshard.blocks.megatron import megatron_block
from reshard.checkpoint.checkpoint import Checkpoint, Factors
from reshard.errors import InputError
from reshard.gaps import Gap
from reshard.model import Arch, weights
from reshard.ops.scale import Times


class Fold(NamedTuple):
    what: str  # for people
    factor: float
    tensors: list[str]
    obstacle: str = ""  # why no product of these tensors gives the same model


def folded(checkpoint: Checkpoint) -> Checkpoint:
    """The same model with no factors left, or with a gap for each that the algebra does not allow."""
    model = checkpoint.model
    if model.origin.factors == Factors():
        return checkpoint
    known = weights(model.arch)
    tensors = dict(checkpoint.tensors)
    descriptions = []
    gaps = []
    for fold in _folds(model.arch, model.origin.factors):
        if fold.factor == 1:
            continue
        obstacle = fold.obstacle
        if checkpoint.filled:
            obstacle = "the parts from --fill-from were made without it"
        if obstacle:
            sentence = f"The run's muP settings multiply {fold.what} by {fold.factor:g}, and no weight can hold that"
            gaps.append(Gap(gap_names.USE_MUP, f"{sentence}: {obstacle}."))
            continue
        biases = [f"{name}.bias" for name in fold.tensors if f"{name}.bias" in known]
        for name in fold.tensors + biases:
            tensors[name] = tensors[name].updated(Times(fold.factor))
        descriptions.append(f"{fold.what} times {fold.factor:g}")
    return dataclasses.replace(
        checkpoint,
        model=model._replace(origin=model.origin._replace(factors=Factors())),
        tensors=tensors,
        folded=checkpoint.folded + descriptions,
        gaps=checkpoint.gaps + gaps,
    )


def for_comparing(a: Checkpoint, b: Checkpoint) -> Checkpoint:
    """A, with its factors where B has them: in the settings, or in the weights."""
    if a.model.origin.factors == b.model.origin.factors:
        return a
    if b.model.origin.factors != Factors():
        raise InputError(
            f"{b.store.url} was saved with muP factors that {a.store.url} does not have, so equal weights would be "
            "different models. To compare a run with its export, give the run first."
        )
    return folded(a)


def _folds(arch: Arch, factors: Factors) -> Iterator[Fold]:
    yield Fold("the embedding", factors.embedding, ["embed"])
    yield _of_queries(arch, factors.attention)
    if not arch.tied:
        yield Fold("the output layer", factors.logits, ["head"])
        return
    # The one table now has the embedding's factor in both of its uses, so the norm before the head makes up for that.
    obstacle = ""
    if not arch.final_norm or arch.get("norm.zero_centered"):
        obstacle = "the output layer is tied, and the norm before it is no plain product"
    elif arch.mtp_layers:
        obstacle = "the output layer is tied, and the MTP layers use the norm before it too"
    yield Fold("the final norm", factors.logits / factors.embedding, ["norm"], obstacle)


def _of_queries(arch: Arch, factor: float) -> Fold:
    """Attention's logits are linear in the last weight that the queries pass through."""
    tensors = []
    obstacle = ""
    for number, layer in enumerate(arch.stack):
        for block in layer:
            names = megatron_block(block, arch).query_weights()
            if names is None:
                obstacle = f"its {block.title} does not make the queries by a plain product"
            else:
                tensors += [f"layers.{number}.{name}" for name in names]
    return Fold("the queries", factor, tensors, obstacle)
