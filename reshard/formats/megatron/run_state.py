"""Find a run's RNG state and its rows that pad the vocabulary, and keep them where the target's layout allows."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

from reshard import gap_names
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.inventory import STATE_DROPPED, CoverError, Inventory
from reshard.checkpoint.padding_rows import with_padding
from reshard.checkpoint.run_state import PADDING_ROWS, Rng, RunState
from reshard.checkpoint.saved_run import SavedRun
from reshard.checkpoint.target import WriteOptions
from reshard.checkpoint.tensors import LogicalTensor
from reshard.containers import unpickle
from reshard.errors import InputError
from reshard.formats.megatron import rng
from reshard.formats.megatron.common_state import cuts_vocabulary_as_saved, vocab_multiple, vocab_rows
from reshard.gaps import Gap
from reshard.layout import Layout
from reshard.model import Arch

_NO_RERUN = 0  # the rerun state machine's NOT_RUNNING_YET
_AFRESH = "It starts afresh, so dropout draws differ from here on."


def found(checkpoint: Checkpoint, inventory: Inventory, common: Mapping[str, Any]) -> RunState:
    """What a checkpoint that has just been opened holds of its run, but for the RNG state."""
    return RunState(_padding(checkpoint, inventory), gaps=_pending_rerun(common))


def offer_rng(checkpoint: Checkpoint, read: Callable[[Layout, Mapping[str, Any]], Rng]) -> None:
    """Let a job read the RNG state, by a function of the saved layout and arguments."""
    if checkpoint.layout is not None:
        read_rng = functools.partial(read, checkpoint.layout, checkpoint.saved_run.args)
        checkpoint.run_state = checkpoint.run_state._replace(read_rng=read_rng)


def _tables(arch: Arch) -> list[str]:
    return ["embed"] if arch.tied or arch.labels else ["embed", "head"]


def _padding(checkpoint: Checkpoint, inventory: Inventory) -> dict[str, LogicalTensor]:
    arch = checkpoint.model.arch
    rows = checkpoint.saved_run.args["padded_vocab_size"] - arch.vocab
    if rows <= 0:
        return {}
    shapes = {table + PADDING_ROWS: (rows, arch.hidden) for table in _tables(arch)}
    with contextlib.suppress(CoverError):  # the head may have other rows than the embedding
        return inventory.tensors(shapes, "", str)
    return {}


def _pending_rerun(common: Mapping[str, Any]) -> tuple[Gap, ...]:
    """Between faults the rerun state machine saves nothing that Megatron-LM loads."""
    state = unpickle.fields(common.get("rerun_state_machine")).get("state")
    if type(state) is not int or state == _NO_RERUN:
        return ()
    sentence = (
        "The run saved this step to run it again, after a result that looked faulty. The target would go on without "
        "that test and its batch. To keep them, resume the source first, and convert a later save."
    )
    return (Gap(gap_names.RERUN_STATE, sentence),)


def keep_run(source: Checkpoint, writing: WriteOptions) -> Checkpoint:
    """The source, with what this target can keep of its run, and a warning for what it cannot."""
    gaps = [*source.gaps, *source.run_state.gaps, *_fp8_history(source.saved_run)]
    source = dataclasses.replace(source, gaps=gaps)
    source = _with_rng(source, writing.layout)
    return _with_padding_rows(source, writing)


def _fp8_history(run: SavedRun) -> list[Gap]:
    """Only delayed scaling has a state. The other recipes take their scales from each step's own values."""
    args = {**run.args, **run.run_config_args}
    if not args.get("fp8") or args.get("fp8_recipe", "delayed") != "delayed":
        return []
    sentence = (
        "The run scales FP8 by a history of its values, which the target does not keep. The first step after resuming "
        "is then taken with no scaling, unless the job has another --fp8-recipe."
    )
    return [Gap(gap_names.FP8_HISTORY, sentence)]


def _warned(source: Checkpoint, warning: str) -> Checkpoint:
    return dataclasses.replace(source, warnings=[*source.warnings, warning])


def _with_rng(source: Checkpoint, layout: Layout) -> Checkpoint:
    read = source.run_state.read_rng
    if read is None:
        return source
    if not rng.same_ranks(source.layout, layout):
        return _warned(source, f"RNG state belongs to the ranks of {source.layout}. {_AFRESH}")
    try:
        kept = read()
    except InputError as error:
        return _warned(source, f"RNG state cannot be kept. {error} {_AFRESH}")
    dropped = dict(source.dropped)
    dropped[STATE_DROPPED] = [key for key in dropped.get(STATE_DROPPED, ()) if key.partition("/")[0] != rng.KEY]
    return dataclasses.replace(source, rng=kept, dropped=dropped)


def _with_padding_rows(source: Checkpoint, writing: WriteOptions) -> Checkpoint:
    arch = source.model.arch
    args = source.saved_run.args
    if "padded_vocab_size" not in args:  # another trainer saved it
        return source
    before = args["padded_vocab_size"] - arch.vocab
    usual = vocab_rows(arch.vocab, writing.vocab_multiple or vocab_multiple(args), writing.layout.tp) - arch.vocab
    saved = {name: tensor.main.shape[0] for name, tensor in source.run_state.padding.items()}
    needed = {table + PADDING_ROWS: before for table in _tables(arch) if before}
    if saved == needed and (before == usual or cuts_vocabulary_as_saved(args, writing)):
        return with_padding(source)
    return _warned(
        source,
        f"The rows that pad the vocabulary restart from zero, with their state: the run had {before}, and the target "
        f"has {usual}. Megatron counts them in its softmax, so the first losses can differ a little.",
    )
