"""What a judge found."""

from dataclasses import dataclass

MATCHES = "matches"  # a strict load, and transformers' logits
LOADS = "loads"  # a strict load; no logits were asked for, or the forward needs a kernel that has no stand-in
WRONG = "wrong"  # the engine gives no error, but a key is unread, a parameter is unfilled, or the logits differ
FAILS = "fails"  # the engine stops with an error as it loads


@dataclass(frozen=True)
class Verdict:
    loaded: bool
    model: str = ""  # the class that the engine chose
    unread: tuple[str, ...] = ()  # keys of the checkpoint
    unfilled: tuple[str, ...] = ()  # parameters of the engine's model
    error: float | None = None  # of the logits, relative to their norm
    tolerance: float = 0.0
    failure: str = ""  # the exception that stopped the load or the forward
    trace: str = ""

    @property
    def outcome(self) -> str:
        if not self.loaded:
            return FAILS
        if self.unread or self.unfilled:
            return WRONG
        if self.error is None:
            return LOADS
        if self.error <= self.tolerance:  # never so for NaN
            return MATCHES
        return WRONG

    def __repr__(self) -> str:
        lines = [f"{self.model or 'The model'}: {self.outcome}"]
        if self.unread:
            lines.append(f"{len(self.unread)} unread: {', '.join(self.unread[:6])}")
        if self.unfilled:
            lines.append(f"{len(self.unfilled)} unfilled: {', '.join(self.unfilled[:6])}")
        if self.error is not None:
            lines.append(f"error {self.error:.1e}")
        if self.failure:
            lines.append(self.failure)
        return "; ".join(lines)
