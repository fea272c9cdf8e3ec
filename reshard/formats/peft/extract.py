"""--to peft: a source's adapter by itself, as PEFT 0.22 saves one for the Hugging Face base."""

import dataclasses
import functools
import math
import re
from typing import Any, NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint, Description, Limit
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.target import Contents, Extent, FileSection, OutFile, Target, WriteOptions
from reshard.checkpoint.tensors import LORA_A, MTP_DROPPED, Inventory
from reshard.config import ModelConfig
from reshard.containers import safetensors
from reshard.containers.documents import json_bytes
from reshard.edits.lora import ADAPTER
from reshard.engines import ENGINES
from reshard.errors import InputError, some
from reshard.families.family import NO_FAMILY
from reshard.formats.format import Format
from reshard.formats.hf.keys import Entry
from reshard.formats.peft import serving
from reshard.formats.peft.in_memory import RENAMES, parameters
from reshard.formats.peft.read import CONFIG, ROOT, WEIGHTS
from reshard.formats.peft.spelling import Adapted, PeftArray, Spelling, factors, module_of, settings
from reshard.layout import Layout
from reshard.model import Arch, Keyed
from reshard.ops.lora import Lora
from reshard.storage import Reader

FORMAT = "peft"
_TURNED = ("llama4", "llama4_text")  # their experts are transposed in memory, and do not tell PEFT so
_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)  # owner/name


class _Extracted(NamedTuple):
    base: Description
    adapter: dict[str, Adapted]
    whole: list[PeftArray]
    saved_modules: list[str]
    from_peft: bool

    def arrays(self, spelling: Spelling) -> list[PeftArray]:
        return [*self.whole, *factors(self.adapter, spelling)]


def extract(source: Checkpoint) -> tuple[Checkpoint, Format]:
    overlay = source.overlays.get(ADAPTER)
    arch = source.model.arch
    if overlay is None or len(source.overlays) > 1 or source.edits:
        raise InputError(
            f"--to {FORMAT} writes an adapter as it is. Give its base and --adapter, and no flag that edits them."
        )
    loras = {name: update for name, (update, *_) in source.updates.items() if isinstance(update, Lora)}
    _require_known_names(source.model)
    held = list(parameters(source.model))
    changed = [entry for entry in held if any(name in loras for names in entry.members for name in names)]
    whole = [entry for entry in held if any(name in overlay.tensors for names in entry.members for name in names)]
    if unnamed := [entry.members[0][0] for entry in (*changed, *whole) if not entry.key]:
        raise InputError(
            f"transformers joins or splits {some(unnamed)} as it loads, so PEFT has no name for what this adapter "
            "changes. Merge it, with --to hf."
        )
    adapter = {entry.key: _adapted(entry, loras, source) for entry in changed}
    saved = [_whole(entry, adapter) for entry in whole]
    extracted = _Extracted(source.model, adapter, saved, _saved_modules(held, whole, adapter), CONFIG in overlay.files)
    arrays = extracted.arrays(Spelling())  # every spelling holds the same tensors
    names = dict.fromkeys(piece.tensor for array in arrays for piece in array.pieces if piece.tensor)
    keyed = tuple(Keyed(name, source.tensors[name].shape, verbatim=False) for name in names)
    files = source.model.side_files.from_side(ADAPTER)
    plain = Limit(["keep", "bf16", "fp16", "fp32"], "PEFT loads an adapter in a plain float type. Use another --dtype.")
    model = Description(NO_FAMILY, Arch(0, 0, 0, 0, 0, 0, 0, 0, keyed=keyed), {}, files, dtypes=plain)
    mtp = [name for name in loras if re.match(r"layers\.", name) and int(name.split(".")[1]) >= arch.layers]
    made = dataclasses.replace(
        source,
        model=model,
        tensors={name: source.tensors[name] for name in names},
        encodings={name: kind for name, kind in source.encodings.items() if name in names},
        optimizer=None,
        dtype=None,
        updates={},
        replicas=[],
        dropped={MTP_DROPPED: mtp} if mtp else {},
        warnings=[],
        unrunnable="an adapter is no model by itself",
    )
    write = functools.partial(_write, extracted)
    reopen = functools.partial(_reopen, extracted, made)
    return made, dataclasses.replace(PEFT, write=write, reopen=reopen)


def _require_known_names(model: Description) -> None:
    """A tower can be joined to any language model, and that one's names must be known too."""
    model_type = model.family.model_type
    language = ModelConfig(model.config).language.get("model_type", model_type)
    if model_type not in RENAMES or (language != model_type and RENAMES.get(language)):
        raise InputError(
            f"Nothing has shown which names PEFT looks for in this {model_type}. Merge the adapter, with --to hf."
        )


def _whole(entry: Entry, adapted: dict[str, Adapted]) -> PeftArray:
    """A tensor that is saved as it is. In a module with factors, it lies inside one wrapper for each pair of those."""
    module, _, leaf = entry.key.rpartition(".")
    wrappers = ".base_layer" * sum(module_of(key) == module for key in adapted)
    pieces = [piece for n in range(len(entry.members)) for piece in entry.pieces(n, n * entry.member_size)]
    return PeftArray(f"{ROOT}{module}{wrappers}.{leaf}", entry.stored_shape, pieces)


def _saved_modules(held: list[Entry], whole: list[Entry], adapted: dict[str, Adapted]) -> list[str]:
    """PEFT's modules_to_save must be there in full, and have no factors. It loads any other tensor into the base."""
    modules = dict.fromkeys(module_of(entry.key) for entry in whole)
    saved = {entry.key for entry in whole} - adapted.keys()
    for entry in held:
        above = module_of(entry.key)
        if entry.key not in saved:
            modules.pop(above, None)
        while above := module_of(above):
            modules.pop(above, None)
    return list(modules)


def _adapted(entry: Entry, loras: dict[str, Lora], source: Checkpoint) -> Adapted:
    if len(entry.stored_shape) == 3 and source.model.family.model_type in _TURNED:
        raise InputError(
            f"PEFT turns the factors of {entry.key} another way than reshard writes. Merge it, with --to hf."
        )
    names = [name for names in entry.members for name in names]
    if len({loras.get(name) for name in names}) > 1:
        raise InputError(
            f"transformers holds {some(names)} in one array, and PEFT adapts all of that with one rank, which this "
            "adapter does not. Merge it, with --to hf."
        )
    lora = loras[names[0]]
    return Adapted(entry, lora.rank, lora.scale, _shares_a(entry, source))


def _shares_a(entry: Entry, source: Checkpoint) -> bool:
    """Whether the parts of each member were one layer in training. Otherwise their ranks lie side by side."""
    return all(len({repr(source.tensors[name + LORA_A].layout) for name in names}) == 1 for names in entry.members)


def _config(
    base: Description, adapter: dict[str, Adapted], spelling: Spelling, saved_modules: list[str]
) -> dict[str, Any]:
    task = "CAUSAL_LM"
    if base.arch.labels:
        task = "TOKEN_CLS" if base.arch.head_bias else "SEQ_CLS"
    return {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": _hub_id(base),
        **settings(adapter, spelling),
        "modules_to_save": saved_modules or None,
        "inference_mode": True,
    }


def _hub_id(base: Description) -> str | None:
    """Adapters are uploaded, so a base that is named by a folder or a URL goes unnamed."""
    name = base.config.get("_name_or_path")
    if isinstance(name, str) and _HUB_ID.fullmatch(name):
        return name
    return None


def _write(extracted: _Extracted, contents: Contents, writing: WriteOptions) -> Target:
    if writing.layout != Layout():
        raise InputError("A PEFT adapter has no parallel layout. Leave out --tp, --pp, --ep and the like.")
    base, adapter, whole, saved_modules, from_peft = extracted
    spelling = serving.spelling_for(base, writing.loader)
    made = [(one, contents.array(*one)) for one in extracted.arrays(spelling)]
    made.sort(key=lambda pair: -pair[1].size // math.prod(pair[0].shape))  # the widest type first, to stay aligned
    header = safetensors.header_bytes(((one.key, array.dtype, one.shape) for one, array in made), {"format": "pt"})
    blocks: list[Extent] = [header, *(array for _, array in made)]
    files = [OutFile(WEIGHTS[0], [FileSection(WEIGHTS[0], blocks)])]
    config = _config(base, adapter, spelling, saved_modules)
    return Target(
        files,
        contents.model.side_files.with_config({}),
        {CONFIG: json_bytes(config)},
        warnings=serving.advice(adapter, writing.loader),
        misloads=serving.misloads(base, adapter, [one.key for one in whole], writing.loader, from_peft),
    )


def _reopen(extracted: _Extracted, source: Checkpoint, store: Reader) -> Checkpoint:
    files = store.files()
    inventory = Inventory(store.url)
    stored = safetensors.read_header(store, WEIGHTS[0], files[WEIGHTS[0]]).arrays if WEIGHTS[0] in files else {}
    spellings = [serving.spelling_for(extracted.base, loader) for loader in (None, *ENGINES)]
    arrays = {one.key: one for spelling in spellings for one in extracted.arrays(spelling)}
    for key, shape, pieces in (one for one in arrays.values() if one.key in stored):
        inventory.check_shape(key, stored[key].shape, shape)
        inventory.add(key, stored[key], pieces)
    tensors = inventory.tensors({name: tensor.shape for name, tensor in source.tensors.items()}, FORMAT, str)
    return Checkpoint(FORMAT, store, files, source.model._replace(side_files=SideFiles()), tensors)


def _only_as_an_adapter(*arguments: object) -> Any:
    raise AssertionError("nothing detects it, and `extract` gives it a writer")


PEFT = Format(
    FORMAT,
    "PEFT",
    lambda files: False,
    _only_as_an_adapter,
    CONFIG.__eq__,
    parallel=False,
    write=_only_as_an_adapter,
    loaders=tuple(ENGINES),
    extract=extract,
)
