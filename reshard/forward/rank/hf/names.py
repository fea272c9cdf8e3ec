"""Where on disk transformers' in-memory tensors are. loader.py holds this against transformers' own rules."""

import itertools
import re
from collections.abc import Container, Iterable, Iterator

_GRANITE = {
    "experts.gate_up_proj": "input_linear.weight",
    "experts.down_proj": "output_linear.weight",
    "router.weight": "router.layer.weight",
}
# By a fused tensor of experts: the ways in which one expert's part of it may be stored.
_ONE_BY_ONE = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3")),
    "down_proj": (("down_proj",), ("w2",)),
    "up_proj": (("up_proj",),),
}
# By a part of a tensor's name: what stands there in each of the tensors that it may be stored as, top to bottom.
_JOINED = {
    ".conv1d.": (".q_conv1d.", ".k_conv1d.", ".v_conv1d."),
    ".gate_up_proj.": (".gate_proj.", ".up_proj."),
}
_TOWERS = re.compile(
    r"(model\.)?(vis|vit_|audio|embed_(vision|audio)|mm_projector|multi_modal_projector|patch_merge_mlp)"
)


def stored_name(name: str, stored: Container[str]) -> str | None:
    return next((spelling for spelling in _spellings(name) if spelling in stored), None)


def expert_names(name: str, expert: int, stored: Container[str]) -> list[str]:
    """The tensors that make one expert of a fused tensor, top to bottom. Empty if any is missing."""
    block, _, leaf = name.rpartition(".")
    for parts in _ONE_BY_ONE.get(leaf, ()):
        if names := _all_stored((f"{block}.{expert}.{part}.weight" for part in parts), stored):
            return names
    return []


def stack_names(name: str, stored: Container[str]) -> list[str]:
    """The tensors that each hold a part of every expert of a fused tensor, top to bottom. Step stores them so."""
    layer = name.removesuffix(".mlp.experts.gate_up_proj")
    return _all_stored((f"{layer}.moe.{part}_proj.weight" for part in ("gate", "up")), stored)


def joined_names(name: str, stored: Container[str]) -> list[str]:
    """The tensors that make one which is stored in parts, top to bottom. Empty if there are none."""
    for whole, parts in _JOINED.items():
        if whole in name:
            return _all_stored((name.replace(whole, part) for part in parts), stored)
    module, _, leaf = name.rpartition(".")
    shards = (stored_name(f"{module}.shard_{number}.{leaf}", stored) for number in itertools.count())
    return [str(shard) for shard in itertools.takewhile(bool, shards)]


def _all_stored(names: Iterable[str], stored: Container[str]) -> list[str]:
    spellings = []
    for name in names:
        spelling = stored_name(name, stored)
        if spelling is None:
            return []
        spellings.append(spelling)
    return spellings


def is_routed(name: str) -> bool:
    return ".experts." in name


def is_stack(name: str) -> bool:
    """Whether a tensor of the model has a part for each expert. A norm that all experts share has not."""
    return name.rpartition(".")[0].endswith(".experts")


def is_tower(name: str) -> bool:
    return bool(_TOWERS.match(name))


def layer_of(name: str) -> int | None:
    match = re.match(r"(?:model\.|language_model\.)+layers\.(\d{1,6})\.", name)
    return int(match[1]) if match else None


def _spellings(name: str) -> Iterator[str]:
    yield name
    yield f"language_model.{name}"  # InternVL
    yield re.sub(r"^model\.", "model.language_model.", name)
    yield name.removeprefix("model.")
    if name.startswith("lm_head."):
        yield name.replace("lm_head", "score")
    yield name.replace(".mlp.", ".block_sparse_moe.")
    for new, old in _GRANITE.items():
        if name.endswith(f".block_sparse_moe.{new}"):
            yield name.removesuffix(new) + old
