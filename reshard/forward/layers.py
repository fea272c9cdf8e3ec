"""The passes of the layer-by-layer check: trace the reference, then replay each step from that trace."""

import itertools
import pickle
from collections.abc import Callable, Container
from pathlib import Path

import numpy as np

from reshard.dtypes import Values
from reshard.forward import compare
from reshard.forward.group import Call
from reshard.forward.records import PROJECTOR, Errors, Trace
from reshard.forward.session import Session


class Tape:
    """Each step's input and trace. They wait on disk, so that memory does not grow with the number of layers."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)

    def put(self, step: int, inputs: Values, trace: Trace) -> None:
        (self._folder / str(step)).write_bytes(pickle.dumps((inputs, trace)))

    def get(self, step: int) -> tuple[Values, Trace]:
        inputs, trace = pickle.loads((self._folder / str(step)).read_bytes())
        return inputs, trace


def trace(session: Session, ids: list[int], tape: Tape, shared: bool, progress: Callable[[int, int], None]) -> None:
    """Run the open side from end to end. With `shared`, any rank can take part in any layer."""
    inputs: Values = np.array(ids)
    steps = session.surveys[0].outline.steps
    moe = session.surveys[0].outline.moe_layers
    picks = None
    for done, step in enumerate(steps, 1):
        ranks = [rank for rank, survey in session.surveys.items() if step in survey.steps or (shared and step in moe)]
        given = Trace(ids=ids, picks=picks)
        first, *others = session.group.run({r: ("trace", (step, inputs, given, r == ranks[0])) for r in ranks}).values()
        for other in others:
            first.experts |= other.experts
        tape.put(step, inputs, first)
        inputs, picks = np.array(ids) if step == PROJECTOR else first.modules.get("residual", inputs), first.picks
        progress(done, len(steps))


def replay(
    session: Session, tape: Tape, steps: Container[int], jitter: bool, progress: Callable[[int, int], None]
) -> dict[int, Errors]:
    """Run these steps of the open side on the reference's inputs. Ranks that hold different steps work at once."""
    queues = [[step for step in survey.steps if step in steps] for survey in session.surveys.values()]
    total = len({step for queue in queues for step in queue})
    errors: dict[int, Errors] = {}
    for turn in itertools.zip_longest(*queues):
        busy = {rank: step for rank, step in zip(session.surveys, turn, strict=True) if step is not None}
        taped = {step: tape.get(step) for step in set(busy.values())}
        calls: dict[int, Call] = {rank: ("replay", (step, *taped[step], jitter)) for rank, step in busy.items()}
        answers = session.group.run(calls)
        for step in taped:
            errors[step] = compare.worst(answer for rank, answer in answers.items() if busy[rank] == step)
        progress(len(errors), total)
    return dict(sorted(errors.items()))
