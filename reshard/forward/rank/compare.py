"""How far one side's activations are from the reference's."""

from typing import Any

import numpy as np

from reshard.dtypes import Values
from reshard.forward.logits import relative, root_mean_square, usual_size
from reshard.forward.modules import FUSABLE
from reshard.forward.modules.kinds import FAR, REACH
from reshard.forward.records import UNCHOSEN, Errors, FarRows, Trace, Trial

# Each row of these comes from weights of its own, and one wrong row must not be averaged away.
BY_ROW = ("patch_embedding", "token_routing")
# Compressed attention has one of these for each group of tokens, and only transformers for a last that is not full.
BY_GROUP = "indexer_key"
FAR_LEEWAY = 4  # a far row may be off by this many times what two ulps in its angles do
GROSS_ERROR = 0.3  # an expert that is this far off may be another one


def trace_errors(got: Trace, want: Trace) -> Errors:
    """The error of each module and each expert in one step."""
    errors = Errors()
    for name in (got.modules.keys() ^ want.modules.keys()) - FUSABLE:  # a fused norm leaves nothing to compare
        errors.modules[name] = 1.0
        errors.details[name] = f"Only the {'target' if name in got.modules else 'reference'} has this module."
    for name in got.modules.keys() & want.modules.keys():
        if name in BY_ROW:
            errors.modules[name], errors.details[name] = _worst_row(got.modules[name], want.modules[name])
        elif name == BY_GROUP:
            groups = min(len(got.modules[name]), len(want.modules[name]))
            errors.modules[name] = _error(got.modules[name][:groups], want.modules[name][:groups])
        else:
            errors.modules[name] = _error(got.modules[name], want.modules[name])
    if got.trial and want.trial:
        errors.modules["routing"], errors.details["routing"] = _routing_error(got.trial, want.trial)
    if got.far and want.far:
        errors.modules[FAR], errors.details[FAR] = _far_error(got.far, want.far)
    if got.reach and want.reach:
        errors.modules[REACH], errors.details[REACH] = _reach_error(got.reach, want.reach)
    for expert, values in got.experts.items():
        error = _error(values, want.experts[expert])
        errors.experts[expert] = error
        if error > GROSS_ERROR:
            nearest, twin = min((_error(values, other), number) for number, other in want.experts.items())
            if nearest < error / 4:
                errors.twins[expert] = twin
    return errors


def _worst_row(got: Values, want: Values) -> tuple[float, str]:
    """The largest error of any row, and a sentence on whose row that is."""
    errors = row_errors(got, want)
    row = errors.argmax()
    return float(errors[row]), f"The worst row is that of token {row}."


def row_errors(got: Values, want: Values, usual: float | None = None) -> Values:
    """Each row's error over its size. `usual` is the size of the usual row, where these are not all."""
    with np.errstate(all="ignore"):
        sizes = norms(want)
        return relative(norms(got - want), sizes, usual_size(sizes) if usual is None else usual)


def last_scores(got: Values, want: Values) -> dict[str, Any]:
    """A classifier's verdict. One score may be near zero, so its error is measured against all tokens' scores."""
    with np.errstate(all="ignore"):
        gap = np.abs(got[-1] - want[-1]).max()
        size = max(np.abs(want).max(), 1e-30)
        figures = {"max_error": float(gap), "relative_error": float(gap / size)}
    return {"reference": want[-1].tolist(), "target": got[-1].tolist(), **figures}


def _far_error(got: FarRows, want: FarRows) -> tuple[float, str]:
    """What is left of the rows' errors beyond what rounding their angles explains, and a sentence on where."""
    assert want.shrunk is not None
    # A row's own figure may be small by chance, so none is allowed less than a nearer one.
    rounding = np.maximum.accumulate(row_errors(want.shrunk, want.values))
    errors = row_errors(got.values, want.values)
    beyond = np.where(np.isfinite(errors), errors - FAR_LEEWAY * rounding, np.inf).clip(min=0)
    detail = f"It is largest at position {want.positions[beyond.argmax()]:,}: compare the RoPE scalings."
    return root_mean_square(beyond), detail


def _reach_error(got: dict[int, int], want: dict[int, int]) -> tuple[float, str]:
    """Whether any token attends to more tokens than in the reference, or fewer, and a sentence on the first."""
    for position, count in want.items():
        if got[position] != count:
            return 1.0, (
                f"The token at position {position:,} attends to {count:,} tokens in the reference, and to "
                f"{got[position]:,} in the target."
            )
    return 0.0, ""


def _routing_error(got: Trial, want: Trial) -> tuple[float, str]:
    """How far apart the routers' choices are where those hang on no near tie, and a sentence on that."""
    got_weights = got.weights[want.firm]
    want_weights = want.weights[want.firm]
    moved = (got_weights == UNCHOSEN) != (want_weights == UNCHOSEN)
    if moved.any():
        return 1.0, (
            f"Given the same router logits, {moved.any(1).sum()} of {len(moved)} rows with a clear margin choose "
            f"other experts; expert {moved.sum(0).argmax()} gains or loses the most."
        )
    error = row_errors(np.maximum(got_weights, 0), np.maximum(want_weights, 0)).max(initial=0)
    return float(error), "The same experts are chosen, with other weights."


def norms(rows: Values) -> Values:
    lengths: Values = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return lengths


def _error(got: Values, want: Values) -> float:
    return root_mean_square(row_errors(got, want))
