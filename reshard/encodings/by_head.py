"""MiMo-V2's block FP8 for keys and values, where the blocks start again at each KV head.

A head's key rows and then its value rows were cut into blocks together. `k_proj` holds the scales of the blocks that
have key rows, and `v_proj` the rest. So a head's first value rows take its last key scale. SGLang-JAX reads it so.

Later releases fuse those rows with the queries', in as many chunks as a full layer has KV heads. A chunk then stands
for a head here, once formats/hf/chunked_qkv.py has taken the array apart.
"""

import dataclasses
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from reshard.config import QUANTISATION, ModelConfig
from reshard.encodings.base import Config, HeaderOf
from reshard.encodings.fp8 import BlockFp8
from reshard.errors import InputError
from reshard.families.fields import count
from reshard.model import Shape, Weight
from reshard.ops.base import Copy, Op
from reshard.ops.dequantise import Dequantise, Powers
from reshard.ops.head_scales import HeadBlocks, HeadScales

LAYOUT = "attention_projection_layout"
FUSED = "fused_qkv"
_KEY = re.compile(r"(?P<module>.*)\.(?P<part>[kv])_proj\.weight")
_VALUES = re.compile(r"\.v(?=#|_proj\.)")  # in a stored tensor's name, with a family or without


@dataclass(frozen=True)
class ByHeadFp8(BlockFp8):
    key_rows: int = 192  # of one head
    value_rows: int = 128
    of_values: bool = False
    chunks: int = 0  # of a release that fuses them
    name = "fp8-by-head"
    title = "block FP8 by KV head"
    writable = False
    key_endings = (".k_proj.weight", ".v_proj.weight")
    families = ("mimo_v2_flash", "mimo_v2")
    config_keys = (QUANTISATION, LAYOUT)

    @property
    def _head(self) -> HeadBlocks:
        return HeadBlocks(self.key_rows, self.value_rows, self.block[0])

    @classmethod
    def declared_by(cls, config: Config) -> bool:
        return super().declared_by(config) and config.get("model_type") in cls.families

    @classmethod
    def from_config(cls, config: Config) -> Self:
        language = ModelConfig(config).language
        key_rows = language.get("head_dim", cls.key_rows)
        value_rows = language.get("v_head_dim", cls.value_rows)
        if not all(type(rows) is int and rows > 0 for rows in (key_rows, value_rows)):
            raise InputError("The model's head_dim and v_head_dim are not whole numbers. Use the original config.")
        chunks = count(language, "num_key_value_heads") if config.get(LAYOUT) == FUSED else 0
        return dataclasses.replace(super().from_config(config), key_rows=key_rows, value_rows=value_rows, chunks=chunks)

    def among(self, key: str, header_of: HeaderOf) -> Self | None:
        """Only the shape of the keys' scales shows this form. That of the values' may be the ordinary one."""
        match = _KEY.fullmatch(key)
        if match is None:
            return None
        keys = header_of(f"{match['module']}.k_proj.weight")
        key_scales = header_of(f"{match['module']}.k_proj.weight_scale_inv")
        value_scales = header_of(f"{match['module']}.v_proj.weight_scale_inv")
        if not (keys and key_scales and value_scales) or len(keys.shape) != 2:
            return None
        if self.chunks:
            return self._in_chunks(keys.shape, key_scales.shape, of_values=match["part"] == "v")
        if keys.shape[0] % self.key_rows or key_scales.dtype != value_scales.dtype or not self._head.value_blocks:
            return None
        _, ordinary = super().shapes(keys.shape)
        _, by_head = self.shapes(keys.shape)
        if key_scales.shape != by_head or by_head == ordinary:
            return None
        return dataclasses.replace(self, of_values=match["part"] == "v")

    def _in_chunks(self, keys: Shape, key_scales: Shape, of_values: bool) -> Self | None:
        """The form with a chunk's heads as one, unless its blocks are the ordinary ones."""
        heads = keys[0] // self.key_rows // self.chunks
        form = dataclasses.replace(self, key_rows=heads * self.key_rows, value_rows=heads * self.value_rows)
        if form.key_rows % self.block_rows == 0 and form.value_rows % self.block_rows == 0:
            return None
        if form.shapes(keys)[1] != key_scales:
            return None
        return dataclasses.replace(form, of_values=of_values)

    def shapes(self, shape: Shape) -> list[Shape]:
        rows, columns = shape
        if self.of_values:
            scale_rows = rows // self.value_rows * self._head.value_blocks
        else:
            scale_rows = rows // self.key_rows * self._head.key_blocks
        return [shape, (scale_rows, math.ceil(columns / self.block[1]))]

    def decode(self, stored: Sequence[Copy], dtype: str | None) -> Op:
        codes, own = stored
        if self.of_values:
            of_keys = Copy(own.ref._replace(tensor=_VALUES.sub(".k", own.ref.tensor)), own.dtype)
            scales = HeadScales(self._head, _factors(of_keys), _factors(own))
        else:
            scales = HeadScales(self._head, _factors(own), None)
        return Dequantise(codes, scales, (self._head.step, self.block[1]), dtype or "bf16")

    def covers(self, weight: Weight, routed: bool) -> bool:
        """A config does not show which layers have it."""
        return False


def _factors(scales: Copy) -> Op:
    return Powers(scales) if scales.dtype == "e8m0" else scales
