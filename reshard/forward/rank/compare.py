"""How far one side's activations are from the reference's."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from reshard.dtypes import Values
from reshard.forward.modules import FUSABLE
from reshard.forward.records import UNCHOSEN, Errors, Prompt, Trace, Trial

# Each row of these comes from weights of its own, and one wrong row must not be averaged away.
VOCABULARY_MODULES = ("embedding", "output", "patch_embedding", "score", "token_routing")


def trace_errors(got: Trace, want: Trace) -> Errors:
    errors = Errors()
    for name in (got.modules.keys() ^ want.modules.keys()) - FUSABLE:  # a fused norm leaves nothing to compare
        errors.modules[name] = 1.0
        errors.details[name] = f"Only the {'target' if name in got.modules else 'reference'} has this module."
    for name in got.modules.keys() & want.modules.keys():
        values = got.modules[name]
        wanted = want.modules[name]
        held = len(values)
        if name in ("embedding", "output"):  # a row that one side lacks is a row of zeros
            values = np.pad(values[: len(wanted)], ((0, max(0, len(wanted) - held)), (0, 0)))
        rows = row_errors(values, wanted)
        if name in VOCABULARY_MODULES:
            errors.modules[name] = float(rows.max())
            errors.details[name] = (
                f"The worst row is that of {'label' if name == 'score' else 'token'} {rows.argmax()}."
            )
            if name in ("embedding", "output") and not values[rows.argmax()].any() and rows.max() > 0:
                errors.details[name] += " The reference has trained that row, and the target has lost it."
        else:
            errors.modules[name] = _rms(rows)
    if got.trial and want.trial:
        errors.modules["routing"], errors.details["routing"] = _routing_error(got.trial, want.trial)
    for expert, values in got.experts.items():
        errors.experts[expert] = error = _rms(row_errors(values, want.experts[expert]))
        if error > 0.3:
            nearest, twin = min((_rms(row_errors(values, other)), number) for number, other in want.experts.items())
            if nearest < error / 4:
                errors.twins[expert] = twin
    return errors


def worst(parts: Iterable[Errors]) -> Errors:
    """The largest error of any rank. Ranks that hold copies of a weight each answer for their own."""
    merged = Errors()
    for part in parts:
        for name, error in part.modules.items():
            if error > merged.modules.get(name, -1):
                merged.modules[name], merged.details[name] = error, part.details.get(name, "")
        for expert, error in part.experts.items():
            merged.experts[expert] = max(error, merged.experts.get(expert, 0))
        merged.twins |= part.twins
    return merged


def row_errors(got: Values, want: Values) -> Values:
    """Each row's error over its size. A row near zero is measured against the usual row, and NaN is infinitely far."""
    with np.errstate(all="ignore"):
        sizes = _norms(want)
        finite = sizes[np.isfinite(sizes)]
        least = max(0.1 * float(np.median(finite)) if finite.size else 0, 1e-30)
        errors: Values = _norms(got - want) / np.maximum(sizes, least)
    return np.where(np.isfinite(errors), errors, np.inf)


def whole_errors(got: Values, want: Values, prompt: Prompt, classifier: bool) -> dict[str, Any]:
    start = None if classifier else prompt.answer
    start = start and start + len(want) - len(prompt.ids)  # an image's tokens come before the answer
    answer = slice(start - 1, -1) if start else None  # the rows that predict the answer's tokens
    return {
        "all": logit_errors(got, want),
        "answer": logit_errors(got[answer], want[answer]) if answer else None,
        "last_token": last_scores(got, want) if classifier else None,
    }


def logit_errors(got: Values, want: Values) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        gaps = np.abs(got - want)
        divergences = []
        for ours, theirs in zip(got, want, strict=True):  # a row at a time, since this is in fp64
            log_q = _log_softmax(ours)
            log_p = _log_softmax(theirs)
            divergences.append(np.exp(log_p) @ (log_p - log_q))
        return {
            "tokens": len(want),
            "mean_error": float(gaps.mean()),
            "max_error": float(gaps.max()),
            "relative_error": _rms(row_errors(got, want)),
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
    ours = got.weights[want.firm]
    theirs = want.weights[want.firm]
    moved = (ours == UNCHOSEN) != (theirs == UNCHOSEN)
    if moved.any():
        return 1.0, (
            f"Given the same router logits, {moved.any(1).sum()} of {len(moved)} rows with a clear margin choose "
            f"other experts; expert {moved.sum(0).argmax()} gains or loses the most."
        )
    error = row_errors(np.maximum(ours, 0), np.maximum(theirs, 0)).max(initial=0)
    return float(error), "The same experts are chosen, with other weights."


def _norms(rows: Values) -> Values:
    norms: Values = np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64))
    return norms


def _rms(values: Values) -> float:
    return math.hypot(*values) / math.sqrt(len(values))


def _log_softmax(row: Values) -> Values:
    shifted: Values = row.astype(np.float64) - row.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted
