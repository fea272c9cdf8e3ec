"""--to peft: a source's adapter by itself, as PEFT 0.22 saves one for the Hugging Face base."""

import dataclasses
import functools
import math
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from reshard.containers import safetensors
from reshard.containers.documents import json_bytes
from reshard.containers.unpickle import fields
from reshard.engines import ENGINES
from reshard.errors import InputError, some
from reshard.families.family import NO_FAMILY
from reshard.formats.adapters.attach import ADAPTER
from reshard.formats.adapters.in_memory import LAST_OF_EXPERTS, RENAMES, parameters
from reshard.formats.adapters.peft import CONFIG, ROOT, WEIGHTS
from reshard.formats.checkpoint import Checkpoint, Description, Limit
from reshard.formats.format import Format
from reshard.formats.hf.entries import Entry
from reshard.formats.side_files import SideFiles
from reshard.formats.stored import LORA_A, LORA_B, MTP_DROPPED, Inventory
from reshard.formats.target import Block, Contents, OutFile, Section, Target, WriteOptions
from reshard.layout import Layout
from reshard.model import Arch, Keyed
from reshard.ops.lora import Lora
from reshard.pieces import PADDING, Box, Piece, Shape
from reshard.storage import Store

FORMAT = "peft"
_TURNED = ("llama4", "llama4_text")  # their experts are transposed in memory, and do not tell PEFT so
_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)  # owner/name


class Saved(NamedTuple):
    key: str
    shape: Shape
    pieces: list[Piece]


def extract(source: Checkpoint) -> tuple[Checkpoint, Format]:
    overlay, arch = source.overlays.get(ADAPTER), source.model.arch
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
    adapted = {entry.key: entry for entry in changed}
    arrays = [_whole(entry, adapted) for entry in whole]
    settings = {}
    for key, entry in adapted.items():
        if len(entry.stored_shape) == 3 and source.model.family.model_type in _TURNED:
            raise InputError(
                f"PEFT turns the factors of {key} another way than reshard writes. Merge it, with --to hf."
            )
        lora, shared = _lora(entry, loras), _shares_a(entry, source)
        rank = lora.rank * (1 if shared else len(entry.members[0]))
        wrapper = _module(key)
        outermost = f"{wrapper}.{LAST_OF_EXPERTS}"
        if len(entry.stored_shape) == 3 and key != outermost and outermost in adapted:
            wrapper += ".base_layer"
        arrays += _factors(entry, ROOT + wrapper, lora.rank, rank)
        settings[key] = rank, round(lora.scale * rank, 9)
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
    config = _config(source, adapted, settings, _saved_modules(held, whole, adapted))
    write, reopen = functools.partial(_write, arrays, config), functools.partial(_reopen, arrays, made)
    return made, dataclasses.replace(PEFT, write=write, reopen=reopen)


def _require_known_names(model: Description) -> None:
    """A tower can be joined to any language model, and that one's names must be known too."""
    model_type = model.family.model_type
    language = fields(model.config.get("text_config")).get("model_type", model_type)
    if model_type not in RENAMES or (language != model_type and RENAMES.get(language)):
        raise InputError(
            f"Nothing has shown which names PEFT looks for in this {model_type}. Merge the adapter, with --to hf."
        )


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _whole(entry: Entry, adapted: dict[str, Entry]) -> Saved:
    """A tensor that is saved as it is. In a module with factors, it lies inside one wrapper for each pair of those."""
    module, _, leaf = entry.key.rpartition(".")
    wrappers = ".base_layer" * sum(_module(key) == module for key in adapted)
    pieces = [piece for n in range(len(entry.members)) for piece in entry.pieces(n, n * entry.member_size)]
    return Saved(f"{ROOT}{module}{wrappers}.{leaf}", entry.stored_shape, pieces)


def _saved_modules(held: list[Entry], whole: list[Entry], adapted: dict[str, Entry]) -> list[str]:
    """PEFT's modules_to_save must be there in full, and have no factors. It loads any other tensor into the base."""
    modules = dict.fromkeys(_module(entry.key) for entry in whole)
    saved = {entry.key for entry in whole} - adapted.keys()
    for entry in held:
        above = _module(entry.key)
        if entry.key not in saved:
            modules.pop(above, None)
        while above := _module(above):
            modules.pop(above, None)
    return list(modules)


def _lora(entry: Entry, loras: dict[str, Lora]) -> Lora:
    names = [name for names in entry.members for name in names]
    if len({loras.get(name) for name in names}) > 1:
        raise InputError(
            f"transformers holds {some(names)} in one array, and PEFT adapts all of that with one rank, which this "
            "adapter does not. Merge it, with --to hf."
        )
    return loras[names[0]]


def _shares_a(entry: Entry, source: Checkpoint) -> bool:
    """Whether the parts of each member were one layer in training. Otherwise their ranks lie side by side."""
    return all(len({repr(source.tensors[name + LORA_A].layout) for name in names}) == 1 for names in entry.members)


def _factors(entry: Entry, module: str, own: int, rank: int) -> Iterator[Saved]:
    """lora_A is [experts, rank, inputs] and lora_B [outputs, rank, experts]. An embedding's are their transposes."""
    count, parts, (rows, columns) = len(entry.members), len(entry.members[0]), entry.shape
    if entry.members == [("embed",)]:
        yield Saved(
            f"{module}.lora_embedding_A", (rank, rows), [Piece("embed" + LORA_B, Box.whole(rows, rank), 0, 1, rows)]
        )
        yield Saved(
            f"{module}.lora_embedding_B",
            (columns, rank),
            [Piece("embed" + LORA_A, Box.whole(rank, columns), 0, 1, rank)],
        )
        return
    a, b, line = [], [], rank * count
    apart, step = (1, parts) if entry.fused and entry.fused.interleaved else (rows, 1)
    for expert, names in enumerate(entry.members):
        for part, name in enumerate(names):
            if (first := part * own) < rank:
                a.append(Piece(name + LORA_A, Box.whole(own, columns), (expert * rank + first) * columns, columns, 1))
            for at in range(0, rank, own):
                offset, tensor = (
                    part * apart * line + at * count + expert,
                    name + LORA_B if at == first % rank else PADDING,
                )
                b.append(Piece(tensor, Box.whole(rows, own), offset, step * line, count))
    yield Saved(f"{module}.lora_A.weight", (line, columns), a)
    yield Saved(f"{module}.lora_B.weight", (rows * parts, line), b)


def _config(
    source: Checkpoint, adapted: dict[str, Entry], settings: dict[str, tuple[int, float]], saved: list[str]
) -> dict[str, Any]:
    # A router and fused experts are no linear layers, so PEFT takes them as parameters.
    bare = [key for key, e in adapted.items() if len(e.stored_shape) == 3 or e.members[0][0].endswith(".router")]
    names = {key: key if key in bare else key.removesuffix(".weight") for key in adapted}
    rank, alpha = Counter(settings.values()).most_common(1)[0][0] if settings else (8, 8)
    odd = {re.escape(names[key]): pair for key, pair in settings.items() if pair != (rank, alpha)}
    return {
        "peft_type": "LORA",
        "task_type": ("TOKEN_CLS" if source.model.arch.head_bias else "SEQ_CLS")
        if source.model.arch.labels
        else "CAUSAL_LM",
        "base_model_name_or_path": _hub_id(source.model),
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {name: pair[0] for name, pair in odd.items()},
        "alpha_pattern": {name: pair[1] for name, pair in odd.items()},
        "target_modules": [name for key, name in names.items() if key not in bare],
        "target_parameters": bare or None,
        "modules_to_save": saved or None,
        "inference_mode": True,
    }


def _hub_id(base: Description) -> str | None:
    """Adapters are uploaded, so a base that is named by a folder or a URL goes unnamed."""
    name = base.config.get("_name_or_path")
    if isinstance(name, str) and _HUB_ID.fullmatch(name):
        return name
    return None


def _write(arrays: list[Saved], config: dict[str, Any], contents: Contents, writing: WriteOptions) -> Target:
    if writing.layout != Layout():
        raise InputError("A PEFT adapter has no parallel layout. Leave out --tp, --pp, --ep and the like.")
    made = [(one, contents.array(*one)) for one in arrays]
    made.sort(key=lambda pair: -pair[1].size // math.prod(pair[0].shape))  # the widest type first, to stay aligned
    header = safetensors.header_bytes(((one.key, array.dtype, one.shape) for one, array in made), {"format": "pt"})
    blocks: list[Block] = [header, *(array for _, array in made)]
    files = [OutFile(WEIGHTS[0], [Section(WEIGHTS[0], blocks)])]
    return Target(files, contents.model.side_files.with_config({}), {CONFIG: json_bytes(config)})


def _reopen(arrays: list[Saved], source: Checkpoint, store: Store) -> Checkpoint:
    files, inventory = store.files(), Inventory(store.url)
    stored = safetensors.read_header(store, WEIGHTS[0], files[WEIGHTS[0]]).arrays if WEIGHTS[0] in files else {}
    for key, shape, pieces in (one for one in arrays if one.key in stored):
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
    options=("loader",),
    loaders=tuple(ENGINES),
    extract=extract,
)
