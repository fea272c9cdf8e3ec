"""How far one side's activations are from the reference's."""

import math
from typing import Any

import numpy as np

from reshard.dtypes import Values
from reshard.forward.modules import FUSABLE
from reshard.forward.records import UNCHOSEN, Errors, Prompt, Trace, Trial

# Each row of these comes from weights of its own, and one wrong row must not be averaged away.
VOCABULARY_MODULES = ("embedding", "output", "patch_embedding", "score", "token_routing")
TABLES = ("embedding", "output")
GROSS_ERROR = 0.3  # an expert that is this far off may be another one


def trace_errors(got: Trace, want: Trace) -> Errors:
    """The error of each module and each expert in one step."""
    errors = Errors()
    for name in (got.modules.keys() ^ want.modules.keys()) - FUSABLE:  # a fused norm leaves nothing to compare
        errors.modules[name] = 1.0
        errors.details[name] = f"Only the {'target' if name in got.modules else 'reference'} has this module."
    for name in got.modules.keys() & want.modules.keys():
        if name in VOCABULARY_MODULES:
            errors.modules[name], errors.details[name] = _worst_row(name, got.modules[name], want.modules[name])
        else:
            errors.modules[name] = _error(got.modules[name], want.modules[name])
    if got.trial and want.trial:
        errors.modules["routing"], errors.details["routing"] = _routing_error(got.trial, want.trial)
    for expert, values in got.experts.items():
        error = _error(values, want.experts[expert])
        errors.experts[expert] = error
        if error > GROSS_ERROR:
            nearest, twin = min((_error(values, other), number) for number, other in want.experts.items())
            if nearest < error / 4:
                errors.twins[expert] = twin
    return errors


def _worst_row(module: str, got: Values, want: Values) -> tuple[float, str]:
    """The largest error of any row, and a sentence on whose row that is."""
    if module in TABLES:  # a row that the target lacks is a row of zeros
        lacking = max(0, len(want) - len(got))
        got = np.pad(got[: len(want)], ((0, lacking), (0, 0)))
    errors = row_errors(got, want)
    row = errors.argmax()
    detail = f"The worst row is that of {'label' if module == 'score' else 'token'} {row}."
    if module in TABLES and errors[row] > 0 and not got[row].any():
        detail += " The reference has trained that row, and the target has lost it."
    return float(errors[row]), detail


def row_errors(got: Values, want: Values) -> Values:
    """Each row's error over its size. A row near zero is measured against the usual row, and NaN is infinitely far."""
    with np.errstate(all="ignore"):
        sizes = _norms(want)
        finite = sizes[np.isfinite(sizes)]
        usual = float(np.median(finite)) if finite.size else 0
        least = max(0.1 * usual, 1e-30)
        errors: Values = _norms(got - want) / np.maximum(sizes, least)
    return np.where(np.isfinite(errors), errors, np.inf)


def whole_errors(got: Values, want: Values, prompt: Prompt, classifier: bool) -> dict[str, Any]:
    """The figures for the whole model's output: over all tokens, and over the answer or at the last token."""
    errors = {"all": logit_errors(got, want), "answer": None, "last_token": None}
    if classifier:
        errors["last_token"] = last_scores(got, want)
    elif prompt.answer:
        image_tokens = len(want) - len(prompt.ids)  # they come before the answer
        predicting = slice(image_tokens + prompt.answer - 1, -1)  # the rows that predict the answer's tokens
        errors["answer"] = logit_errors(got[predicting], want[predicting])
    return errors


def logit_errors(got: Values, want: Values) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        gaps = np.abs(got - want)
        divergences = []
        for got_row, want_row in zip(got, want, strict=True):  # a row at a time, since this is in fp64
            log_q = _log_softmax(got_row)
            log_p = _log_softmax(want_row)
            divergences.append(np.exp(log_p) @ (log_p - log_q))
        return {
            "tokens": len(want),
            "mean_error": float(gaps.mean()),
            "max_error": float(gaps.max()),
            "relative_error": _error(got, want),
            "kl": float(np.maximum(np.mean(divergences), 0)),
            "top1": float(np.mean(got.argmax(-1) == want.argmax(-1))),
        }


def last_scores(got: Values, want: Values) -> dict[str, Any]:
    """A classifier's verdict. One score may be near zero, so its error is measured against all tokens' scores."""
    with np.errstate(all="ignore"):
        gap = np.abs(got[-1] - want[-1]).max()
        size = max(np.abs(want).max(), 1e-30)
        figures = {"max_error": float(gap), "relative_error": float(gap / size)}
    return {"reference": want[-1].tolist(), "target": got[-1].tolist(), **figures}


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


def _norms(rows: Values) -> Values:
    norms: Values = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return norms


def _error(got: Values, want: Values) -> float:
    """The root mean square of the rows' relative errors."""
    errors = row_errors(got, want)
    return math.hypot(*errors) / math.sqrt(len(errors))


def _log_softmax(row: Values) -> Values:
    shifted: Values = row.astype(np.float64) - row.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
