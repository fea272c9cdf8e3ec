"""Open a side's adapter, and refuse by name one that the check cannot apply."""

from typing import NamedTuple

from reshard.containers.documents import json_object
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.adapters import megatron, peft
from reshard.forward.adapters.changes import HEAD, SCORE, TABLE, Change, has_megatron_place, unchecked
from reshard.forward.request import Side
from reshard.storage import Reader

FUSED_EXPERTS = ("granitemoe", "gpt_oss", "qwen3_vl_moe")  # on disk, one tensor holds all of a layer's experts


class Adapter(NamedTuple):
    store: Reader
    changes: dict[str, Change]  # by plain name


def read_adapter(side: Side) -> Adapter:
    store = side.adapter
    assert store is not None
    if side.format == "nanotron":
        raise unchecked("an adapter to a nanotron base")
    if (text := store.get(peft.CONFIG)) is None:
        adapter = Adapter(megatron.open_iteration(store), megatron.read_changes(store, side))
    else:
        adapter = Adapter(
            store,
            peft.read_changes(
                store, json_object(text, store.name(peft.CONFIG)), side.megatron_args.get("num_experts") or 0
            ),
        )
    if not adapter.changes:
        raise InputError(f"The adapter in {store.url} holds no weights. Copy it again.")
    for name, change in adapter.changes.items():
        _require_applicable(name, change, side)
    return adapter


def _require_applicable(name: str, change: Change, side: Side) -> None:
    a = change.a
    b = change.b
    kind = side.config.get("model_type")
    if (a or b) and not (a and b and len(a.shape) == len(b.shape) == 2 and a.shape[0] == b.shape[1]):
        raise unchecked(f"the factors of {name!r}, which are not two matrices of one rank")
    if ".experts." in name and kind in FUSED_EXPERTS:
        raise unchecked(f"an adapter to the fused experts of {kind}")
    classifier = configs.is_classifier(side.config)
    if name in (TABLE, HEAD) and not classifier and not side.megatron_args["untie_embeddings_and_output_weights"]:
        raise unchecked(f"an adapter to {name!r} of a model with tied embeddings")
    if name == SCORE and not classifier:
        raise unchecked("a classifier's head to a base that has none")
    if side.format != "hf" and not has_megatron_place(name):
        raise unchecked(f"an adapter to {name!r} of a Megatron base")
