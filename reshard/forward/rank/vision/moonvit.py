"""Kimi-K2.5's tower, which every checkpoint holds as the release's own code does, and transformers otherwise."""

import re
from typing import Any

from reshard.forward.rank.tensors import Tensor
from reshard.forward.rank.vision.image import Image, grid_of_patches
from reshard.forward.rank.vision.native import NativeTower

# By a part of a name in transformers, the release's. All are replaced at once, since some take each other's names.
_RELEASE_NAMES = {
    ".layers.": ".encoder.blocks.",
    ".final_layernorm.": ".encoder.final_layernorm.",
    ".position_embeddings": ".weight",
    ".norm1.": ".norm0.",
    ".norm2.": ".norm1.",
    ".fc1.": ".fc0.",
    ".fc2.": ".fc1.",
    ".attn.q_proj.": ".wqkv.",
    ".attn.k_proj.": ".wqkv.",
    ".attn.v_proj.": ".wqkv.",
    ".attn.proj.": ".wo.",
    ".in_proj.": ".proj.0.",
    ".out_proj.": ".proj.2.",
}
_RENAMED = re.compile("|".join(map(re.escape, _RELEASE_NAMES)))


class MoonVit(NativeTower):
    children = ("vision_tower", "mm_projector")
    blocks_path = "layers"

    def stored_name(self, name: str) -> str:
        return _RENAMED.sub(lambda part: _RELEASE_NAMES[part[0]], name)

    def from_stored(self, name: str, rows: Tensor) -> Tensor:
        """The release's RoPE turns neighbouring values together, and transformers' the two halves of a head."""
        if not re.search(r"\.[qk]_proj\.", name):
            return rows
        pairs = rows.unflatten(0, (self._tower.config.num_attention_heads, -1, 2))
        return pairs.transpose(1, 2).flatten(0, 2)

    def _make_image(self, config: Any) -> Image:
        tower = config.vision_config
        return grid_of_patches(tower.merge_kernel_size, (3, tower.patch_size, tower.patch_size))

    def _compute_tables(self, device: Any) -> None:
        super()._compute_tables(device)
        positions = self._tower.patch_embed.pos_emb
        positions.time_position_embeddings = positions.compute_pos_embed().to(device)
