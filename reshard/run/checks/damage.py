"""Damage that a digest cannot show, since the source has it too: NaN, infinity, and matrices of zeros."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from reshard import gap_names, gaps
from reshard.checkpoint import sound
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.containers.keys import key_at
from reshard.digest import Tally

NAMED = 3  # tensors in a sentence


class Damage(NamedTuple):
    kind: gap_names.Name
    tensor: str  # a logical one, or its optimizer state
    stored: str  # that again, or its codes or scales


def find(checkpoint: Checkpoint, tallies: Mapping[str, Tally]) -> list[Damage]:
    """The damage that these tallies of whole stored tensors show, in their order."""
    damages: dict[tuple[str, str], Damage] = {}
    for stored, tally in tallies.items():
        if tally.not_finite:
            kind = gap_names.NOT_FINITE
        elif is_wiped(checkpoint, stored, tally) and not sound.may_be_zero(checkpoint, stored):
            kind = gap_names.ZEROS
        else:
            continue
        tensor = checkpoint.owner(stored).name
        damages.setdefault((kind, tensor), Damage(kind, tensor, stored))
    return list(damages.values())


def is_wiped(checkpoint: Checkpoint, stored: str, tally: Tally) -> bool:
    """Whether it holds only zeros. Codes whose bytes are all zero count too, whichever value that code has."""
    if not tally.nonzero:
        return True
    if tally.digest:
        return False
    return checkpoint.owner(stored).tensor.is_quantised


def place(checkpoint: Checkpoint, stored: str) -> str:
    """Where a stored tensor starts, under the checkpoint's own key. It may be recorded, so it names no folder."""
    source = checkpoint.ref(stored).source
    blob, piece = checkpoint.stored[stored].parts[0]
    key = key_at(checkpoint.stores()[source], blob, piece.offset)
    file = blob.path if source == checkpoint.name else f"{blob.path} of the {source}"
    return f"{key!r} in {file}" if key else f"in {file}"


def gap(kind: gap_names.Name, damages: Iterable[Damage], places: Mapping[Damage, str]) -> gaps.Gap:
    """One sentence for all the damage of a kind. It names the tensors that have a place."""
    tensors = dict.fromkeys(damage.tensor for damage in damages)
    named = ", ".join(f"{damage.tensor} ({where})" for damage, where in places.items())
    if len(tensors) > len(places):
        named += f" and {len(tensors) - len(places)} more"
    if kind == gap_names.NOT_FINITE:
        return gaps.Gap(kind, f"There is NaN or infinity in {named}. If the run had diverged, use an earlier save.")
    return gaps.Gap(
        kind,
        f"There is nothing but zeros in {named}, where a trained model has values. If a download or a copy was cut "
        "short, make it again.",
    )


def by_kind(damages: Iterable[Damage]) -> dict[gap_names.Name, list[Damage]]:
    grouped: dict[gap_names.Name, list[Damage]] = {}
    for damage in damages:
        grouped.setdefault(damage.kind, []).append(damage)
    return grouped
