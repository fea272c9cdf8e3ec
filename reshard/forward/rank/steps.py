"""One rank's part in a step: as the reference, which leaves a trace, or as a side that is held against that."""

from typing import Any

import numpy as np
import torch

from reshard.forward.group import Label, Shelf
from reshard.forward.logits import LogitSums
from reshard.forward.rank import compare, tables
from reshard.forward.rank.runner import Runner
from reshard.forward.rank.tap import Tap
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import (
    EMBEDDING,
    FORCED,
    Carry,
    Errors,
    Given,
    ModelShape,
    Passes,
    Replayed,
    Slab,
    Trace,
    Traced,
    layer_of_step,
)

NO_STATE = Carry(np.zeros((0, 0), np.float32))  # what a first step takes


class Steps:
    """Runs a runner's steps. Every rank that takes part in a step must make the same passes through it."""

    def __init__(self, runner: Runner, shape: ModelShape, shelf: Shelf) -> None:
        self._runner = runner
        self._shape = shape
        self._shelf = shelf

    def trace(self, step: int, ids: list[int], inputs: Label | None, noisy: "Steps | None" = None) -> Traced:
        """Run a step as the reference. `noisy` then repeats a layer or a tower's step, to measure its noise."""
        if not self._computes(step):
            self._serve(step)
            if noisy:
                noisy._serve(step)
            return Traced(None, None, [])
        carry = self._state(inputs)
        tap = self._tap(ids, carry)
        slabs = []
        noise = None
        if step == EMBEDDING:
            slabs = self._trace_embedding(tap)
        elif step == self._shape.layers:
            slabs = self._trace_output(carry, tap)
        else:
            self._run(step, carry, tap)
            if noisy:
                noise = noisy._replay_layer(Given(step, ids, inputs, None, []), tap.seen, None, FORCED).errors
        if not self._speaks(step):
            return Traced(None, None, slabs)
        return Traced(self._shelf.put(tap.seen), self._shelf.put(_following(carry, tap)), slabs, noise)

    def replay(self, given: Given, carried: Label | None, passes: Passes) -> Replayed:
        """Run a step, and compare it with the reference's. `carried` is this side's own state."""
        if not self._computes(given.step):
            for is_made in (passes.forced, passes.carried):
                if is_made:
                    self._serve(given.step)
            return Replayed(Errors())
        reference = self._shelf.get(given.trace)
        if given.step == EMBEDDING:
            return self._replay_embedding(given, reference, carried, passes)
        if given.step == self._shape.layers:
            return self._replay_output(given, reference, carried, passes)
        return self._replay_layer(given, reference, carried, passes)

    def _replay_layer(self, given: Given, reference: Trace, carried: Label | None, passes: Passes) -> Replayed:
        step = given.step
        taps = []
        if passes.forced:
            carry = self._state(given.inputs)
            taps.append(self._tap(given.ids, carry, reference=reference, forced=True))
            self._run(step, carry, taps[-1])
        if passes.carried:
            carry = self._state(carried)
            taps.append(self._tap(given.ids, carry, reference=reference, steered=passes.steered))
            taps[-1].is_compared = not passes.forced
            self._run(step, carry, taps[-1])
        errors = compare.trace_errors(taps[0].seen, reference)
        if not passes.carried or not self._speaks(step):
            return Replayed(errors)
        own = taps[-1]
        sums = None
        if not self._shape.layers and step == self._shape.steps[-1]:  # a tower alone gives its last hidden states
            sums = LogitSums.of(own.seen.modules["residual"], reference.modules["residual"], 0)
        return Replayed(errors, self._shelf.put(_following(carry, own)), own.rerouted, sums)

    def _computes(self, step: int) -> bool:
        """Whether this rank runs the step itself. All share a table's slabs."""
        return step in (EMBEDDING, self._shape.layers) or self._runner.leads(step)

    def _speaks(self, step: int) -> bool:
        """Whether this rank's values are the ones that go on."""
        return self._runner.leads(step) and self._runner.peers.member == 0

    def _serve(self, step: int) -> None:
        if step > EMBEDDING:
            self._runner.serve(layer_of_step(step, self._shape.layers))

    def _state(self, label: Label | None) -> Carry:
        return NO_STATE if label is None else self._shelf.get(label)

    def _tap(self, ids: list[int], carry: Carry, **options: Any) -> Tap:
        tap = Tap(ids, carry.picks, jitter=self._runner.run.rounding is not None, **options)
        tap.features = carry.features
        tap.unwatched = self._runner.run.unwatched
        return tap

    def _hidden(self, carry: Carry, tap: Tap) -> Tensor:
        runner = self._runner
        hidden = torch.tensor(carry.hidden).to(runner.device)
        return tap.disturb((hidden * runner.residual_multiplier).to(runner.dtype))

    def _run(self, step: int, carry: Carry, tap: Tap) -> None:
        """One pass through a layer, or through a step of the tower."""
        runner = self._runner
        hidden = self._hidden(carry, tap)
        if step < EMBEDDING:
            runner.look(step, hidden, tap)
            return
        output = runner.layer(layer_of_step(step, self._shape.layers), hidden, tap)
        tap.record("residual", output.float() / runner.residual_multiplier)

    def _trace_embedding(self, tap: Tap) -> list[Slab]:
        embedding = tables.EmbeddingPass(self._runner, tap.ids)
        slabs = [tables.shelve(self._shelf, rows, sketches) for rows, sketches in embedding.sketches()]
        tap.record("residual", self._runner.with_image(embedding.hidden(), tap))
        return slabs

    def _replay_embedding(self, given: Given, reference: Trace, carried: Label | None, passes: Passes) -> Replayed:
        """It takes the ids, so one pass through the table serves as both. Only an image's features differ."""
        embedding = tables.EmbeddingPass(self._runner, given.ids)
        judge = tables.TableJudge("embedding", self._shelf, given.slabs)
        for rows, sketches in embedding.sketches():
            if rows.start < judge.rows:
                judge.compare(rows, sketches, judge.wanted(rows))
        judge.compare_lacking(self._runner.rows)
        text = embedding.hidden()
        tap = self._tap(given.ids, self._state(given.inputs))
        tap.record("residual", self._runner.with_image(text, tap))
        errors = compare.trace_errors(tap.seen, reference)
        judge.add_to(errors)
        if not passes.carried or not self._speaks(EMBEDDING):
            return Replayed(errors)
        carry = self._state(carried)
        own = self._tap(given.ids, carry)
        own.record("residual", self._runner.with_image(text, own))
        return Replayed(errors, self._shelf.put(_following(carry, own)))

    def _trace_output(self, carry: Carry, tap: Tap) -> list[Slab]:
        with self._runner.final_norm() as norm:
            normed = norm(self._hidden(carry, tap), tap)
        judged = tables.probing(len(normed))
        every = tables.logits(self._runner, self._shape.layers, normed, self._head_rows)
        return [tables.shelve(self._shelf, rows, logits, judged) for rows, logits in every]

    def _replay_output(self, given: Given, reference: Trace, carried: Label | None, passes: Passes) -> Replayed:
        """Some of the reference's tokens judge the head's rows, and the side's own give its logits."""
        shape = self._shape
        forced = self._state(given.inputs)
        own = self._state(carried)
        tap = self._tap(given.ids, forced, reference=reference, forced=True)
        judged = tables.probing(len(forced.hidden))
        with self._runner.final_norm() as norm:
            normed = [norm(self._hidden(forced, tap), tap)[judged]]
            if passes.carried:
                own_tap = self._tap(given.ids, own)
                normed.append(norm(self._hidden(own, own_tap), own_tap))
        probes = len(normed[0])
        judge = tables.TableJudge("score" if shape.labels else "output", self._shelf, given.slabs, judged)
        last_token = None
        compared_rows = min(self._head_rows, judge.rows)
        for rows, logits in tables.logits(self._runner, shape.layers, torch.cat(normed), compared_rows):
            want = judge.wanted(rows)
            judge.compare(rows, logits[:probes], want)
            if passes.carried:
                judge.add_logits(rows, logits[probes:], want, shape.labels or shape.vocabulary)
            if passes.carried and shape.labels:
                last_token = compare.last_scores(logits[probes:], want)
        judge.compare_lacking(self._head_rows)
        errors = compare.trace_errors(tap.seen, reference)
        judge.add_to(errors)
        following = self._shelf.put(own) if passes.carried and self._speaks(given.step) else None
        return Replayed(errors, following, sums=judge.sums, last_token=last_token)

    @property
    def _head_rows(self) -> int:
        return self._shape.labels or self._runner.rows


def _following(carry: Carry, tap: Tap) -> Carry:
    """The state after a step. One that gives no hidden states hands on those that it took."""
    return Carry(tap.seen.modules.get("residual", carry.hidden), tap.picks, tap.features)
