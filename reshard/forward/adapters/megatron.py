"""The changes of a torch_dist adapter from ms-swift or Megatron Bridge, from its index."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard.containers import dcp
from reshard.containers.documents import json_object, yaml_document
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.adapters.changes import HEAD, TABLE, Change, Stored, fused_rows, held_by, unchecked
from reshard.forward.request import Side
from reshard.storage import Reader
from reshard.text import decoded

TRACKER = "latest_checkpointed_iteration.txt"
_NOT_WEIGHTS = re.compile(r"(chained_\d+\.)?optimizer\.|rng_state|rerun_state")
_KEY = re.compile(
    r"(?:language_model\.)?(?P<layers>decoder\.layers\.(?:(?P<layer>\d+)\.)?)?(?P<experts>mlp\.experts\.experts\.)?"
    r"(?P<module>.+?)\.(?:lora_(?P<swift>[AB])\.default\.weight|modules_to_save\.default\.(?P<whole>weight|bias)"
    r"|adapter\.(?:adapter_(?P<part>q|k|v|gate|up)\.)?linear_(?P<bridge>in|out)\.weight)"
)


class _Recipe(NamedTuple):
    alpha: float
    root: bool = False  # rsLoRA divides by the square root of the rank
    # ms-swift saves fc1's B as its ranks held it, each with its gate rows and then its up rows.
    tp: int = 1
    etp: int = 1


def open_iteration(store: Reader) -> Reader:
    if (tracked := store.get(TRACKER)) is None:
        return store
    name = decoded(tracked).strip()
    return store.child(f"iter_{int(name):07d}" if name.isdecimal() else "release")


def read_changes(folder: Reader, side: Side) -> dict[str, Change]:
    store = open_iteration(folder)
    if dcp.INDEX not in (files := store.files()):
        raise unchecked(f"{folder.url}, which is neither a PEFT adapter nor a torch_dist one")
    tensors = {key: t for key, t in dcp.read_index(store, files).tensors.items() if not _NOT_WEIGHTS.match(key)}
    recipe = _recipe(store, any(".adapter." in key for key in tensors))
    changes: dict[str, Change] = defaultdict(Change)
    for key, tensor in tensors.items():
        if not (found := _KEY.fullmatch(key)):
            raise unchecked(f"the adapter's tensor {key!r}")
        stacked = bool(found["layers"] and not found["layer"])
        routed = bool(found["experts"])
        if not found["whole"] and len(tensor.shape) != stacked + routed + 2:
            raise unchecked(f"the adapter's tensor {key!r} of the shape {list(tensor.shape)}")
        for stored in _unstack(tensor, stacked + routed):
            layer = stored.lead[0] if stacked else int(found["layer"]) if found["layer"] else None
            expert = stored.lead[-1] if routed else None
            modules = held_by(found["module"], layer, expert, configs.is_classifier(side.config))
            if found["part"]:
                modules = [module for module in modules if module.endswith(f".{found['part']}_proj")]
            if not modules:
                raise unchecked(f"the adapter's tensor {key!r}")
            names = [f"{module}.{found['whole'] or 'weight'}" for module in modules]
            _note({name: changes[name] for name in names}, found, stored, recipe, side.megatron_args)
    return dict(changes)


def _note(
    changes: dict[str, Change], key: re.Match[str], stored: Stored, recipe: _Recipe, args: Mapping[str, Any]
) -> None:
    if TABLE in changes and not key["whole"]:
        raise unchecked("a Megatron adapter's factors for the embedding")
    if key["swift"] == "A" or key["bridge"] == "in":
        rank = stored.shape[0]
        for change in changes.values():
            change.a = stored
            change.scale = recipe.alpha / (math.sqrt(rank) if recipe.root else rank)
        return
    ways = 1 if key["whole"] else recipe.etp if key["experts"] else recipe.tp
    for (name, change), rows in zip(
        changes.items(), fused_rows(len(changes), stored.shape[0], args, ways), strict=True
    ):
        part = stored._replace(rows=rows[: args["vocab_size"]] if name in (TABLE, HEAD) else rows)
        if key["whole"]:
            change.whole = part
        else:
            change.b = part


def _unstack(tensor: dcp.Chunked, axes: int) -> Iterator[Stored]:
    by_lead = defaultdict(list)
    for chunk in tensor.chunks:
        spans = (
            range(start, start + size) for start, size in zip(chunk.offsets[:axes], chunk.blob.shape, strict=False)
        )
        for lead in itertools.product(*spans):
            by_lead[lead].append(chunk)
    for lead in itertools.product(*map(range, tensor.shape[:axes])):
        yield Stored(by_lead[lead], tensor.shape[axes:], lead)


def _recipe(iteration: Reader, bridge: bool) -> _Recipe:
    name = "run_config.yaml" if bridge else "args.json"
    folder = iteration if bridge else iteration.child("..")
    text = folder.get(name)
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
            return _Recipe(float(peft["alpha"]))
        args = json_object(text, folder.name(name))
        tp = int(args["tensor_model_parallel_size"])
        etp = int(args.get("expert_tensor_parallel_size") or tp)
        return _Recipe(float(args["lora_alpha"]), bool(args.get("use_rslora")), tp, etp)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder.name(name)} does not state the adapter's settings. Copy it again.") from error
