"""The programs that load a Hugging Face checkpoint or a PEFT adapter, and what follows if one would fail on ours.

A writer uses a spelling that serves them all where there is one, or else that of --loader. It reports a Misload for
each that its output would still fail in.
"""

from collections.abc import Sequence
from typing import NamedTuple

from reshard.errors import InputError

TRANSFORMERS = "transformers"
VLLM = "vllm"
SGLANG = "sglang"
ENGINES = {TRANSFORMERS: "transformers", VLLM: "vLLM", SGLANG: "SGLang"}


class Misload(NamedTuple):
    engine: str
    silent: bool  # it gives no error, and computes another model
    sentence: str  # what it would do, and the flags that would work for it


def require_loadable(misloads: Sequence[Misload], loader: str | None) -> None:
    """Refuse an output that the engine of --loader cannot load."""
    sentences = [misload.sentence for misload in misloads if misload.engine == loader]
    if sentences:
        raise InputError(" ".join(dict.fromkeys(sentences)))


def undecided(misloads: Sequence[Misload], loader: str | None) -> str:
    """The refusal of an output that an engine would take for another model, unless the user has named theirs."""
    sentences = [misload.sentence for misload in misloads if misload.silent]
    if loader or not sentences:
        return ""
    return (
        f"{' '.join(dict.fromkeys(sentences))} "
        f"Say which program will load the output with --loader, one of: {', '.join(ENGINES)}."
    )


def warnings(misloads: Sequence[Misload], loader: str | None) -> list[str]:
    """An engine that stops with an error computes no wrong model, so a user who names none is only told of it."""
    if loader:
        return []
    return list(dict.fromkeys(misload.sentence for misload in misloads if not misload.silent))
