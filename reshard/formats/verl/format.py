"""The record of verl's format."""

from collections.abc import Collection

from reshard.containers.tracker import TRACKER
from reshard.formats.format import Format, TargetSigns
from reshard.formats.verl import folder, read, training, write
from reshard.formats.verl.rest_of_run import REST
from reshard.storage import Reader


def _saved_by_a_run(store: Reader, foreign: Collection[str], written: Collection[str]) -> list[str]:
    """The rank files of other steps than ours. Megatron's record speaks for the tracker."""
    written_folders = {path.partition("/")[0] for path in written}
    signs = []
    for path in foreign:
        step = path.partition("/")[0]
        name = path.rpartition("/")[2]
        if folder.is_step(step) and step not in written_folders and folder.MODEL_OF_RANK.fullmatch(name):
            signs.append(path)
    return signs


VERL = Format(
    folder.FORMAT,
    folder.TITLE,
    folder.detect,
    read.read,
    parallel=False,
    write=write.write,
    signs=TargetSigns(
        is_entry_file=lambda path: path.rpartition("/")[2] in (TRACKER, folder.SETTINGS),
        of_training=_saved_by_a_run,
        is_tracker=lambda path: path == TRACKER,
    ),
    keep_optimizer=lambda source, writing: [],
    adopt=training.adopt,
    holds_masters=False,
    rest=REST,
)
