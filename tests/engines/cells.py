"""Find one cell of the matrix: convert as a user would, without --loader and with it, and have a loader judge."""

import dataclasses
import functools
from pathlib import Path
from typing import NamedTuple

import torch

import reshard
from reshard.engines import ENGINES, TRANSFORMERS
from tests.engines import models, reference
from tests.engines.expected import CONTROL
from tests.engines.forms import ALWAYS, FORMS, QUANTISED, Row
from tests.engines.verdict import FAILS, LOADS, MATCHES, WRONG, Verdict

NO_CPU_KERNEL = "with arguments from the 'CPU' backend"  # a cut can reach another one before the twin's
REFUSED = "R"
WARNED = "w"  # it matches with --loader. Without, it is wrong and reshard warns
LETTERS = {MATCHES: "M", LOADS: "L", FAILS: "E", WRONG: "X"}  # in lower case, it takes --loader


class Found(NamedTuple):
    letter: str
    detail: str


class Output(NamedTuple):
    folder: Path | None
    words: str  # the refusal, or the warnings

    def is_same_as(self, other: "Output") -> bool:
        if not self.folder or not other.folder:
            return False
        return reference.fingerprint(self.folder) == reference.fingerprint(other.folder)


def _found(verdict: Verdict) -> Found:
    return Found(LETTERS[verdict.outcome], repr(verdict))


def judged(loader, row: str, folder: Path, right: Path | torch.Tensor | None, **options) -> Verdict:
    """Logits where transformers can give the right ones, and otherwise a strict load."""
    options = models.options(row, loader.name, folder) | options
    if right is not None and not row.endswith(models.CLASSIFIER):
        return loader.judge(folder, against=right, **options)
    options.pop("tolerance", None)
    return loader.load(folder, **options)


def parts_loaded(loader, row: str, folder: Path) -> Verdict:
    options = models.options(row, loader.name, folder)
    options.pop("tolerance", None)
    return loader.load_parts(folder, **options)


class Cell:
    def __init__(self, row: Row, form: str, scratch: Path) -> None:
        self.row = row
        self.form = form
        self.scratch = scratch
        self.export = FORMS[form](row)
        self._right: dict[str, Path | None] = {}

    def _convert(self, loader: str | None) -> Output:
        export = self.export
        folder = self.scratch / (loader or "default")
        options = ALWAYS.get(self.row.name, {}) | export.options
        try:
            result = reshard.convert(export.source, folder, export.to, loader=loader, verify="none", **options)
        except reshard.InputError as refusal:
            return Output(None, str(refusal))
        return Output(folder, " ".join(result.warnings))

    @functools.cached_property
    def default(self) -> Output:
        return self._convert(None)

    def _right_for(self, folder: Path) -> Path | torch.Tensor | None:
        right = self.export.right
        if isinstance(right, torch.Tensor):
            return right
        key = reference.fingerprint(right or folder)
        if key not in self._right:
            if right is None:
                right = self.scratch / f"plain-{key}"
                reshard.convert(folder, right, "hf", dtype="fp32", loader=TRANSFORMERS, verify="none")
            self._right[key] = models.for_transformers(right, self.scratch / f"renamed-{key}")
        return self._right[key]

    def _judge(self, loader, folder: Path, with_parts: bool) -> Verdict:
        """A forward may stop only where the twin's does, at a kernel that has no stand-in."""
        verdict = self._verdict(loader, folder, with_parts)
        if self.form == CONTROL or verdict.outcome != LOADS or not verdict.failure:
            return verdict
        if NO_CPU_KERNEL in verdict.failure or verdict.failure == self._control(loader).failure:
            return verdict
        return dataclasses.replace(verdict, loaded=False)

    def _control(self, loader) -> Verdict:
        twin = self.row.twin
        if loader.name not in self.row.controls:
            self.row.controls[loader.name] = judged(loader, self.row.name, twin, self._right_for(twin))
        return self.row.controls[loader.name]

    def _verdict(self, loader, folder: Path, with_parts: bool) -> Verdict:
        name = self.row.name
        if self.form == "parts":
            return parts_loaded(loader, name, folder)
        if self.form == "lora":
            return judged(loader, name, self.row.twin, self.export.right, lora=folder)
        verdict = judged(loader, name, folder, self._right_for(folder))
        if with_parts and self.form in QUANTISED and verdict.outcome in (MATCHES, LOADS):
            parts = parts_loaded(loader, name, folder)
            if parts.outcome != LOADS:
                return parts
        return verdict

    def _warned(self, loader, folder: Path, with_parts: bool) -> Found:
        found = _found(self._judge(loader, folder, with_parts))
        if found.letter == LETTERS[MATCHES]:
            return Found(WARNED, found.detail)
        return found

    def find(self, loader, with_parts: bool) -> Found:
        """`with_parts` says that this loader has a tower or a draft model for the family."""
        if self.form == CONTROL:
            return _found(self._judge(loader, self.row.twin, with_parts))
        named = self._convert(loader.name)
        if named.is_same_as(self.default):
            return _found(self._judge(loader, named.folder, with_parts))

        # The default is refused, or is not what this loader is given. If there is one, it must work or fail aloud.
        flag_needed = True
        if self.default.folder:
            verdict = self._judge(loader, self.default.folder, with_parts)
            flag_needed = verdict.outcome == FAILS
            if verdict.outcome == WRONG and ENGINES[loader.name] in self.default.words and named.folder:
                return self._warned(loader, named.folder, with_parts)
            if verdict.outcome == WRONG:
                return Found("X", f"Without --loader: {verdict}")
            if flag_needed and ENGINES[loader.name] not in self.default.words:
                return Found("X", f"Without --loader, and with no warning: {verdict}")
            if not flag_needed and not named.folder:
                return Found("X", f"The default is fine ({verdict}), yet: {named.words}")
        if not named.folder:
            return Found(REFUSED, named.words)
        found = _found(self._judge(loader, named.folder, with_parts))
        if flag_needed:
            return Found(found.letter.lower(), found.detail)
        return found
