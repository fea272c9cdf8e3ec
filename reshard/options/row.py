"""What a row of the table of options says."""

import dataclasses
import enum
from collections.abc import Collection
from typing import Any, NamedTuple

from reshard.options.values import Syntax


class Topic(enum.Enum):
    """The headings of --help, in order."""

    TARGET = "Target"
    LAYOUT = "Layout"
    SOURCE = "Source"
    EDITS = "Edits"
    DATA = "Data"
    CHECKS = "Checks"
    RUNNING = "Running"
    OUTPUT = "Output"


class Need(enum.Enum):
    """What a job must have for an option to apply. Each value ends the refusal of that option in any other job."""

    FORWARD = "is for the forward check. Add {level_flag} forward, or leave it out."
    B = "is for comparing two checkpoints, and there is only one. Leave it out, or give B."
    NODES = "describes a cluster to project for. Add --nodes."


class Option(NamedTuple):
    syntax: Syntax
    commands: Collection[str]  # those that take it
    topic: Topic | None  # None for a keyword that has no flag
    help: str
    default: Any = None  # as a user would give it
    choices: tuple[str, ...] = ()  # api/choices.py adds those that a registry lists
    aliases: tuple[str, ...] = ()  # other spellings of the flag
    formats: tuple[str, ...] = ()  # the targets that take it, if not all do
    needs: tuple[Need, ...] = ()
    required: bool = False
    edit: str = ""  # the function that makes it, from a checkpoint and the value, as "module:name"
    keyword: str = ""  # its name in a call: the field's, unless the row gives another

    @property
    def flag(self) -> str:
        """A keyword that takes a dict of options is a flag that takes one, and is repeated."""
        return "--" + self.keyword.replace("_options", "_option").replace("_", "-")

    def parse(self, given: object) -> Any:
        if given is None:
            return None
        return self.syntax.parse(given, self.flag)

    @property
    def default_value(self) -> Any:
        return self.parse(self.default)


def row(syntax: Syntax, commands: Collection[str], topic: Topic | None, help: str, **details: Any) -> Any:
    """Declare an option, as the field that holds its parsed value. `details` are further fields of Option."""
    option = Option(syntax, commands, topic, help, **details)
    metadata = {"option": option}
    if isinstance(option.default_value, dict):  # which a dataclass does not let its instances share
        return dataclasses.field(default_factory=dict, metadata=metadata)
    return dataclasses.field(default=option.default_value, metadata=metadata)


def rows(table: Any) -> dict[str, Option]:
    """The options that a dataclass declares, by the names of its fields."""
    options = {}
    for field in dataclasses.fields(table):
        option = field.metadata["option"]
        options[field.name] = option._replace(keyword=option.keyword or field.name)
    return options
