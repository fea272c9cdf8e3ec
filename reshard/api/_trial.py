"""Choose among guesses that all fit, by converting and checking one layer of each kind."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable

from reshard.api.options import Options
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.describe import with_config
from reshard.checkpoint.guess import as_file
from reshard.edits.edits import Edit, FlagEdit
from reshard.edits.layers import cut
from reshard.errors import InputError, MismatchError, ReshardError
from reshard.families.registry import family_of
from reshard.forward.frameworks import missing_frameworks
from reshard.forward.request import MEGATRON
from reshard.layout import Layout
from reshard.model import Arch
from reshard.sources.open import SourceSpec

Job = Callable[[Options, str], object]  # converts to this folder, and raises unless the forward check passes


def chosen(asked: Options, candidates: list[SourceSpec], job: Job, log: Callable[[str], None]) -> SourceSpec:
    """The first that passes its trial. The whole model's check must still pass."""
    if len(candidates) == 1:
        return candidates[0]
    opened = _opened(candidates)
    first, checkpoint = opened[0]
    if len(opened) == 1 or checkpoint.format in MEGATRON:  # a run's own settings have ruled the others out
        return first
    names = [str(checkpoint.model.family_name) for _, checkpoint in opened]
    if missing_frameworks(megatron=True):
        raise InputError(
            f"{' and '.join(names)} fit, and this machine lacks what trying them needs. Name one with --family, or "
            "run `pip install 'reshard[verify]'` here."
        )
    layers = tuple(sorted({layer for _, checkpoint in opened for layer in _one_of_each_kind(checkpoint.model.arch)}))
    failures: dict[str, ReshardError] = {}
    for name, (source, _) in zip(names, opened, strict=True):
        log(f"Trying {name}, of {', '.join(names)}, on the layers {', '.join(map(str, layers))}")
        with tempfile.TemporaryDirectory(prefix="reshard-trial-") as folder:
            try:
                job(_trial(asked, source, layers), folder)
            except (InputError, MismatchError) as error:
                failures[name] = error
            else:
                return source
    raise _all_failed(failures, layers)


def _opened(candidates: list[SourceSpec]) -> list[tuple[SourceSpec, Checkpoint]]:
    """Those as which the source opens. If there are none, the refusal of the likeliest is raised."""
    opened = []
    refusals = []
    for source in candidates:
        try:
            opened.append((source, source.open()))
        except InputError as error:
            refusals.append(error)
    if not opened:
        raise refusals[0]
    return opened


def _one_of_each_kind(arch: Arch) -> list[int]:
    first: dict[object, int] = {}
    for number in range(arch.layers):
        first.setdefault((arch.stack[number], number in arch.window_layers), number)
    return list(first.values())


def _trial(asked: Options, source: SourceSpec, layers: tuple[int, ...]) -> Options:
    """The job for these layers: on this machine, and on one rank, since they may not fill a pipeline."""
    edits: tuple[Edit, ...] = (*source.edits, functools.partial(_cut_if_possible, layers=layers))
    writing = dataclasses.replace(asked.request.writing, layout=Layout())
    return dataclasses.replace(
        asked,
        source=dataclasses.replace(source, edits=edits),
        request=dataclasses.replace(asked.request, writing=writing, optimizer="drop"),
        executor="local",
        workers=None,
        dst_options=None,
        report=None,
        progress=False,
        on_progress=None,
    )


def _cut_if_possible(source: Checkpoint, layers: tuple[int, ...]) -> Checkpoint:
    """The model with only these layers, or all of it where no config describes them alone."""
    try:
        return FlagEdit("layers", cut, layers)(_spelt_out(source))
    except InputError:
        return source


def _spelt_out(source: Checkpoint) -> Checkpoint:
    """The model with transformers' defaults in its config, where a cut finds those that go by layer."""
    model = source.model
    assert model.family.guess
    config = model.family.guess.completed(model.config)
    guess = model.family.guess._replace(resolved={})
    model = model._replace(family=family_of(config, guess), side_files=model.side_files | as_file(guess))
    return dataclasses.replace(source, model=with_config(model, config))


def _all_failed(failures: dict[str, ReshardError], layers: tuple[int, ...]) -> ReshardError:
    causes = []
    for name, error in failures.items():
        cause = error.result.verify["first_mismatch"]["message"] if error.result else str(error)
        causes.append(f"As {name}: {cause}")
    message = (
        f"No family that fits computes this model, so nothing was written. Each was tried on the layers "
        f"{', '.join(map(str, layers))}, numbered anew from 0. {' '.join(causes)}"
    )
    for error in failures.values():
        if isinstance(error, MismatchError):
            return MismatchError(message, error.result)
    return InputError(message)
