"""What a job has found so far. It is the job's answer even if the engine then raises."""

from dataclasses import dataclass, field

SHARED = ("embed_tokens", "lm_head", "shared_head.head")  # a draft model takes these from the main one


@dataclass
class Findings:
    loaded: bool = False
    model: str = ""
    read: list[str] = field(default_factory=list)
    unread: list[str] = field(default_factory=list)
    unfilled: list[str] = field(default_factory=list)
    logits: list[list[float]] | None = None
    drafted: dict[str, list[list[float]]] = field(default_factory=dict)  # what parts of an MTP layer gave
    steps: list = field(default_factory=list)  # the result of each, or its exception as a string
    failure: str = ""
    trace: str = ""

    def add_draft(self, draft: "Findings") -> None:
        """A key is unread only if neither model reads it."""
        self.model += f" and {draft.model}"
        self.unread = _not_shared([key for key in self.unread if key not in draft.read])
        self.unfilled += _not_shared(draft.unfilled)


def _not_shared(names: list[str]) -> list[str]:
    return [name for name in names if not any(part in name for part in SHARED)]
