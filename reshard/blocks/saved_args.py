"""Typed access to the arguments that a Megatron checkpoint saved, which can hold anything."""

import ast
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

from reshard.errors import InputError

Fields = Iterator[tuple[str, Any]]  # of an Arch. One whose argument the saving job did not know is left out
MAX_LAYERS = 100_000
LETTERS = "layer_letters"  # ours: a hybrid pattern, by Hugging Face's layers
# Each name, and what other Megatron versions call it.
_SPELLINGS = {
    "num_layers": ("encoder_num_layers",),
    "norm_epsilon": ("layernorm_epsilon",),
    "tensor_model_parallel_size": ("model_parallel_size",),
}


class SavedArgs:
    """An argument that is absent or None reads as False, 0 or the empty string."""

    def __init__(self, args: Mapping[str, Any]) -> None:
        self._args = args

    def __contains__(self, name: str) -> bool:
        """Whether the saving job knew the argument. None then says that the feature was off."""
        return name in self._args or self.given(name)

    @property
    def letters(self) -> list[str]:
        """Of a hybrid model, those of each layer, such as "GE". Otherwise none."""
        return self.text(LETTERS).split()

    def raw(self, name: str) -> Any:
        values = (self._args.get(spelling) for spelling in (name, *_SPELLINGS.get(name, ())))
        return next((value for value in values if value is not None), None)

    def given(self, name: str) -> bool:
        return self.raw(name) is not None

    def flag(self, name: str) -> bool:
        return bool(self._typed(name, (bool, int), "true or false"))

    def text(self, name: str) -> str:
        return str(self._typed(name, (str,), "text") or "")

    def number(self, name: str) -> float:
        value = self._typed(name, (int, float), "a number") or 0
        if not 0 <= value < 1e30 or math.isnan(value):
            raise self.damaged(name, "a number of 0 or more")
        return float(value)

    def signed(self, name: str) -> float:
        value = self._typed(name, (int, float), "a number") or 0
        if not abs(value) < 1e30:
            raise self.damaged(name, "a finite number")
        return float(value)

    def integers(self, name: str) -> list[int]:
        values = self._typed(name, (list, tuple), "a list") or ()
        if any(type(value) is not int for value in values):
            raise self.damaged(name, "a list of whole numbers")
        return list(values)

    def lettered(self, letters: str) -> tuple[int, ...]:
        """The layers of a hybrid model that have any of these."""
        return tuple(layer for layer, held in enumerate(self.letters) if set(held) & set(letters))

    def count(self, name: str, limit: int = 2**40) -> int:
        value = self._typed(name, (int,), "a whole number") or 0
        if not 0 <= value <= limit:
            raise self.damaged(name, f"a whole number from 0 to {limit}")
        return int(value)

    def counts(self, **arguments: str) -> Fields:
        return ((field, self.count(name)) for field, name in arguments.items() if self.count(name))

    def numbers(self, **arguments: str) -> Fields:
        return ((field, self.number(name)) for field, name in arguments.items() if self.given(name))

    def flags(self, **arguments: str) -> Fields:
        return ((field, self.flag(name)) for field, name in arguments.items() if self.given(name))

    def pattern(self, name: str, layers: int) -> int | list[int] | None:
        """A period, or one mark for each layer. Some tools keep the command line's form, such as "[0]+[1]*3"."""
        value = self.raw(name)
        if isinstance(value, str):
            try:
                value = _evaluate(ast.parse(value.strip(), mode="eval").body)
            except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
                value = 0
        if value is None or (isinstance(value, int) and value > 0):
            return value
        if isinstance(value, list | tuple) and len(value) == layers and all(mark in (0, 1) for mark in value):
            return list(value)
        raise self.damaged(name, f"a period, or a list of {layers} ones and zeros")

    def damaged(self, name: str, wanted: str) -> InputError:
        return InputError(
            f"The checkpoint's saved {name} is {reprlib.repr(self.raw(name))}, but must be {wanted}. "
            "Copy the checkpoint again, or correct its saved arguments."
        )

    def unsupported(self, name: str, meaning: str) -> InputError:
        return InputError(
            f"The checkpoint was saved with {name}={reprlib.repr(self.raw(name))} ({meaning}). No family that reshard "
            "knows computes that, so a config given with --like would describe another model. Without --like it "
            "converts to Megatron's formats."
        )

    def _typed(self, name: str, types: tuple[type, ...], wanted: str) -> Any:
        value = self.raw(name)
        if value is not None and type(value) not in types:
            raise self.damaged(name, wanted)
        return value


def _evaluate(node: ast.expr) -> Any:
    """Sums and repeats of lists of whole numbers, and nothing else."""
    match node:
        case ast.Constant(value=int(value)) if value <= MAX_LAYERS:
            return value
        case ast.List(elts=items):
            return [int(_evaluate(item)) for item in items]
        case ast.BinOp(left=left, op=ast.Add() | ast.Mult() as op, right=right):
            a = _evaluate(left)
            b = _evaluate(right)
            sizes = [len(side) if isinstance(side, list) else side for side in (a, b)]
            if isinstance(op, ast.Add) and sum(sizes) <= MAX_LAYERS:
                return a + b
            if isinstance(op, ast.Mult) and math.prod(sizes) <= MAX_LAYERS:
                return a * b
    raise ValueError("not a layer pattern")
