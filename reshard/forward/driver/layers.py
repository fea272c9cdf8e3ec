"""The passes of the layer-by-layer check: trace the reference, then replay each step from that trace.

Traces stay on the group's shelf. The driver holds only their labels.
"""

import itertools
from collections.abc import Callable, Container

from reshard.forward.driver.session import Session
from reshard.forward.group import Call, Label
from reshard.forward.rank import compare
from reshard.forward.records import Errors

Tape = dict[int, tuple[Label | None, list[Label]]]  # by step: its input, and each rank's part of its trace


def trace(session: Session, ids: list[int], shared: bool, progress: Callable[[int, int], None]) -> Tape:
    """Run the open side from end to end. With `shared`, any rank can take part in any layer."""
    outline = session.surveys[0].outline
    tape = Tape()
    inputs = None
    team = [(rank, survey.steps) for rank, survey in session.surveys.items() if rank < session.run.ranks]
    for done, step in enumerate(outline.steps, 1):
        ranks = [rank for rank, steps in team if step in steps or (shared and step in outline.moe_layers)]
        parts = session.group.run({rank: ("trace", (step, ids, inputs, rank == ranks[0])) for rank in ranks})
        tape[step] = (inputs, [part for part, _ in parts.values()])
        inputs = parts[ranks[0]][1]
        progress(done, len(outline.steps))
    return tape


def replay(
    session: Session, tape: Tape, steps: Container[int], jitter: bool, progress: Callable[[int, int], None]
) -> dict[int, Errors]:
    """Run these steps of the open side on the reference's inputs. Stages and teams work at once, on different steps."""
    run = session.run
    queues = [
        [step for step in survey.steps if step in steps][rank // run.ranks :: run.teams]
        for rank, survey in session.surveys.items()
    ]
    total = len({step for queue in queues for step in queue})
    errors: dict[int, Errors] = {}
    for turn in itertools.zip_longest(*queues):
        busy = {rank: step for rank, step in zip(session.surveys, turn, strict=True) if step is not None}
        calls: dict[int, Call] = {rank: ("replay", (step, *tape[step], jitter)) for rank, step in busy.items()}
        answers = session.group.run(calls)
        for step in set(busy.values()):
            errors[step] = compare.worst(answer for rank, answer in answers.items() if busy[rank] == step)
        progress(len(errors), total)
    return dict(sorted(errors.items()))
