"""Typed access to the arguments that a Megatron checkpoint saved, which can hold anything."""

import reprlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from reshard.errors import InputError
from reshard.layer_pattern import parse_pattern

Fields = Iterator[tuple[str, Any]]  # of an Arch. One whose argument the saving job did not know is left out
MAX_LAYERS = 100_000
LETTERS = "layer_letters"  # reshard's own name for a hybrid pattern, by Hugging Face's layers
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
    def layers(self) -> int:
        return self.count("num_layers", MAX_LAYERS)

    @property
    def letters(self) -> list[str]:
        """Of a hybrid model, those of each layer, such as "GE". Otherwise none."""
        return self.text(LETTERS).split()

    def lettered(self, wanted: str) -> tuple[int, ...]:
        """The layers of a hybrid model that have any of these letters."""
        return marked_layers(set(letters) & set(wanted) for letters in self.letters)

    def raw(self, name: str) -> Any:
        for spelling in (name, *_SPELLINGS.get(name, ())):
            value = self._args.get(spelling)
            if value is not None:
                return value
        return None

    def given(self, name: str) -> bool:
        return self.raw(name) is not None

    def flag(self, name: str) -> bool:
        return bool(self._typed(name, (bool, int), "true or false"))

    def text(self, name: str) -> str:
        return str(self._typed(name, (str,), "text") or "")

    def count(self, name: str, limit: int = 2**40) -> int:
        value = self._typed(name, (int,), "a whole number") or 0
        if not 0 <= value <= limit:
            raise self.damaged(name, f"a whole number from 0 to {limit}")
        return int(value)

    def number(self, name: str) -> float:
        value = self._typed(name, (int, float), "a number") or 0
        if not 0 <= value < 1e30:  # which NaN fails too
            raise self.damaged(name, "a number of 0 or more")
        return float(value)

    def signed(self, name: str) -> float:
        value = self._typed(name, (int, float), "a number") or 0
        if not abs(value) < 1e30:
            raise self.damaged(name, "a finite number")
        return float(value)

    def of_type(self, name: str, value_type: type) -> Any:
        readers: dict[type, Callable[[str], Any]] = {
            bool: self.flag,
            str: self.text,
            int: self.count,
            float: self.number,
        }
        return readers[value_type](name)

    def integers(self, name: str) -> list[int]:
        values = self._typed(name, (list, tuple), "a list") or ()
        if any(type(value) is not int for value in values):
            raise self.damaged(name, "a list of whole numbers")
        return list(values)

    def numbers(self, name: str) -> list[float]:
        values = self._typed(name, (list, tuple), "a list") or ()
        return [SavedArgs({name: value}).number(name) for value in values]

    def section(self, name: str) -> "SavedArgs":
        """The arguments that are nested under this one."""
        return SavedArgs(self._typed(name, (dict,), "a mapping") or {})

    def pattern(self, name: str, layers: int) -> int | list[int] | None:
        """A period, or one mark for each layer. Some tools keep the command line's form, such as "[0]+[1]*3"."""
        value = self.raw(name)
        if value is None:
            return None
        if isinstance(value, str):
            value = parse_pattern(value, MAX_LAYERS)
        if isinstance(value, int) and value > 0:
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


NO_ARGS = SavedArgs({})


def marked_layers(marks: Iterable[object]) -> tuple[int, ...]:
    """The numbers of the layers whose mark is set."""
    return tuple(layer for layer, mark in enumerate(marks) if mark)


def marks_of(chosen: tuple[int, ...], layers: int) -> list[int]:
    """A one for each chosen layer, and a zero for each other."""
    return [int(layer in chosen) for layer in range(layers)]
