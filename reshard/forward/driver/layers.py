"""The passes of the layer-by-layer check: trace the reference, then replay each step from that trace.

Traces stay on the group's shelf. The driver holds only their labels.
"""

import itertools
from collections.abc import Callable, Container, Iterable
from typing import NamedTuple

from reshard.forward.driver.session import Session
from reshard.forward.group import Call, Label
from reshard.forward.records import Errors

OnStep = Callable[[int, int], None]  # is told how many steps are done, and of how many


class TracedStep(NamedTuple):
    inputs: Label | None  # the first step takes the prompt
    parts: list[Label]  # each rank's part of the trace


Tape = dict[int, TracedStep]


def trace(session: Session, ids: list[int], any_rank: bool, progress: OnStep) -> Tape:
    """Run the open side from end to end, on its first team. With `any_rank`, all share each layer's experts."""
    shape = session.survey.shape
    team = {rank: survey for rank, survey in session.surveys.items() if rank < session.run.ranks}
    tape = Tape()
    inputs = None
    for done, step in enumerate(shape.steps, 1):
        if any_rank and step in shape.moe_layers:
            ranks = list(team)
        else:
            ranks = [rank for rank, survey in team.items() if step in survey.steps]
        leader = ranks[0]
        answers = session.group.run({rank: ("trace", (step, ids, inputs, rank == leader)) for rank in ranks})
        tape[step] = TracedStep(inputs, [part for part, _ in answers.values()])
        _, inputs = answers[leader]
        progress(done, len(shape.steps))
    return tape


def replay(session: Session, tape: Tape, steps: Container[int], jitter: bool, progress: OnStep) -> dict[int, Errors]:
    """Run these steps of the open side on the reference's inputs. Stages and teams work at once, on different steps."""
    queues = _queues(session, steps)
    total = len(set(itertools.chain(*queues.values())))
    errors: dict[int, Errors] = {}
    for turn in itertools.zip_longest(*queues.values()):
        step_of = {rank: step for rank, step in zip(queues, turn, strict=True) if step is not None}
        calls: dict[int, Call] = {}
        for rank, step in step_of.items():
            calls[rank] = ("replay", (step, tape[step].inputs, tape[step].parts, jitter))
        answers = session.group.run(calls)
        for step in set(step_of.values()):
            errors[step] = _worst(answer for rank, answer in answers.items() if step_of[rank] == step)
        progress(len(errors), total)
    return dict(sorted(errors.items()))


def _queues(session: Session, steps: Container[int]) -> dict[int, list[int]]:
    """By rank, the steps that it replays. The teams take a stage's steps in turn."""
    queues = {}
    for rank, survey in session.surveys.items():
        team = rank // session.run.ranks
        of_stage = [step for step in survey.steps if step in steps]
        queues[rank] = of_stage[team :: session.run.teams]
    return queues


def _worst(parts: Iterable[Errors]) -> Errors:
    """The largest error of any rank. Ranks that hold copies of a weight each answer for their own."""
    merged = Errors()
    for part in parts:
        for name, error in part.modules.items():
            if error > merged.modules.get(name, -1):
                merged.modules[name] = error
                merged.details[name] = part.details.get(name, "")
        for expert, error in part.experts.items():
            merged.experts[expert] = max(error, merged.experts.get(expert, 0))
        merged.twins |= part.twins
    return merged
