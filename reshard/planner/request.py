"""What the user asks of a conversion, and what that makes of a source's optimizer state."""

import dataclasses
from dataclasses import dataclass

from reshard.checkpoint import padding_rows
from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import MASTER, State, roles_by_weight
from reshard.checkpoint.target import WriteOptions
from reshard.dtypes import PLAIN_FLOATS
from reshard.edits import crossing, optimizer
from reshard.errors import InputError
from reshard.formats.format import Format
from reshard.formats.registry import formats_with
from reshard.options.table import ForPlanner, ForReaders


@dataclass(frozen=True)
class Request(ForPlanner):
    """The options that decide a target's bytes."""

    reading: ForReaders
    writing: WriteOptions
    accept: tuple[str, ...] = ()  # the names of gaps. They decide whether the job runs, and no byte

    def optimizer_for(self, source: Checkpoint, to: Format) -> str:
        """`keep` or `drop`, if the source has state. It crosses to another trainer only when that is asked for."""
        if self.optimizer:
            return self.optimizer
        if source.optimizer and source.optimizer.trainer != to.title:
            return "drop"
        return "keep" if to.keep_optimizer and not self.from_master else "drop"


def with_optimizer(source: Checkpoint, to: Format, request: Request) -> Checkpoint:
    """The source, with the state that this conversion needs among its tensors."""
    state = None
    if request.optimizer_for(source, to) == "keep" and (request.optimizer or source.optimizer):
        try:
            warnings = source.warnings + _warnings_of_keeping(source, to, request)
            source = to.keep_run(dataclasses.replace(source, warnings=warnings), request.writing)
            source, state = _for_trainer(source, optimizer.read_state(source), to, request.writing)
        except InputError as error:
            raise InputError(
                f"The optimizer state of {source.store.url} cannot be kept. {error} "
                "To convert the weights alone, give --optimizer drop."
            ) from error
    if not source.not_crossed and (request.writing.lr is not None or request.writing.min_lr is not None):
        raise InputError("--lr and --min-lr are for --optimizer keep from another trainer. Leave them out.")
    if state and not to.holds_masters:
        _require_unrounded(source, state, to, request.dtype)
    if request.from_master or (state and not to.holds_masters and _has_masters(state)):
        source = optimizer.use_masters(source, state or _masters(source))
    return optimizer.keep(source, state) if state else source


def _for_trainer(source: Checkpoint, state: State, to: Format, writing: WriteOptions) -> tuple[Checkpoint, State]:
    """The state as the target's trainer holds it."""
    trainer = state.training.trainer
    if trainer == to.title:
        return source, state
    if not to.adopt:
        raise InputError(f"It is {trainer}'s, and --to {to.name} takes only {to.title}'s own.")
    if to.holds_masters:
        state = crossing.with_masters(source, state)
        source = dataclasses.replace(source, dtype=state.dtype or source.dtype)
    return crossing.crossed(source, state, to.adopt, writing)


def _require_unrounded(source: Checkpoint, state: State, to: Format, dtype: str) -> None:
    """Such a target has no master weights but its weights, so a cast would lose a part of the state."""
    if dtype not in PLAIN_FLOATS or dtype == "fp32":
        return
    trained = roles_by_weight(state.tensors)  # the frozen weights may be most of the model, and of another type
    if _has_masters(state) or any(source.tensors[name].dtype != dtype for name in trained):
        raise InputError(
            f"{to.title} resumes with the saved weights as its master weights, and --dtype {dtype} would round them. "
            "Leave out --dtype."
        )


def _has_masters(state: State) -> bool:
    return any(name.endswith(MASTER) for name in state.tensors)


def _warnings_of_keeping(source: Checkpoint, to: Format, request: Request) -> list[str]:
    """Raises InputError with the cause alone, if the state cannot be kept."""
    if source.quantised and not source.overlays:
        raise InputError("The weights are quantised, and no state belongs to their dequantised values.")
    if not to.keep_optimizer:
        _, flags = formats_with(lambda format: format.keep_optimizer and not format.has_fixed_layout)
        raise InputError(f"Only {flags} writes it.")
    return to.keep_optimizer(source, request.writing)


def both_with_optimizer(a: Checkpoint, b: Checkpoint, request: Request) -> tuple[Checkpoint, Checkpoint, list[str]]:
    """The two with their state, if both have some, and a warning if it cannot be compared."""
    asked = request.optimizer
    states = []
    warnings = []
    if asked == "keep" or (not asked and a.optimizer and b.optimizer):
        if padding_rows.should_be_equal(a, b):
            a = padding_rows.with_padding(a)
            b = padding_rows.with_padding(b)
        for checkpoint in (a, b):
            try:
                states.append(optimizer.read_state(checkpoint))
            except InputError as error:
                warnings = [f"The optimizer state of {checkpoint.store.url} cannot be compared. {error}"]
                if asked:
                    raise InputError(f"{warnings[0]} To compare the weights alone, give --optimizer drop.") from error
    if request.from_master:
        a = optimizer.use_masters(a, _masters(a))
    if len(states) == 2:
        if _has_masters(states[0]) != _has_masters(states[1]):  # one's weights are its masters
            states = [crossing.with_masters(a, states[0]), crossing.with_masters(b, states[1])]
        a = optimizer.keep(a, states[0])
        b = optimizer.keep(b, states[1])
    return a, b, warnings


def _masters(source: Checkpoint) -> State:
    try:
        return optimizer.read_state(source)
    except InputError as error:
        raise InputError(
            f"--from-master needs the optimizer state of {source.store.url}. {error} "
            "Leave it out to use the model's own weights."
        ) from error
