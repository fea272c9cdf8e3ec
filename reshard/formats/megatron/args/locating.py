"""The Megatron-LM arguments that make it find one iteration's folder, or stop."""

import os
from typing import Any, NamedTuple

from reshard.containers.tracker import MAX_TRACKER_BYTES, RELEASE, TRACKER, iteration_of, parse_tracker
from reshard.errors import InputError
from reshard.formats.megatron.folder import TRAIN_STATE
from reshard.formats.megatron.trackers import MAX_TRAIN_STATE_BYTES, train_state_folder
from reshard.storage import Reader

STOP_IF_MISSING = {"exit_on_missing_checkpoint": True}  # or it trains from random weights


class _LoadedFolder(NamedTuple):
    """The folder that Megatron-LM loads unless a flag says otherwise."""

    name: str | None
    named_by: str


def locating_args(weights: Reader, pinned: bool) -> tuple[dict[str, Any], list[str]]:
    """The arguments and the warnings. Unless `pinned`, a job follows the tracker, so that a restart goes on."""
    above, _, folder = weights.url.rpartition("/")
    step = iteration_of(folder)
    if step is None and folder != RELEASE:
        return _of_another_name(weights, folder, pinned)
    args: dict[str, Any] = {"load": above or "/"} | STOP_IF_MISSING
    loaded = _loaded_folder(weights.child(".."))
    # --ckpt-step outranks the tracker, unless the step is 0 or the tracker says release.
    if step and loaded.name != RELEASE:
        args["ckpt_step"] = step if pinned or loaded.name != folder else None
    elif loaded.name != folder:
        raise _cannot_be_chosen(weights, step, loaded)
    return args, _remote_warnings(weights)


def _of_another_name(weights: Reader, folder: str, pinned: bool) -> tuple[dict[str, Any], list[str]]:
    """The same for a folder that is not named as an iteration's."""
    if not weights.remote and os.path.islink(weights.url):  # such as best -> iter_0000500
        real = os.path.relpath(os.path.realpath(weights.url), weights.url)
        return locating_args(weights.child(real), pinned)
    warning = (
        f"Megatron-LM needs a tracker and an iter_ folder, which {folder} is not, and will stop. "
        "Convert it with --to megatron first."
    )
    return {"load": weights.url} | STOP_IF_MISSING, [*_remote_warnings(weights), warning]


def _remote_warnings(weights: Reader) -> list[str]:
    if "://" not in weights.url:
        return []
    return [
        f"Megatron-LM takes {weights.url} for a path on disk, unless it is set up with --enable-msc, and will "
        "stop. Copy or mount the run's folder, and run `reshard args` on that."
    ]


def _cannot_be_chosen(weights: Reader, step: int | None, loaded: _LoadedFolder) -> InputError:
    run = weights.child("..")
    instead = f"{loaded.named_by} names {loaded.name}" if loaded.name else "there is no tracker"
    write = f"Remove {run.name(TRAIN_STATE)}, and write" if loaded.named_by == TRAIN_STATE else "Write"
    return InputError(
        f"No flag makes Megatron-LM load {weights.url} while {instead}. {write} "
        f"{RELEASE if step is None else step} in {run.name(TRACKER)}, or convert this folder with --to megatron."
    )


def _loaded_folder(run: Reader) -> _LoadedFolder:
    """What Megatron-LM makes of the run's trackers."""
    train_state = run.first_bytes(TRAIN_STATE, MAX_TRAIN_STATE_BYTES + 1)
    if train_state is not None:
        if len(train_state) > MAX_TRAIN_STATE_BYTES:
            limit = f"{MAX_TRAIN_STATE_BYTES >> 20} MiB"
            raise InputError(f"{run.name(TRAIN_STATE)} is past the limit of {limit}. Remove it.")
        return _LoadedFolder(train_state_folder(run, len(train_state)), TRAIN_STATE)
    tracker = run.first_bytes(TRACKER, MAX_TRACKER_BYTES)
    if tracker is None:
        return _LoadedFolder(None, TRACKER)
    if not tracker.isascii():  # reshard itself reads whatever an editor has saved
        raise InputError(
            f"Megatron-LM cannot read {run.name(TRACKER)}, which holds {tracker[:40]!r}. "
            f"Write an iteration number or {RELEASE} in it, as plain ASCII."
        )
    return _LoadedFolder(parse_tracker(tracker, run.name(TRACKER)), TRACKER)
