"""What a job has found so far. It is the job's answer even if the engine then raises."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    loaded: bool = False
    model: str = ""
    unread: list[str] = field(default_factory=list)
    unfilled: list[str] = field(default_factory=list)
    logits: list[list[float]] | None = None
    failure: str = ""
    trace: str = ""
