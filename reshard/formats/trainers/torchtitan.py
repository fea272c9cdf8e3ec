"""torchtitan's names, from 0.2 to 0.4."""

import math
import re
from collections.abc import Iterator

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.describe import describe, with_mtp
from reshard.checkpoint.inventory import ROTARY_DROPPED, STATE_DROPPED, Inventory
from reshard.containers.elements import read_elements
from reshard.containers.sharded import Arrays, blobs
from reshard.errors import InputError
from reshard.formats.trainers.common import Saved
from reshard.model import Arch, logical_tensors
from reshard.pieces import Box, Shape, Strip, matrix, place
from reshard.storage.parallel import for_each

FORMAT = "torchtitan"
EMBEDDING = "tok_embeddings.weight"
# Whether a head's two RoPE halves alternate. No header shows it, so only a family that has been judged is read.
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
_BIAS = re.compile(r".*\.expert_bias(_E)?")
_UNUSED = "biases for choosing experts, which are zero"
_LEFT = {r".*\.tokens_per_expert(_E)?": STATE_DROPPED, r"freqs_cis|rope_cache|(.*\.)?rope\.cache": ROTARY_DROPPED}


def read(saved: Saved, arrays: Arrays) -> Checkpoint:
    saved.require_config(arrays)
    store = saved.store
    model = describe(saved.side_files, saved.reading.like)
    assert model
    model, family = with_mtp(model, 0), model.family.model_type
    if family not in INTERLEAVED:
        raise InputError(
            f"reshard knows how torchtitan holds {', '.join(INTERLEAVED)}, and --like is a {family}. "
            "Export it with torchtitan's own convert_to_hf.py."
        )
    shapes = logical_tensors(model.arch, megatron=False)
    inventory = Inventory(store.url)
    for key, array in arrays.items():
        prefix, names = _held(key, model.arch)
        if names and all(prefix + name.format(0) in shapes for name in names):
            one = shapes[prefix + names[0].format(0)]
            strips = list(_strips(prefix, names, one[0], model.arch, INTERLEAVED[family]))
            rows = sum(strip.rows for strip in strips)
            columns = matrix(one)[1]
            inventory.check_shape(key, array.shape, _stored_shape(names, one, rows, model.arch))
            inventory.add_array(key, array, place(strips, Box.whole(rows, columns)))
        elif rule := next((rule for pattern, rule in _LEFT.items() if re.fullmatch(pattern, key)), None):
            inventory.drop(key, rule)
        elif _BIAS.fullmatch(key):
            inventory.drop(key, _UNUSED)
        else:
            inventory.unknown(key)
    tensors = inventory.tensors(shapes, family, str)
    biases = [(key, blob) for key in inventory.dropped.get(_UNUSED, ()) for blob in blobs(arrays[key])]
    for (key, _), used in zip(biases, for_each(store, lambda b: read_elements(store, b[1]).any(), biases), strict=True):
        if used:
            raise InputError(
                f"{key!r} in {store.url} is not zero, so it decides which experts are chosen, and transformers' "
                f"{family} has no place for it. Only a run without load_balance_coeff can be exported as it is."
            )
    checkpoint = Checkpoint(FORMAT, store, {}, model, tensors, inventory.dropped)
    checkpoint.unrunnable = "only torchtitan's own model could run these names and this order of rows"
    return saved.finish(checkpoint)


def _held(key: str, arch: Arch) -> tuple[str, tuple[str, ...]]:
    """What comes before the names of a key's logical tensors, and those."""
    if key in _ENDS:
        return "", ("embed" if arch.tied and _ENDS[key] == "head" else _ENDS[key],)
    if not (found := re.fullmatch(r"(layers\.[0-9]+\.)(.+)", key)):
        return "", ()
    return found[1], next((names for pattern, names in _IN_LAYER.items() if re.fullmatch(pattern, found[2])), ())


def _stored_shape(names: tuple[str, ...], one: Shape, rows: int, arch: Arch) -> Shape:
    if names == _QKV:
        return rows, math.prod(one[1:])
    return (*[arch.experts] * ("{}" in names[0]), *[2] * (len(names) == 2), *one)


def _strips(prefix: str, names: tuple[str, ...], rows: int, arch: Arch, interleaved: bool) -> Iterator[Strip]:
    if names[0] not in _QKV:
        held = (name.format(expert) for expert in range(arch.experts if "{}" in names[0] else 1) for name in names)
        yield from (Strip(prefix + name, 0, rows, number * rows) for number, name in enumerate(held))
        return
    # For each KV head: its queries, its key and its value, of those that the array has.
    size = arch.head_dim
    half = arch.head_dim // 2
    at = 0
    for group in range(arch.kv_heads):
        for name in names:
            count = arch.heads // arch.kv_heads if name == "attn.q" else 1
            if interleaved and name != "attn.v":
                for head in range(count):
                    first = (group * count + head) * size
                    yield from (Strip(prefix + name, first + i * half, half, at + head * size + i, 2) for i in (0, 1))
            else:
                yield Strip(prefix + name, group * count * size, count * size, at)
            at += count * size
