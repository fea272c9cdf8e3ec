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
from reshard.errors import InputError, some
from reshard.families.family import NO_FAMILY, Family, Fused
from reshard.formats.adapters.attach import ADAPTER
from reshard.formats.adapters.peft import CONFIG, ROOT, WEIGHTS
from reshard.formats.adapters.tokenizer import taken
from reshard.formats.checkpoint import Checkpoint, Description, Limit
from reshard.formats.format import Format
from reshard.formats.hf.entries import Entry, entries
from reshard.formats.side_files import SideFiles
from reshard.formats.stored import LORA_A, LORA_B, MTP_DROPPED, Inventory
from reshard.formats.target import Block, Contents, OutFile, Section, Target, WriteOptions
from reshard.layout import Layout
from reshard.model import Arch, Keyed
from reshard.ops.lora import Lora
from reshard.pieces import PADDING, Box, Piece, Shape
from reshard.storage import Store

FORMAT = "peft"
_LAST = "down_proj"  # of the experts' parameters, so its wrapper is the outermost
_TURNED = ("llama4", "llama4_text")  # their experts are transposed in memory, and do not tell PEFT so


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
    held = [entry for entry in entries(_in_memory(source.model.family), arch) if not entry.mtp]
    adapted = {entry.key: entry for entry in held if any(name in loras for names in entry.members for name in names)}
    whole = [entry for entry in held if entry.members[0][0] in overlay.tensors]
    arrays = [
        Saved(ROOT + e.key, e.stored_shape, [p for n in range(len(e.members)) for p in e.pieces(n, n * e.member_size)])
        for e in whole
    ]
    settings = {}
    for key, entry in adapted.items():
        if len(entry.stored_shape) == 3 and source.model.family.model_type in _TURNED:
            raise InputError(
                f"PEFT turns the factors of {key} another way than reshard writes. Merge it, with --to hf."
            )
        lora, shared = _lora(entry, loras), _shares_a(entry, source)
        rank = lora.rank * (1 if shared else len(entry.members[0]))
        inside = (
            len(entry.stored_shape) == 3 and key != (last := f"{key.rpartition('.')[0]}.{_LAST}") and last in adapted
        )
        arrays += _factors(entry, ROOT + key.rpartition(".")[0] + ".base_layer" * inside, lora.rank, rank)
        settings[key] = rank, round(lora.scale * rank, 9)
    names = dict.fromkeys(piece.tensor for array in arrays for piece in array.pieces if piece.tensor)
    keyed = tuple(Keyed(name, source.tensors[name].shape, verbatim=False) for name in names)
    files = taken(source.model.side_files).only(
        f.path.rpartition("/")[2] for f in source.model.side_files.origins() if f.store.side == ADAPTER
    )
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
    config = _config(source, adapted, settings, whole)
    write, reopen = functools.partial(_write, arrays, config), functools.partial(_reopen, arrays, made)
    return made, dataclasses.replace(PEFT, write=write, reopen=reopen)


def _in_memory(family: Family) -> Family:
    """PEFT goes by the model's modules, which transformers may name otherwise than its files do."""
    spellings = (family.names, *family.other_names)
    fused = (
        n for n in spellings if isinstance(down := n.get("experts.down"), Fused) and down.key.endswith(f".{_LAST}")
    )
    prefixes = sorted(family.prefixes, key=lambda prefixes: prefixes.body != "model.language_model.")
    return dataclasses.replace(family, names={**family.names, **next(fused, {})}, prefixes=prefixes)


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
    source: Checkpoint, adapted: dict[str, Entry], settings: dict[str, tuple[int, float]], whole: list[Entry]
) -> dict[str, Any]:
    # A router and fused experts are no linear layers, so PEFT takes them as parameters.
    parameters = [key for key, e in adapted.items() if len(e.stored_shape) == 3 or e.members[0][0].endswith(".router")]
    names = {key: key if key in parameters else key.removesuffix(".weight") for key in adapted}
    rank, alpha = Counter(settings.values()).most_common(1)[0][0] if settings else (8, 8)
    odd = {re.escape(names[key]): pair for key, pair in settings.items() if pair != (rank, alpha)}
    return {
        "peft_type": "LORA",
        "task_type": ("TOKEN_CLS" if source.model.arch.head_bias else "SEQ_CLS")
        if source.model.arch.labels
        else "CAUSAL_LM",
        "base_model_name_or_path": source.model.config.get("_name_or_path") or None,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "rank_pattern": {name: pair[0] for name, pair in odd.items()},
        "alpha_pattern": {name: pair[1] for name, pair in odd.items()},
        "target_modules": [name for key, name in names.items() if key not in parameters],
        "target_parameters": parameters or None,
        "modules_to_save": list(dict.fromkeys(entry.key.rpartition(".")[0] for entry in whole)) or None,
        "inference_mode": True,
    }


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
    extract=extract,
)
