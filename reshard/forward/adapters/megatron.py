"""The changes of a torch_dist adapter from ms-swift or Megatron Bridge, from its index."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reshard.containers import dcp
from reshard.containers.documents import json_object, yaml_document
from reshard.containers.megatron_state import is_training_state
from reshard.containers.tracker import tracked_folder
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.adapters.changes import (
    HEAD,
    TABLE,
    AdapterArray,
    Rows,
    WeightChange,
    fused_rows,
    held_by,
    unchecked,
)
from reshard.forward.chunks import leading_places
from reshard.forward.request import Side, Sizes
from reshard.storage import Reader

_ROUTER_BIAS = "e_score_correction_bias"  # Megatron's expert_bias
_VERL_SETTINGS = "huggingface/adapter/adapter_config.json"  # beside its shards, which have no run_config.yaml
_KEY = re.compile(
    r"(?:language_model\.)?(?P<layers>decoder\.layers\.(?:(?P<layer>\d+)\.)?)?(?P<experts>mlp\.experts\.experts\.)?"
    r"(?P<module>.+?)\.(?:lora_(?P<swift>[AB])\.default\.weight|modules_to_save\.default\.(?P<whole>weight|bias)"
    r"|adapter\.(?:adapter_(?P<part>q|k|v|gate|up)\.)?linear_(?P<bridge>in|out)\.weight|(?P<bias>expert_bias))"
)


class _LoraSettings(NamedTuple):
    alpha: float
    root: bool = False  # rsLoRA divides by the square root of the rank
    # ms-swift saves fc1's B as its ranks held it, each with its gate rows and then its up rows.
    tp: int = 1
    etp: int = 1


def open_iteration(folder: Reader) -> Reader:
    """The iteration that the folder's tracker names, or the folder itself if it has none."""
    iteration = tracked_folder(folder)
    return folder.child(iteration) if iteration else folder


def read_changes(folder: Reader, side: Side) -> dict[str, WeightChange]:
    """By plain name, what the adapter in this folder does to each weight of the side."""
    store = open_iteration(folder)
    files = store.files()
    if dcp.INDEX not in files:
        raise unchecked(f"{folder.url}, which is neither a PEFT adapter nor a torch_dist one")
    index = dcp.read_index(store, files)
    tensors = {key: tensor for key, tensor in index.tensors.items() if not is_training_state(key)}
    settings = _read_settings(store, bridge=any(".adapter." in key for key in tensors))
    classifier = configs.is_classifier(side.config)
    changes: dict[str, WeightChange] = defaultdict(WeightChange)
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if match is None:
            raise unchecked(f"the adapter's tensor {key!r}")
        axes = _stacked_axes(match)
        if _is_factor(match) and len(tensor.shape) != len(axes) + 2:
            raise unchecked(f"the adapter's tensor {key!r} of the shape {list(tensor.shape)}")
        for stored in _unstack(tensor, len(axes)):
            names = _weight_names(match, dict(zip(axes, stored.lead, strict=True)), classifier)
            _note({name: changes[name] for name in names}, match, stored, settings, side.sizes)
    return dict(changes)


def _is_factor(key: re.Match[str]) -> bool:
    return bool(key["swift"] or key["bridge"])


def _stacked_axes(key: re.Match[str]) -> list[str]:
    """What the leading axes of a key's tensor count."""
    axes = []
    if key["layers"] and not key["layer"]:
        axes.append("layer")
    if key["experts"]:
        axes.append("expert")
    return axes


def _weight_names(key: re.Match[str], place: dict[str, int], classifier: bool) -> list[str]:
    """The plain names of the weights that a key changes, at this place along its stacked axes."""
    layer = int(key["layer"]) if key["layer"] else place.get("layer")
    modules = held_by(key["module"], layer, place.get("expert"), classifier)
    if key["part"]:
        modules = [module for module in modules if module.endswith(f".{key['part']}_proj")]
    if not modules:
        raise unchecked(f"the adapter's tensor {key.string!r}")
    leaf = _ROUTER_BIAS if key["bias"] else key["whole"] or "weight"
    return [f"{module}.{leaf}" for module in modules]


def _note(
    changes: dict[str, WeightChange], key: re.Match[str], stored: AdapterArray, settings: _LoraSettings, sizes: Sizes
) -> None:
    """Enter one array in the changes of the weights that Megatron fuses. They share an A, and divide any other."""
    if TABLE in changes and not key["whole"]:
        raise unchecked("a Megatron adapter's factors for the embedding")
    if key["swift"] == "A" or key["bridge"] == "in":
        rank = stored.shape[0]
        for change in changes.values():
            change.a = stored
            change.scale = settings.alpha / (math.sqrt(rank) if settings.root else rank)
        return
    divided = _divided(key, len(changes), stored, settings, sizes)
    for (name, change), rows in zip(changes.items(), divided, strict=True):
        if name in (TABLE, HEAD):
            rows = rows[: sizes.vocabulary]
        if _is_factor(key):
            change.b = stored._replace(rows=rows)
        else:
            change.whole = stored._replace(rows=rows)


def _divided(key: re.Match[str], parts: int, stored: AdapterArray, settings: _LoraSettings, sizes: Sizes) -> list[Rows]:
    """Which of an array's rows each of the weights has that it is of."""
    total = stored.shape[0]
    if parts == 3 and total != (sizes.heads + 2 * sizes.kv_heads) * sizes.head_dim:
        raise unchecked(f"the adapter's tensor {key.string!r}, whose rows are not just queries, keys and values")
    if key["swift"]:
        return fused_rows(parts, total, sizes, settings.etp if key["experts"] else settings.tp)
    chunks = len({chunk.offsets[len(stored.lead)] for chunk in stored.chunks})
    if key["part"] in ("gate", "up") and chunks > 2:
        # Bridge saves the first half of every rank's rows, and then the second halves.
        return [np.arange(total).reshape(2, chunks // 2, -1).swapaxes(0, 1).ravel()]
    return fused_rows(parts, total, sizes)


def _unstack(tensor: dcp.Chunked, axes: int) -> Iterator[AdapterArray]:
    """Each matrix or vector of a tensor whose first axes stack layers or experts."""
    by_lead = defaultdict(list)
    for chunk in tensor.chunks:
        for lead in leading_places(chunk.offsets, chunk.blob.shape, axes):
            by_lead[lead].append(chunk)
    for lead in itertools.product(*map(range, tensor.shape[:axes])):
        yield AdapterArray(by_lead[lead], tensor.shape[axes:], lead)


def _read_settings(iteration: Reader, bridge: bool) -> _LoraSettings:
    name = "run_config.yaml" if bridge else "args.json"
    folder = iteration if bridge else iteration.child("..")
    text = folder.get(name)
    if bridge and text is None:
        exported = folder.child("..").get(_VERL_SETTINGS)
        if exported is not None:
            return _LoraSettings(float(json_object(exported, _VERL_SETTINGS)["lora_alpha"]))
    if text is None:
        raise InputError(
            f"The forward check takes the adapter's scale from {folder.name(name)}, which is missing. "
            "Copy it too, or use --verify bytes."
        )
    try:
        if bridge:
            peft = yaml_document(text, folder.name(name))["peft"]
            if "dora" in str(peft.get("_target_")).lower():
                raise unchecked("a DoRA adapter")
            return _LoraSettings(float(peft["alpha"]))
        args = json_object(text, folder.name(name))
        tp = int(args["tensor_model_parallel_size"])
        etp = int(args.get("expert_tensor_parallel_size") or tp)
        return _LoraSettings(float(args["lora_alpha"]), bool(args.get("use_rslora")), tp, etp)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder.name(name)} does not state the adapter's settings. Copy it again.") from error
