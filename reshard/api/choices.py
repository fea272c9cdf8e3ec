"""What an option can be, with the choices that the table leaves to the registries of formats and quantisations."""

from reshard.encodings.registry import LIKE
from reshard.encodings.registry import WRITABLE as QUANTISATIONS
from reshard.errors import InputError
from reshard.formats.registry import FORMATS, WRITABLE
from reshard.options.table import OPTIONS

_REGISTERED = {"to": tuple(WRITABLE), "dtype": (*QUANTISATIONS, LIKE)}
_TORCH_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def choices(name: str) -> tuple[str, ...]:
    """Empty for an option that takes any value of its syntax."""
    return OPTIONS[name].choices + _REGISTERED.get(name, ())


def chosen(name: str, given: object) -> str:
    """The choice that the user means, in whichever case, with hyphens or underscores, or by an alias."""
    word = _plain(str(given))
    word = _TORCH_DTYPES.get(word, word)
    for format in FORMATS.values():
        if word in format.aliases:
            word = format.name
    for choice in choices(name):
        if _plain(choice) == word:
            return choice
    raise InputError(f"{OPTIONS[name].flag} is {given!r}. Choose from {', '.join(choices(name))}.")


def _plain(word: str) -> str:
    return word.strip().lower().replace("_", "-")
