"""What a Megatron run computed that the model's config does not say."""

from collections.abc import Iterator, Mapping
from typing import Any

from reshard import gap_names
from reshard.blocks.megatron import When, block_gaps
from reshard.blocks.saved_args import SavedArgs
from reshard.checkpoint.checkpoint import Description, Origin
from reshard.checkpoint.record import record_of
from reshard.checkpoint.saved_run import SavedRun
from reshard.containers.unpickle import fields
from reshard.formats.megatron.args import gaps, mup
from reshard.formats.megatron.args import read as saved
from reshard.formats.megatron.args.conflicts import conflicts
from reshard.formats.megatron.args.run_config import RUN_CONFIG
from reshard.formats.megatron.args.unmapped import unmapped
from reshard.gaps import Gap
from reshard.loaders import Build
from reshard.storage import Reader

Args = Mapping[str, Any]
TRAINED = "reshard_trained"


def origin(model: Description, build: Build, run: SavedRun) -> Origin:
    """The run's unknown settings, its factors, and how its model differs from that of the config."""
    unknown = tuple(dict.fromkeys((*unmapped(run.args), *unmapped(run.run_config_args))))
    if not model.arch.layers:
        return Origin(unknown)
    differences = (
        Gap(name, f"The run that saved these weights did not compute the model of their config. {sentence}")
        for name, sentence in _differences(model, build, run)
    )
    return Origin(unknown, tuple(differences), factors=mup.beyond_config(model.arch, run.args), from_a_run=True)


def is_untrained(of_the_run: Origin, run: SavedRun, weights: Reader) -> bool:
    """Whether reshard brought these weights from another framework, so that they are still their config's model."""
    args = run.args
    written_by_reshard = args.get("no_save_rng") is True and run.has_architecture
    if not written_by_reshard or "seq_length" in args or TRAINED in args:  # a run's length is carried along
        return False
    if not of_the_run.gaps:  # then it matters too little to read a large record for
        return True
    # Before version 3 there was no mark, and only the record shows that the source was a run.
    record = record_of(weights)
    from_megatron = str(fields(record.get("source")).get("format")).startswith("megatron")
    return not (from_megatron and record.get("format_version") in (1, 2))


def trained_mark(of_the_run: Origin, args: Args) -> dict[str, bool]:
    """The mark for the args that reshard saves, where the run's own do not show that there was a run."""
    return {TRAINED: True} if of_the_run.gaps and "seq_length" not in args else {}


def _differences(model: Description, build: Build, run: SavedRun) -> Iterator[tuple[gap_names.Name, str]]:
    """The name and the sentence of each gap between the run's model and its config's."""
    args = run.args
    run_config = run.run_config_args
    arch = model.arch
    yield from dict.fromkeys(block_gaps(arch, When.SAVED_RUN, run=SavedArgs(args)))
    if model.family.in_core:
        yield from gaps.computed_differently(arch, build)
    else:
        yield from gaps.in_every_family(arch, build)
    if model.family.in_core and run.has_architecture:  # ms-swift 4 saves none, and builds the model from its config
        yield from mup.unapplied(arch, SavedArgs({**run_config, **args}))
        for gap in block_gaps(arch, When.COMMAND_LINE):
            if gap.name not in args and gap.name not in run_config:  # or a script has set it in code
                yield gap
        if not saved.is_as_transformers(SavedArgs(args)):
            yield from gaps.rope_gaps(arch)
    for phrase in conflicts(arch, run_config):
        yield gap_names.RUN_CONFIG, f"By {RUN_CONFIG}, {phrase}."
    if run_config and not mup.same(mup.beyond_config(arch, run_config), mup.beyond_config(arch, args)):
        yield gap_names.RUN_CONFIG, f"{RUN_CONFIG} has other muP settings than the saved arguments."
