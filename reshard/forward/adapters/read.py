"""Open a side's adapter, and refuse by name one that the check cannot apply."""

from typing import NamedTuple

from reshard.containers.documents import json_object
from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.adapters import megatron, peft
from reshard.forward.adapters.changes import HEAD, SCORE, TABLE, WeightChange, has_megatron_place, unchecked
from reshard.forward.request import Side
from reshard.storage import Reader


class Adapter(NamedTuple):
    store: Reader
    changes: dict[str, WeightChange]  # by plain name


def read_adapter(side: Side) -> Adapter:
    store = side.adapter
    assert store is not None
    if side.format == "nanotron":
        raise unchecked("an adapter to a nanotron base")
    peft_config = store.get(peft.CONFIG)
    if peft_config is None:
        adapter = Adapter(megatron.open_iteration(store), megatron.read_changes(store, side))
    else:
        config = json_object(peft_config, store.name(peft.CONFIG))
        adapter = Adapter(store, peft.read_changes(store, config, side.sizes.experts))
    if not adapter.changes:
        raise InputError(f"The adapter in {store.url} holds no weights. Copy it again.")
    for name, change in adapter.changes.items():
        _require_applicable(name, change, side)
    return adapter


def _require_applicable(name: str, change: WeightChange, side: Side) -> None:
    if (change.a or change.b) and not _has_matching_factors(change):
        raise unchecked(f"the factors of {name!r}, which are not two matrices of one rank")
    if ".experts." in name and configs.model_type(side.config).fused_experts:
        raise unchecked(f"an adapter to the fused experts of {side.config['model_type']}")
    classifier = configs.is_classifier(side.config)
    if name in (TABLE, HEAD) and not classifier and side.sizes.tied:
        raise unchecked(f"an adapter to {name!r} of a model with tied embeddings")
    if name == SCORE and not classifier:
        raise unchecked("a classifier's head to a base that has none")
    if side.format != "hf" and not has_megatron_place(name):
        raise unchecked(f"an adapter to {name!r} of a Megatron base")


def _has_matching_factors(change: WeightChange) -> bool:
    if change.a is None or change.b is None:
        return False
    return len(change.a.shape) == len(change.b.shape) == 2 and change.a.shape[0] == change.b.shape[1]
