"""torchtitan's names, from 0.2 to 0.4."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.describe import describe, with_mtp
from reshard.checkpoint.inventory import STATE_DROPPED, Inventory
from reshard.containers.elements import read_elements
from reshard.containers.sharded import Array, Arrays, blobs
from reshard.errors import InputError
from reshard.formats.trainers.save import TrainerSave
from reshard.model import Arch, logical_tensors
from reshard.pieces import Box, Shape, Strip, matrix, place
from reshard.storage import Reader
from reshard.storage.parallel import for_each

FORMAT = "torchtitan"
EMBEDDING = "tok_embeddings.weight"
# Whether a head's two RoPE halves alternate. No header shows it, so only a family that has been tested is read.
INTERLEAVED = {"llama": True, "qwen3": False, "qwen3_moe": False}
_ENDS = {EMBEDDING: "embed", "norm.weight": "norm", "output.weight": "head", "lm_head.weight": "head"}
_QKV = "attn.q", "attn.k", "attn.v"
# The logical tensors under each key of a layer. Those of the experts come once for each.
_IN_LAYER = {
    r"attention\.(qkv_linear\.)?wq\.weight": ("attn.q",),
    r"attention\.(qkv_linear\.)?wk\.weight": ("attn.k",),
    r"attention\.(qkv_linear\.)?wv\.weight": ("attn.v",),
    r"attention\.qkv_linear\.wqkv\.weight": _QKV,
    r"attention\.wo\.weight": ("attn.out",),
    r"attention\.q_norm\.weight": ("attn.q_norm",),
    r"attention\.k_norm\.weight": ("attn.k_norm",),
    r"attention_norm\.weight": ("attn_norm",),
    r"ffn_norm\.weight": ("mlp_norm",),
    r"feed_forward\.w1\.weight": ("mlp.gate",),
    r"feed_forward\.w3\.weight": ("mlp.up",),
    r"feed_forward\.w13\.weight": ("mlp.gate", "mlp.up"),
    r"feed_forward\.w2\.weight": ("mlp.down",),
    r"(moe|feed_forward)\.router\.gate\.weight": ("router",),
    r"moe\.(experts\.w1|routed_experts\.inner_experts\.w1_EFD)": ("experts.{}.gate",),
    r"moe\.(experts\.w3|routed_experts\.inner_experts\.w3_EFD)": ("experts.{}.up",),
    r"feed_forward\.routed_experts\.w13\.weight": ("experts.{}.gate", "experts.{}.up"),
    r"moe\.(experts\.w2|routed_experts\.inner_experts\.w2_EDF)|feed_forward\.routed_experts\.w2\.weight": (
        "experts.{}.down",
    ),
}
_UNUSED = "biases for choosing experts, which are zero"
_DROPPED = {
    r".*\.tokens_per_expert(_E)?": STATE_DROPPED,
    r".*\.expert_bias(_E)?": _UNUSED,
}


class _StoredKey(NamedTuple):
    """The logical tensors that one key holds."""

    prefix: str  # what comes before each name
    names: tuple[str, ...]  # with {} for an expert's number

    @property
    def is_of_experts(self) -> bool:
        return "{}" in self.names[0]

    def of_expert(self, expert: int) -> list[str]:
        """Their full names. Outside the experts the number changes nothing."""
        return [self.prefix + name.format(expert) for name in self.names]


def read(save: TrainerSave, arrays: Arrays) -> Checkpoint:
    save.require_config(arrays)
    store = save.store
    model = describe(save.side_files, save.reading.like)
    assert model
    model = with_mtp(model, 0)
    family = model.family.model_type
    if family not in INTERLEAVED:
        raise InputError(
            f"reshard knows how torchtitan holds {', '.join(INTERLEAVED)}, and --like is a {family}. "
            "Export it with torchtitan's own convert_to_hf.py."
        )
    shapes = logical_tensors(model.arch, megatron=False)
    inventory = Inventory(store.url)
    for key, array in arrays.items():
        stored = _recognise(key, model.arch)
        if stored and all(name in shapes for name in stored.of_expert(0)):
            first = shapes[stored.of_expert(0)[0]]
            strips = list(_strips(stored, first[0], model.arch, INTERLEAVED[family]))
            all_rows = sum(strip.rows for strip in strips)
            inventory.check_shape(key, array.shape, _stored_shape(stored, first, all_rows, model.arch))
            inventory.add_array(key, array, place(strips, Box.whole(all_rows, matrix(first)[1])))
        elif rule := _rule_to_drop(key):
            inventory.drop(key, rule)
        else:
            inventory.unknown(key)
    tensors = inventory.tensors(shapes, family, str)
    _require_zero_biases(store, {key: arrays[key] for key in inventory.dropped.get(_UNUSED, ())}, family)
    checkpoint = Checkpoint(FORMAT, store, {}, model, tensors, inventory.dropped)
    checkpoint.unrunnable = "only torchtitan's own model could run these names and this order of rows"
    return save.finish(checkpoint)


def weights_among(arrays: Arrays) -> dict[str, Array]:
    return {key: array for key, array in arrays.items() if not _rule_to_drop(key)}


def _recognise(key: str, arch: Arch) -> _StoredKey | None:
    if key in _ENDS:
        name = _ENDS[key]
        if arch.tied and name == "head":
            name = "embed"
        return _StoredKey("", (name,))
    match = re.fullmatch(r"(?P<layer>layers\.[0-9]+\.)(?P<rest>.+)", key)
    if match is None:
        return None
    for pattern, names in _IN_LAYER.items():
        if re.fullmatch(pattern, match["rest"]):
            return _StoredKey(match["layer"], names)
    return None


def _rule_to_drop(key: str) -> str | None:
    for pattern, rule in _DROPPED.items():
        if re.fullmatch(pattern, key):
            return rule
    return None


def _require_zero_biases(store: Reader, biases: Arrays, family: str) -> None:
    """Refuse a bias for choosing experts that has an effect. Every rank's shard is read."""
    shards = []
    for key, array in biases.items():
        shards += [(key, blob) for blob in blobs(array)]
    in_use = for_each(store, lambda blob: read_elements(store, blob).any(), [blob for _, blob in shards])
    for (key, _), is_used in zip(shards, in_use, strict=True):
        if is_used:
            raise InputError(
                f"{key!r} in {store.url} is not zero, so it decides which experts are chosen, and transformers' "
                f"{family} has no place for it. Only a run without load_balance_coeff can be exported as it is."
            )


def _stored_shape(stored: _StoredKey, first: Shape, all_rows: int, arch: Arch) -> Shape:
    """The shape that torchtitan gives the array. `first` is that of its first logical tensor."""
    if stored.names == _QKV:
        return all_rows, math.prod(first[1:])
    shape = first
    if len(stored.names) == 2:  # gate and up
        shape = (2, *shape)
    if stored.is_of_experts:
        shape = (arch.experts, *shape)
    return shape


def _strips(stored: _StoredKey, rows: int, arch: Arch, interleaved: bool) -> Iterator[Strip]:
    """Where the rows of each logical tensor lie in the array. Outside attention, each has `rows` of them."""
    if stored.names[0] in _QKV:
        yield from _attention_strips(stored, arch, interleaved)
        return
    experts = arch.experts if stored.is_of_experts else 1
    at = 0
    for expert in range(experts):
        for name in stored.of_expert(expert):
            yield Strip(name, 0, rows, at)
            at += rows


def _attention_strips(stored: _StoredKey, arch: Arch, interleaved: bool) -> Iterator[Strip]:
    """For each KV head: its queries, its key and its value, of those that the array has."""
    size = arch.head_dim
    half = size // 2
    at = 0
    for group in range(arch.kv_heads):
        for name in stored.names:
            tensor = stored.prefix + name
            heads = arch.heads // arch.kv_heads if name == "attn.q" else 1
            first = group * heads * size
            if interleaved and name != "attn.v":
                for start in range(0, heads * size, size):  # each head's halves take alternate rows
                    yield Strip(tensor, first + start, half, at + start, 2)
                    yield Strip(tensor, first + start + half, half, at + start + 1, 2)
            else:
                yield Strip(tensor, first, heads * size, at)
            at += heads * size
