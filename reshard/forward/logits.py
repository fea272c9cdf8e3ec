"""The figures for the whole model's logits, from sums over slabs of the vocabulary. Nobody holds all the logits."""

from typing import Any, NamedTuple

import numpy as np

from reshard.dtypes import Values


class Best(NamedTuple):
    """The largest logit of each token so far, and whose it is."""

    logit: Values
    row: Values

    def merged(self, other: "Best") -> "Best":
        # A tie goes to the lower row, so that the order of the slabs does not matter.
        is_tie = (other.logit == self.logit) & (other.row < self.row)
        wins = (other.logit > self.logit) | is_tie
        return Best(np.where(wins, other.logit, self.logit), np.where(wins, other.row, self.row))


class LogitSums(NamedTuple):
    """Sums over some rows of the vocabulary. Each array has a value for each token."""

    rows: int
    absolute_gap: Values
    largest_gap: Values
    squared_gap: Values
    squared_want: Values
    log_sum_want: Values  # the logarithm of the softmax's denominator
    log_sum_got: Values
    expected_gap: Values  # of `want - got`, under the reference's softmax over these rows
    best_want: Best
    best_got: Best

    @classmethod
    def of(cls, got: Values, want: Values, first_row: int) -> "LogitSums":
        """The sums for a slab of both sides' logits, which have a row for each token."""
        with np.errstate(all="ignore"):
            gaps = want - got
            sizes = np.abs(gaps)
            best_want = _best(want, first_row)
            best_got = _best(got, first_row)
            shares = _exponentials(want, best_want)
            total = shares.sum(1)
            return cls(
                rows=want.shape[1],
                absolute_gap=sizes.sum(1).astype(np.float64),
                largest_gap=sizes.max(1),
                squared_gap=np.vecdot(gaps, gaps).astype(np.float64),
                squared_want=np.vecdot(want, want).astype(np.float64),
                log_sum_want=best_want.logit + np.log(total),
                log_sum_got=best_got.logit + np.log(_exponentials(got, best_got).sum(1)),
                expected_gap=np.vecdot(shares, gaps) / total,
                best_want=best_want,
                best_got=best_got,
            )

    def merged(self, other: "LogitSums") -> "LogitSums":
        with np.errstate(all="ignore"):
            log_sum_want = np.logaddexp(self.log_sum_want, other.log_sum_want)
            expected_gap = self.expected_gap * np.exp(self.log_sum_want - log_sum_want)
            expected_gap += other.expected_gap * np.exp(other.log_sum_want - log_sum_want)
            return LogitSums(
                rows=self.rows + other.rows,
                absolute_gap=self.absolute_gap + other.absolute_gap,
                largest_gap=np.maximum(self.largest_gap, other.largest_gap),
                squared_gap=self.squared_gap + other.squared_gap,
                squared_want=self.squared_want + other.squared_want,
                log_sum_want=log_sum_want,
                log_sum_got=np.logaddexp(self.log_sum_got, other.log_sum_got),
                expected_gap=expected_gap,
                best_want=self.best_want.merged(other.best_want),
                best_got=self.best_got.merged(other.best_got),
            )

    @property
    def tokens(self) -> int:
        return len(self.absolute_gap)

    def figures(self, tokens: slice = slice(None)) -> dict[str, Any]:
        """The errors over these tokens, once every row is in the sums."""
        with np.errstate(all="ignore"):
            sizes = np.sqrt(self.squared_want[tokens])
            errors = relative(np.sqrt(self.squared_gap[tokens]), sizes, usual_size(sizes))
            divergences = self.expected_gap - self.log_sum_want + self.log_sum_got
            agrees = self.best_got.row == self.best_want.row
            return {
                "tokens": len(sizes),
                "mean_error": float(self.absolute_gap[tokens].mean() / self.rows),
                "max_error": float(self.largest_gap[tokens].max()),
                "relative_error": root_mean_square(errors),
                "kl": float(np.maximum(divergences[tokens].mean(), 0)),
                "top1": float(agrees[tokens].mean()),
            }


def usual_size(sizes: Values) -> float:
    finite = sizes[np.isfinite(sizes)]
    return float(np.median(finite)) if finite.size else 0


def relative(gaps: Values, sizes: Values, usual: float) -> Values:
    """Each gap over its size. A size near zero gives way to a tenth of the usual one, and NaN is infinitely far."""
    with np.errstate(all="ignore"):
        errors = gaps / np.maximum(sizes, max(0.1 * usual, 1e-30))
    return np.where(np.isfinite(errors), errors, np.inf)


def root_mean_square(errors: Values) -> float:
    return float(np.hypot.reduce(errors) / np.sqrt(len(errors)))


def _best(logits: Values, first_row: int) -> Best:
    rows = logits.argmax(1)
    return Best(logits[np.arange(len(logits)), rows].astype(np.float64), rows + first_row)


def _exponentials(logits: Values, best: Best) -> Values:
    """In fp64, since the divergence of a right conversion is far below what fp32 resolves."""
    shifted: Values = logits - best.logit[:, None]
    return np.exp(shifted, out=shifted)
