"""--to peft: a source's adapter, without its base."""

import dataclasses
from collections.abc import Mapping

from reshard.checkpoint.checkpoint import ADAPTER, Checkpoint, Description, Factors, Limit, LoneAdapter
from reshard.checkpoint.inventory import MTP_DROPPED
from reshard.checkpoint.tensors import LogicalTensor
from reshard.errors import InputError
from reshard.families.family import NO_FAMILY
from reshard.formats.peft.parameters import changed_parameters
from reshard.formats.peft.read import CONFIG, FORMAT
from reshard.formats.peft.spelling import Spelling
from reshard.model import Arch, Keyed
from reshard.pieces import PADDING

_PLAIN = Limit(["keep", "bf16", "fp16", "fp32"], "PEFT loads an adapter in a plain float type. Use another --dtype.")


def adapter_alone(source: Checkpoint) -> Checkpoint:
    """The checkpoint whose tensors are the adapter's factors, and the weights that it saves whole."""
    _require_only_an_adapter(source)
    changed = {name: tensor for name, tensor in source.tensors.items() if tensor.updates or tensor.overlay}
    adapter = LoneAdapter(source.model, changed, from_peft=CONFIG in source.overlays[ADAPTER].files)
    tensors = _written_tensors(adapter, source)
    keyed = tuple(Keyed(name, tensor.main.shape, verbatim=False) for name, tensor in tensors.items())
    arch = Arch(layers=0, hidden=0, heads=0, kv_heads=0, head_dim=0, ffn=0, vocab=0, max_positions=0, keyed=keyed)
    side_files = source.model.side_files.from_side(ADAPTER)
    return dataclasses.replace(
        source,
        model=Description(NO_FAMILY, arch, {}, side_files, dtypes=_PLAIN, adapter=adapter),
        tensors=tensors,
        padding=(),
        optimizer=None,
        dtype=None,
        dropped=_dropped(changed, source.model.arch),
        warnings=[],
        unrunnable="an adapter is no model by itself",
    )


def _require_only_an_adapter(source: Checkpoint) -> None:
    if source.model.origin.factors != Factors():
        raise InputError("The run's factors would have to be folded into the base too. Merge the adapter instead.")
    if source.overlays.keys() != {ADAPTER} or source.edits:
        raise InputError(
            f"--to {FORMAT} writes an adapter as it is. Give its base and --adapter, and no flag that edits them."
        )


def _written_tensors(adapter: LoneAdapter, source: Checkpoint) -> dict[str, LogicalTensor]:
    """Each as it is stored, and in the order of PEFT's arrays. Every spelling holds the same ones."""
    tensors = {}
    for array in changed_parameters(adapter).arrays(Spelling()):
        for piece in array.pieces:
            if piece.tensor != PADDING:
                owner = source.owner(piece.tensor)
                tensors[piece.tensor] = owner.tensor._replace(updates=())
    return tensors


def _dropped(changed: Mapping[str, LogicalTensor], arch: Arch) -> dict[str, list[str]]:
    """transformers builds no MTP layers, so PEFT has no place for their factors."""
    prefixes = tuple(f"layers.{number}." for number in range(arch.layers, len(arch.stack)))
    names = [name for name, tensor in changed.items() if tensor.updates and name.startswith(prefixes)]
    return {MTP_DROPPED: names} if names else {}
