"""The values of a sound checkpoint: how each stored tensor spells zero and NaN, and which may be all zeros."""

import functools
import re
from collections.abc import Mapping

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import MASTER, is_state
from reshard.checkpoint.tensors import ACTIVATION
from reshard.dtypes import PATTERNS, QUIET_NAN, SIZE, Pattern
from reshard.encodings.base import Encoding
from reshard.encodings.minus_one import MinusOne
from reshard.encodings.scaled import Scaled
from reshard.model import Weight, weights

_MINUS_ONE = {"fp64": 0xBFF0_0000_0000_0000, "fp32": 0xBF80_0000, "bf16": 0xBF80, "fp16": 0xBC00}
_FOUR_BIT_CODES = {"e2m1": Pattern(0, 0x77, 0), "int4": Pattern(0x88, 0xFF, 0)}  # of a byte, which holds two

# Buffers in which infinity means "no limit" or "masked out", such as the clipping bounds of Gemma 4's towers.
_LIMITS = re.compile(r"(_min|_max|min_val|max_val|mask|masked_bias)$")
# Matrices that start as zeros, and stay so if they are frozen or unused. By logical name, or by key.
_STARTS_AT_ZERO = re.compile(
    r"""bias
      | [._]positions | position_emb | pos_emb | rel_pos | token_type
      | (cls|class|mask|register)_token
      | ngram\.conv | ple\.conv | mm_input_projection
      | lora_b | lora_embedding_a
      | experts\..*lora_a  # some releases of PEFT keep the factors of fused experts the other way round
    """,
    re.VERBOSE | re.IGNORECASE,
)
# With no family, only a name can show that a matrix is a layer's weight, and not a buffer of some kind.
_LAYER_WEIGHT = re.compile(
    r"(^|\.)(q?weight(_packed)?|embed|head|lora_embedding_B)$ | \#lora_a$ | expert.*(proj|w[123])(_blocks)?(\[\d+\])?$",
    re.VERBOSE,
)


def patterns(checkpoint: Checkpoint) -> dict[str, Pattern]:
    """The pattern of each stored tensor for which its type's own would be wrong."""
    tensors = checkpoint.tensors
    found = {}
    for name in checkpoint.encodings:
        encoding = checkpoint.encoding(name)
        for number, part in enumerate(checkpoint.components(name)):
            for stored in (part, part + MASTER):
                if stored in tensors and (pattern := _encoded(encoding, number, tensors[stored].dtype)):
                    found[stored] = pattern
    arch = checkpoint.model.arch
    if arch.keyed or arch.vision:
        for name in filter(_LIMITS.search, tensors):
            dtype = tensors[name].dtype
            if dtype in QUIET_NAN:
                found[name] = PATTERNS[dtype]._replace(special=QUIET_NAN[dtype])
    return found


@functools.cache
def _encoded(encoding: Encoding | None, component: int, dtype: str) -> Pattern | None:
    if isinstance(encoding, MinusOne):
        return Pattern(_MINUS_ONE[dtype], 256 ** SIZE[dtype] - 1, PATTERNS[dtype].special)
    if not isinstance(encoding, Scaled):
        return None
    if component == 0 and encoding.form in _FOUR_BIT_CODES:
        each_byte = int.from_bytes(b"\x01" * SIZE[dtype])
        return Pattern(*(bits * each_byte for bits in _FOUR_BIT_CODES[encoding.form]))
    if component == 1 and dtype == "uint8":
        return PATTERNS["e8m0"]
    return None


def with_offset(checkpoint: Checkpoint, known: Mapping[str, Pattern]) -> set[str]:
    """Offset codes and exponents, whose zero byte does not decode to zero. `known` is `patterns`."""
    if not checkpoint.encodings:
        return set()
    found = set()
    for name, tensor in checkpoint.tensors.items():
        pattern = known.get(name) or PATTERNS[tensor.dtype]
        if pattern.zero or pattern == PATTERNS["e8m0"]:
            found.add(name)
    return found


def owner(checkpoint: Checkpoint, stored: str) -> str:
    """The tensor of which this one is the codes or the scales, or else itself."""
    name = stored.rpartition("#")[0]
    if name in checkpoint.encodings and stored in checkpoint.components(name):
        return name
    return stored


def may_be_zero(checkpoint: Checkpoint, stored: str) -> bool:
    """Whether a model that is trained, or ready to be, can hold nothing but zeros there."""
    name = owner(checkpoint, stored).removesuffix(MASTER)
    if is_state(name) or name.endswith(ACTIVATION) or _STARTS_AT_ZERO.search(name):
        return True
    arch = checkpoint.model.arch
    known = weights(arch)
    weight = known.get(name) or known.get(name.partition("#")[0])  # an overlay's goes by the weight that it changes
    if weight is None or weight.start is not None or weight.integer or 0 in checkpoint.tensors[stored].shape:
        return True
    if weight.norm:
        return bool(arch.get("norm.zero_centered")) and not isinstance(checkpoint.encoding(name), MinusOne)
    is_matrix = sum(size > 1 for size in weight.shape) > 1
    if not is_matrix and weight.name != "head":  # a reward model's has one row
        return True
    return not _LAYER_WEIGHT.search(weight.name) and _is_keyed(checkpoint, weight)


def _is_keyed(checkpoint: Checkpoint, weight: Weight) -> bool:
    key = re.sub(r"\[\d+\]$", "", weight.name)
    return any(keyed.key == key for keyed in checkpoint.model.arch.keyed)
