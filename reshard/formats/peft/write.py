"""Write an adapter by itself, as PEFT 0.22 saves one for the Hugging Face base, and read that back."""

import re
from typing import Any

from reshard.checkpoint.checkpoint import Checkpoint, Description, ReadOptions
from reshard.checkpoint.inventory import Inventory
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.target import Contents, Extent, FileSection, OutFile, Target, WriteOptions
from reshard.containers import safetensors
from reshard.containers.documents import json_bytes
from reshard.dtypes import SIZE
from reshard.engines import ENGINES
from reshard.errors import InputError
from reshard.formats.peft import serving
from reshard.formats.peft.parameters import ChangedParameters, changed_parameters
from reshard.formats.peft.read import CONFIG, FORMAT, WEIGHTS
from reshard.formats.peft.spelling import PeftArray, Spelling, settings
from reshard.layout import Layout
from reshard.storage import FileInfo, Reader

_FILE = WEIGHTS[0]
_HUB_ID = re.compile(r"\w[\w-]*/\w[\w.-]*", re.ASCII)  # owner/name


def write(contents: Contents, writing: WriteOptions) -> Target:
    if writing.layout != Layout():
        raise InputError("A PEFT adapter has no parallel layout. Leave out --tp, --pp, --ep and the like.")
    adapter = contents.model.adapter
    assert adapter is not None
    base = adapter.base
    changed = changed_parameters(adapter)
    spelling = serving.spelling_for(base, writing.loader)
    whole_keys = [array.key for array in changed.whole]
    return Target(
        [_weights_file(contents, changed.arrays(spelling))],
        contents.model.side_files.with_config({}),
        {CONFIG: json_bytes(_config(base, changed, spelling))},
        warnings=serving.advice(changed.adapted, writing.loader),
        misloads=serving.misloads(base, changed.adapted, whole_keys, writing.loader, adapter.from_peft),
    )


def _weights_file(contents: Contents, arrays: list[PeftArray]) -> OutFile:
    made = {array.key: contents.array(array.key, array.shape, array.pieces) for array in arrays}
    arrays = sorted(arrays, key=lambda array: -SIZE[made[array.key].dtype])  # the widest type first, to stay aligned
    entries = [(array.key, made[array.key].dtype, array.shape) for array in arrays]
    extents: list[Extent] = [safetensors.header_bytes(entries, {"format": "pt"})]
    extents += [made[array.key] for array in arrays]
    return OutFile(_FILE, [FileSection(_FILE, extents)])


def _config(base: Description, changed: ChangedParameters, spelling: Spelling) -> dict[str, Any]:
    task = "CAUSAL_LM"
    if base.arch.labels:
        task = "TOKEN_CLS" if base.arch.head_bias else "SEQ_CLS"
    return {
        "peft_type": "LORA",
        "task_type": task,
        "base_model_name_or_path": _hub_id(base),
        **settings(changed.adapted, spelling),
        "modules_to_save": changed.saved_modules or None,
        "inference_mode": True,
    }


def _hub_id(base: Description) -> str | None:
    """Adapters are uploaded, so a base that is named by a folder or a URL goes unnamed."""
    name = base.config.get("_name_or_path")
    if isinstance(name, str) and _HUB_ID.fullmatch(name):
        return name
    return None


def read_written(store: Reader, files: dict[str, FileInfo], reading: ReadOptions) -> Checkpoint:
    """Open a folder that holds the adapter of `reading.written_as`, in the spelling of any loader."""
    model = reading.written_as
    assert model is not None and model.adapter is not None
    changed = changed_parameters(model.adapter)
    arrays: dict[str, PeftArray] = {}
    for loader in (None, *ENGINES):
        spelling = serving.spelling_for(model.adapter.base, loader)
        arrays |= {array.key: array for array in changed.arrays(spelling)}
    blobs = safetensors.read_header(store, _FILE, files[_FILE]).arrays if _FILE in files else {}
    inventory = Inventory(store.url)
    for key, shape, pieces in arrays.values():
        if key in blobs:
            inventory.check_shape(key, blobs[key].shape, shape)
            inventory.add(key, blobs[key], pieces)
    tensors = inventory.tensors({keyed.key: keyed.shape for keyed in model.arch.keyed}, FORMAT, str)
    return Checkpoint(FORMAT, store, files, model._replace(side_files=SideFiles()), tensors)
