"""An adapter's tensors, as the parameters of transformers' model that PEFT changes."""

from collections.abc import Mapping
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Description, LoneAdapter
from reshard.checkpoint.tensors import LogicalTensor
from reshard.config import ModelConfig
from reshard.errors import InputError, some
from reshard.families.registry import BUILT_IN
from reshard.formats.hf.entry import Entry
from reshard.formats.peft.in_memory import SHOWN, parameters
from reshard.formats.peft.read import ROOT
from reshard.formats.peft.spelling import Adapted, PeftArray, Spelling, factors, module_of
from reshard.ops.lora import Lora

_TURNED = ("llama4", "llama4_text")  # their experts are transposed in memory, and do not tell PEFT so


class ChangedParameters(NamedTuple):
    adapted: dict[str, Adapted]  # those that have factors, by their keys
    whole: list[PeftArray]  # those that are saved as they are
    saved_modules: list[str]  # PEFT's modules_to_save

    def arrays(self, spelling: Spelling) -> list[PeftArray]:
        return [*self.whole, *factors(self.adapted, spelling)]


def changed_parameters(adapter: LoneAdapter) -> ChangedParameters:
    """Refuses an adapter that PEFT has no way to hold."""
    _require_known_names(adapter.base)
    entries = list(parameters(adapter.base))
    with_factors = []
    replaced = []
    for entry in entries:
        tensors = [adapter.tensors[name] for name in entry.tensors if name in adapter.tensors]
        if any(tensor.updates for tensor in tensors):
            with_factors.append(entry)
        if any(tensor.overlay for tensor in tensors):
            replaced.append(entry)
    unnamed = [entry.first_tensor for entry in (*with_factors, *replaced) if not entry.key]
    if unnamed:
        raise InputError(
            f"transformers joins or splits {some(unnamed)} as it loads, so PEFT has no name for what this adapter "
            "changes. Merge it, with --to hf."
        )
    adapted = {entry.key: _adapted(entry, adapter) for entry in with_factors}
    whole = [_whole(entry, adapted) for entry in replaced]
    return ChangedParameters(adapted, whole, _saved_modules(entries, replaced, adapted))


def _require_known_names(model: Description) -> None:
    """A tower can be joined to any language model, and that one's names must be known too."""
    model_type = model.family.model_type
    language = ModelConfig(model.config).language.get("model_type", model_type)
    renamed = {family.model_type for family in BUILT_IN if family.in_memory.renames}
    if model_type not in SHOWN or (language != model_type and language in renamed):
        raise InputError(
            f"reshard does not know which names PEFT looks for in this {model_type}. Merge the adapter, with --to hf."
        )


def _adapted(entry: Entry, adapter: LoneAdapter) -> Adapted:
    if entry.is_stacked and adapter.base.family.model_type in _TURNED:
        raise InputError(
            f"PEFT turns the factors of {entry.key} another way than reshard writes. Merge it, with --to hf."
        )
    names = entry.tensors
    if names[0].endswith(".mamba.out"):  # transformers' kernels read that weight past any wrapper
        raise InputError(f"PEFT loads no factors for {entry.key}, which is a Mamba layer's. Merge it, with --to hf.")
    loras = {_lora(adapter.tensors.get(name)) for name in names}
    lora = loras.pop()
    if loras or lora is None:
        raise InputError(
            f"transformers holds {some(names)} in one array, and PEFT adapts all of that with one rank, which this "
            "adapter does not. Merge it, with --to hf."
        )
    return Adapted(entry, lora.rank, lora.scale, _shares_a(entry, adapter.tensors))


def _lora(tensor: LogicalTensor | None) -> Lora | None:
    if tensor is None or not tensor.updates:
        return None
    (update,) = tensor.updates
    assert isinstance(update.formula, Lora)
    return update.formula


def _shares_a(entry: Entry, tensors: Mapping[str, LogicalTensor]) -> bool:
    """Whether the parts of each member were one layer in training. Otherwise their ranks lie side by side."""
    for names in entry.members:
        layouts = set()
        for name in names:
            a, _ = tensors[name].updates[0].operands
            layouts.add(repr(a.tensor.main.layout))
        if len(layouts) > 1:
            return False
    return True


def _whole(entry: Entry, adapted: dict[str, Adapted]) -> PeftArray:
    """A tensor that is saved as it is. In a module with factors, it lies inside one wrapper for each pair of those."""
    module, _, leaf = entry.key.rpartition(".")
    wrappers = "".join(".base_layer" for key in adapted if module_of(key) == module)
    return PeftArray(f"{ROOT}{module}{wrappers}.{leaf}", entry.stored_shape, entry.all_pieces())


def _saved_modules(entries: list[Entry], replaced: list[Entry], adapted: dict[str, Adapted]) -> list[str]:
    """PEFT's modules_to_save must be there in full, and have no factors. It loads any other tensor into the base."""
    modules = dict.fromkeys(module_of(entry.key) for entry in replaced)
    saved = {entry.key for entry in replaced} - adapted.keys()
    for entry in entries:
        module = module_of(entry.key)
        if entry.key not in saved:
            modules.pop(module, None)
        while parent := module_of(module):
            modules.pop(parent, None)
            module = parent
    return list(modules)
