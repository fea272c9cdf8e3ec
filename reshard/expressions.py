"""Regular expressions from a user or a checkpoint, matched in bounded time and memory.

Python's `re` can backtrack for years, and cannot be stopped. `regex` has the same syntax, and a timeout.
"""

import math
import re
import time
from collections.abc import Iterable
from typing import Any

from reshard.errors import InputError

MAX_EXPRESSIONS = 20_000
MAX_CHARACTERS = 1_000_000  # of all the expressions, with their repeats written out as `regex` does to compile them
MAX_SECONDS = 2  # of CPU, beyond the usual
_USUAL_SECONDS = 2e-5  # for one expression and one name, ten times over
_LEAST_REPEATS = re.compile(r"\{0*(\d{1,10})[,}]")
# The two libraries disagree on POSIX classes, on fuzzy matches and on spaces in the verbose mode.
_AMBIGUOUS = re.compile(r"\[:|\{[^{}]{0,40}[deis]|\(\?[a-zA-Z]{0,8}x")


class Expressions:
    """Several expressions, which share one limit on time."""

    def __init__(self, texts: Iterable[str], origin: str, form: str = "{}") -> None:
        """`origin` names them in a refusal. Each is matched at the start of a name, in its place in `form`."""
        self._texts = list(texts)
        self._origin = origin
        self._seconds_left: float = MAX_SECONDS
        if len(self._texts) > MAX_EXPRESSIONS:
            raise InputError(f"{origin} is past the limit of {MAX_EXPRESSIONS:,} expressions. Join or remove some.")
        characters = 0.0
        for text in self._texts:
            characters += _written_out(text)
            if characters > MAX_CHARACTERS:
                raise self._refusal(
                    text, f"passes the limit of {MAX_CHARACTERS:,} characters, with repeats written out"
                )
        self._compiled = [self._compile(text, form) for text in self._texts]

    def first(self, name: str) -> str | None:
        """The first expression that matches this name."""
        for text, compiled in zip(self._texts, self._compiled, strict=True):
            started = time.thread_time()
            try:
                found = compiled.match(name, timeout=MAX_SECONDS, concurrent=False)
            except (TimeoutError, MemoryError):
                raise self._too_slow(text) from None
            self._seconds_left += _USUAL_SECONDS - (time.thread_time() - started)
            if self._seconds_left < 0:
                raise self._too_slow(text)
            if found:
                return text
        return None

    def matches(self, name: str) -> bool:
        return self.first(name) is not None

    def _compile(self, text: str, form: str) -> Any:
        import regex  # most jobs have no expression

        if _AMBIGUOUS.search(text):
            raise self._refusal(text, "has a syntax that libraries read in different ways")
        try:
            re.compile(form.format(text))  # which is what the loaders use
            return regex.compile(form.format(text), cache_pattern=False)
        except (re.error, regex.error, OverflowError) as error:
            raise self._refusal(text, f"is no regular expression: {error}") from None
        except RecursionError:
            raise self._refusal(text, "nests its groups past the limit of Python's stack") from None

    def _too_slow(self, text: str) -> InputError:
        return self._refusal(text, f"backtracks so much that matching passes the limit of {MAX_SECONDS} seconds")

    def _refusal(self, text: str, problem: str) -> InputError:
        return InputError(f"The expression {text[:80]!r} of {self._origin} {problem}. Correct or simplify it.")


def _written_out(text: str) -> float:
    """The most characters that an expression can have, with each `x{n}` written n times."""
    return len(text) * math.prod(max(float(count), 1) for count in _LEAST_REPEATS.findall(text))
