"""What an edit is, and the edits that a job's flags ask for."""

import dataclasses
import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.formats.hf.engine_config import mended
from reshard.options.table import OPTIONS, OptionTable

# An edit works from headers alone, and leaves its argument as it was.
Edit = Callable[[Checkpoint], Checkpoint]
WEIGHTS = "weights"  # an average's entry in `Checkpoint.edits`
_OF_NO_ENGINE_KEY = {WEIGHTS, "vocab_size"}


@dataclasses.dataclass(frozen=True)
class FlagEdit:
    """An edit that the table of options names, with the value of its flag."""

    name: str
    function: Callable[[Checkpoint, Any], Checkpoint]
    value: Any

    def __call__(self, source: Checkpoint) -> Checkpoint:
        edited = self.function(source, self.value)
        model = edited.model._replace(unedited_arch=source.model.unedited_arch or source.model.arch)
        return dataclasses.replace(edited, model=model, edits=edited.edits | {self.name: self.value})


def flag_edits(table: OptionTable) -> tuple[Edit, ...]:
    """The edits whose flags are given, in the order of the table's rows."""
    edits: list[Edit] = []
    for name, option in OPTIONS.items():
        value = getattr(table, name)
        if option.edit and value:
            edits.append(FlagEdit(name, pkgutil.resolve_name(option.edit), value))
    return (*edits, _with_engine_keys)


def applied(checkpoint: Checkpoint, edits: Iterable[Edit]) -> Checkpoint:
    for edit in edits:
        checkpoint = edit(checkpoint)
    return checkpoint


def _with_engine_keys(checkpoint: Checkpoint) -> Checkpoint:
    """Bring the keys that engines read into line, so that a config that travels with Megatron's files is right too."""
    if checkpoint.edits.keys() <= _OF_NO_ENGINE_KEY:
        return checkpoint
    config, _ = mended(checkpoint.model)
    return dataclasses.replace(checkpoint, model=checkpoint.model._replace(config=config))
