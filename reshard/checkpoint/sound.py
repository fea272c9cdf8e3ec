"""The values of a sound checkpoint: how each stored tensor spells zero and NaN, and which may be all zeros."""

import functools
import re
from collections.abc import Mapping

from reshard.checkpoint.checkpoint import Checkpoint
from reshard.checkpoint.optimizer import MASTER, is_state
from reshard.checkpoint.tensors import ACTIVATION, LogicalTensor
from reshard.dtypes import PATTERNS, QUIET_NAN, SIZE, Pattern
from reshard.encodings.base import Encoding
from reshard.encodings.minus_one import MinusOne
from reshard.encodings.remainder import Remainder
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
    stored = checkpoint.stored
    unusual: dict[str, Pattern] = {}
    for root, root_tensor in checkpoint.tensors.items():
        if root_tensor.encoding or root_tensor.updates:
            unusual |= _of_encodings(root, root_tensor)
    arch = checkpoint.model.arch
    if arch.keyed or arch.vision:
        for name in filter(_LIMITS.search, stored):
            dtype = stored[name].dtype
            if dtype in QUIET_NAN:
                unusual[name] = PATTERNS[dtype]._replace(special=QUIET_NAN[dtype])
    return unusual


def _of_encodings(root: str, root_tensor: LogicalTensor) -> dict[str, Pattern]:
    unusual = {}
    for name, tensor in root_tensor.with_operands(root):
        for number, stored_name in enumerate(tensor.component_names(name)):
            pattern = _encoded(tensor.encoding, number, tensor.components[number].dtype)
            if pattern:
                unusual[stored_name] = pattern
    return unusual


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
    offset = set()
    for name, tensor in checkpoint.stored.items():
        pattern = known.get(name) or PATTERNS[tensor.dtype]
        if (pattern.zero or pattern == PATTERNS["e8m0"]) and checkpoint.owner(name).tensor.encoding:
            offset.add(name)
    return offset


def may_be_zero(checkpoint: Checkpoint, stored: str) -> bool:
    """Whether a model that is trained, or ready to be, can hold nothing but zeros there."""
    owner = checkpoint.owner(stored)
    name = owner.name.removesuffix(MASTER)
    if is_state(name) or name.endswith(ACTIVATION) or _STARTS_AT_ZERO.search(name):
        return True
    if isinstance(owner.tensor.encoding, Remainder):  # they start as zeros
        return True
    arch = checkpoint.model.arch
    weight = weights(arch).get(owner.root.removesuffix(MASTER))  # an operand goes by the weight that it changes
    if weight is None or weight.start is not None or weight.integer or 0 in checkpoint.stored[stored].shape:
        return True
    if weight.norm:
        return bool(arch.get("norm.zero_centered")) and not isinstance(owner.tensor.encoding, MinusOne)
    long_axes = [size for size in weight.shape if size > 1]
    if len(long_axes) < 2 and weight.name != "head":  # a reward model's has one row
        return True
    return not _LAYER_WEIGHT.search(weight.name) and _is_keyed(checkpoint, weight)


def _is_keyed(checkpoint: Checkpoint, weight: Weight) -> bool:
    key = re.sub(r"\[\d+\]$", "", weight.name)
    return any(keyed.key == key for keyed in checkpoint.model.arch.keyed)
