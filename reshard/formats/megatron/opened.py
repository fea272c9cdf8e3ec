"""The last step of both Megatron readers: from an identified model and its inventory to a checkpoint."""

from reshard.checkpoint.checkpoint import Checkpoint, Description, ReadOptions
from reshard.checkpoint.details import FormatDetails
from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.saved_run import SavedRun
from reshard.formats.megatron import builds
from reshard.formats.megatron.args.layout import read_layout
from reshard.formats.megatron.args.origin import is_untrained, origin
from reshard.formats.megatron.identify import Identified
from reshard.formats.megatron.keys import megatron_name
from reshard.formats.megatron.padding import unsaved_tokens
from reshard.formats.megatron.params import Params
from reshard.model import logical_tensors, weights
from reshard.storage import FileInfo, Reader


def opened(
    format: str,
    store: Reader,
    files: dict[str, FileInfo],
    identity: Identified,
    params: Params,
    inventory: Inventory,
    reading: ReadOptions,
    details: FormatDetails,
    vocab_rows: int,
) -> Checkpoint:
    """The checkpoint, once every key is in the inventory."""
    model = identity.model
    run = identity.run
    if model.family_name:
        model = _with_origin(model, store, params, run)
    shared = {name: weight.shares for name, weight in weights(model.arch).items() if weight.shares}
    absent = {*shared, *_omitted(params, inventory, reading)}
    tensors = inventory.tensors(
        {name: shape for name, shape in logical_tensors(model.arch).items() if name not in absent},
        model.family_name or "Megatron",
        lambda tensor: megatron_name(params, tensor),
        reading.tower,
        params.encodings(),
    )
    tensors |= {name: tensors[other] for name, other in shared.items()}
    if reading.drop_dummy_heads:
        inventory.drop_dummy_heads()
    return Checkpoint(
        format,
        store,
        files,
        model,
        tensors,
        inventory.dropped,
        identity.warnings,
        read_layout(run.args),
        iteration=identity.iteration,
        padding=inventory.padding,
        details=builds.with_build(details, model, params.build),
        saved_run=run._replace(args={**run.args, "padded_vocab_size": vocab_rows}),
    )


def _omitted(params: Params, inventory: Inventory, reading: ReadOptions) -> list[str]:
    """The tensors of the tower's modules that the loader does not build, if --fill-from is there to give them."""
    modules = tuple(f"vision.{module}." for module in params.build.omits)
    if reading.tower or any(name.startswith(modules) for name in inventory.names()):
        return []
    return [name for name in weights(params.arch) if name.startswith(modules)]


def _with_origin(model: Description, store: Reader, params: Params, run: SavedRun) -> Description:
    of_the_run = origin(model._replace(arch=params.arch), params.build, run)
    if is_untrained(of_the_run, run, store):
        of_the_run = of_the_run._replace(gaps=(), from_a_run=False)
    gaps = (*of_the_run.gaps, *unsaved_tokens(model, run.args))
    return model._replace(origin=of_the_run._replace(gaps=gaps))
