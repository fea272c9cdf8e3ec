"""--optimizer and --from-master: what becomes of a checkpoint's optimizer state."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from reshard.api.options import choice
from reshard.errors import InputError
from reshard.formats.checkpoint import Checkpoint
from reshard.formats.megatron.optimizer import attach
from reshard.formats.target import WriteOptions
from reshard.formats.training import State
from reshard.gc import gc_paused


def action(to: str, options: Mapping[str, Any]) -> str:
    """`keep` or `drop`, for a source that has state."""
    kept = to.startswith("megatron") and not options.get("from_master")
    return choice("optimizer", options.get("optimizer")) or ("keep" if kept else "drop")


def settle(source: Checkpoint, to: str, writing: WriteOptions, options: Mapping[str, Any]) -> Checkpoint:
    """The source, with the state that this conversion needs among its tensors."""
    asked = options.get("optimizer") is not None
    state = None
    if action(to, options) == "keep" and (asked or source.optimizer):
        try:
            _check_keepable(source, to)
            state = _read(source)
        except InputError as error:
            raise InputError(
                f"The optimizer state of {source.store.url} cannot be kept. {error} "
                "To convert the weights alone, give --optimizer drop."
            ) from error
    if options.get("from_master"):
        source = attach.use_masters(source, state or _masters(source))
    if state is None:
        return source
    return dataclasses.replace(attach.keep(source, state), warnings=source.warnings + _caveats(source, writing))


def settle_pair(a: Checkpoint, b: Checkpoint, options: Mapping[str, Any]) -> tuple[Checkpoint, Checkpoint, list[str]]:
    """The two with their state, if both have some, and a warning if it cannot be compared."""
    asked, states, warnings = choice("optimizer", options.get("optimizer")), [], []
    if asked == "keep" or (not asked and a.optimizer and b.optimizer):
        for checkpoint in (a, b):
            try:
                states.append(_read(checkpoint))
            except InputError as error:
                warnings = [f"The optimizer state of {checkpoint.store.url} cannot be compared. {error}"]
                if asked:
                    raise InputError(f"{warnings[0]} To compare the weights alone, give --optimizer drop.") from error
    if options.get("from_master"):
        a = attach.use_masters(a, _masters(a))
    if len(states) == 2:
        a, b = attach.keep(a, states[0]), attach.keep(b, states[1])
    return a, b, warnings


def summary(checkpoint: Checkpoint) -> dict[str, Any] | None:
    found = checkpoint.optimizer
    return None if found is None else {"kind": found.kind, "bytes": found.bytes}


def _read(checkpoint: Checkpoint) -> State:
    with gc_paused():
        return attach.read_state(checkpoint)


def _masters(source: Checkpoint) -> State:
    try:
        return _read(source)
    except InputError as error:
        raise InputError(
            f"--from-master needs the optimizer state of {source.store.url}. {error} "
            "Leave it out to use the model's own weights."
        ) from error


def _check_keepable(source: Checkpoint, to: str) -> None:
    if source.quantised and not source.adapter:
        raise InputError("The weights are quantised, and no state belongs to their dequantised values.")
    if to == "megatron-legacy":
        raise InputError("Rank files tie it to one data-parallel job, so only --to megatron writes it.")
    if to != "megatron":
        raise InputError("Only --to megatron writes it.")


def _caveats(source: Checkpoint, writing: WriteOptions) -> list[str]:
    arch, layout = source.model.arch, writing.layout
    notes = ["RNG state cannot follow a change of layout, so it is dropped. `reshard args` gives the flags to resume."]
    if padding := source.settings["padded_vocab_size"] - arch.vocab:
        notes.append(
            f"The {padding} rows that pad the vocabulary restart from zero, with their state. Megatron counts them in "
            "its softmax, so the first losses can differ a little."
        )
    if arch.moe_layers and layout.ep == 1 and layout.etp != layout.tp:
        notes.append("With EP 1 and ETP unlike TP the state suits megatron-core 0.21, and 0.16 does not load it.")
    return notes
