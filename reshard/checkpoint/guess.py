"""The side file in which the choice of --family travels with a config, through every format."""

from typing import Any

from reshard.checkpoint.side_files import SideFiles
from reshard.containers.documents import json_bytes
from reshard.errors import InputError
from reshard.families.borrowed import ROPE_IN_PAIRS, SWITCHES
from reshard.families.family import Family, Guess
from reshard.families.registry import family_of

GUESS = "reshard_family.json"
_TYPES = Guess(str, str, str, dict, dict, dict, list)  # type: ignore[arg-type]


def as_file(guess: Guess) -> SideFiles:
    return SideFiles({GUESS: json_bytes(guess._asdict())})


def with_guess_of(files: SideFiles, like: SideFiles | None) -> SideFiles:
    """The files with the guess of --like or of --family, which then serves their own config too."""
    if like is None or GUESS not in like:
        return files
    return files | like.only([GUESS])


def family_in(files: SideFiles) -> Family:
    """The family of the config among these files: its own, or else the one that was guessed for it."""
    return family_of(files.config() or {}, _guess_in(files))


def _guess_in(files: SideFiles) -> Guess | None:
    document = files.document(GUESS)
    if document is None:
        return None
    if not _is_sound(document):
        raise InputError(f"{GUESS} is damaged, or reshard did not write it. Delete it, and give --family.")
    return Guess(**document)


def _is_sound(document: dict[str, Any]) -> bool:
    if {name: type(value) for name, value in document.items()} != _TYPES._asdict():
        return False
    known = (*SWITCHES, ROPE_IN_PAIRS)
    has_switches = all(name in known and type(value) is bool for name, value in document["switches"].items())
    return has_switches and all(isinstance(key, str) for key in (*document["keys"].values(), *document["judged"]))
