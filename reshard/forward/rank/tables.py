"""Run the embedding and the head, a slab of rows at a time. No rank holds a table, or all the logits."""

import statistics
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from reshard.dtypes import Values
from reshard.forward.group import Shelf
from reshard.forward.logits import LogitSums, usual_size
from reshard.forward.rank import compare
from reshard.forward.rank.runner import Runner
from reshard.forward.rank.tap import sketch
from reshard.forward.rank.tensors import Tensor, to_numpy
from reshard.forward.records import EMBEDDING, Errors, Slab

HEAD_PROBES = 32  # about so many tokens judge each row of the head


class EmbeddingPass:
    """The embedding on one rank: a sketch of each of its rows, and on the way the prompt's own."""

    def __init__(self, runner: Runner, ids: list[int]) -> None:
        self._runner = runner
        self._prompt = torch.tensor(ids, device=runner.device)
        self._found: list[tuple[Tensor, Tensor]] = []  # positions in the prompt, and their hidden states

    def sketches(self) -> Iterator[tuple[range, Values]]:
        """Each slab's rows that are to be compared, and a column for each."""
        runner = self._runner
        for slab in runner.slabs(EMBEDDING):
            with runner.embedding(slab) as embed:
                rows = _below(slab, runner.rows)
                if not rows:
                    continue
                # Learned positions follow the ids, so that a run of ids goes through all of them.
                ids = torch.arange(rows.start, rows.stop, device=runner.device)
                yield rows, to_numpy(sketch(embed(ids, ids)) / runner.residual_multiplier).T
                (positions,) = torch.where((self._prompt >= rows.start) & (self._prompt < rows.stop))
                if len(positions):
                    self._found.append((positions, embed(self._prompt[positions], positions)))

    def hidden(self) -> Tensor:
        """The prompt's hidden states, once every rank has been through its slabs."""
        runner = self._runner
        width = max((states.shape[1] for _, states in self._found), default=0)
        hidden = torch.zeros(len(self._prompt), runner.peers.largest(width, runner.device), device=runner.device)
        for positions, states in self._found:
            hidden[positions] = states.float()
        return runner.peers.total(hidden) / runner.residual_multiplier


def logits(runner: Runner, step: int, normed: Tensor, count: int) -> Iterator[tuple[range, Values]]:
    """Each of this rank's slabs of the head, without the rows from `count` on, and its logits."""
    for slab in runner.slabs(step):
        with runner.head(slab) as head:
            if rows := _below(slab, count):
                yield rows, to_numpy(head(normed)[:, : len(rows)])


def probing(tokens: int) -> slice:
    """The tokens that judge the head's rows."""
    return slice(None, None, max(1, tokens // HEAD_PROBES))


def shelve(shelf: Shelf, rows: range, columns: Values, judged: slice = slice(None)) -> Slab:
    """Leave what the reference computed from a slab for the other side."""
    return Slab(rows, shelf.put(columns), usual_size(compare.norms(columns[judged].T)))


class TableJudge:
    """Holds what one rank computes from its slabs against the reference's, which may be cut elsewhere."""

    def __init__(self, module: str, shelf: Shelf, slabs: Sequence[Slab], judged: slice = slice(None)) -> None:
        """`judged` picks, from each of the reference's columns, the values that are compared."""
        self._module = module
        self._shelf = shelf
        self._slabs = list({slab.rows: slab for slab in slabs}.values())  # TP ranks each hold a classifier's head
        self._judged = judged
        self._usual = statistics.median(slab.usual for slab in self._slabs)
        self._worst = (0.0, "")
        self.rows = self._slabs[-1].rows.stop
        self.sums: LogitSums | None = None

    def wanted(self, rows: range) -> Values:
        """The reference's columns for those of these rows that it has."""
        parts = []
        for slab in self._slabs:
            first = max(rows.start, slab.rows.start) - slab.rows.start
            last = min(rows.stop, slab.rows.stop) - slab.rows.start
            if first < last:
                parts.append(self._shelf.get(slab.values)[:, first:last])
        return np.concatenate(parts, 1)

    def compare(self, rows: range, got: Values, want: Values) -> None:
        """Note the worst of these rows. Each comes from weights of its own, and must not be averaged away."""
        got = got[:, : want.shape[1]].T
        errors = compare.row_errors(got, want[self._judged].T, self._usual)
        row = int(errors.argmax())
        if errors[row] <= self._worst[0]:
            return
        detail = f"The worst row is that of {'label' if self._module == 'score' else 'token'} {rows[row]}."
        if self._module != "score" and not got[row].any():
            detail += " The reference has trained that row, and the target has lost it."
        self._worst = (float(errors[row]), detail)

    def compare_lacking(self, count: int) -> None:
        """Take the reference's rows from `count` on, which this side lacks, for rows of zeros."""
        if rows := range(count, self.rows):
            want = self.wanted(rows)
            self.compare(rows, np.zeros_like(want[self._judged]), want)

    def add_logits(self, rows: range, got: Values, want: Values, vocabulary: int) -> None:
        """Add a slab of the side's own logits to the sums."""
        if count := len(_below(rows, vocabulary)):
            sums = LogitSums.of(got[:, :count], want[:, :count], rows.start)
            self.sums = self.sums.merged(sums) if self.sums else sums

    def add_to(self, errors: Errors) -> None:
        errors.modules[self._module], errors.details[self._module] = self._worst


def _below(rows: range, count: int) -> range:
    return range(rows.start, min(rows.stop, count))
