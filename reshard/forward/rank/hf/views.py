"""Stored tensors under the names and shapes of transformers' classes, where a checkpoint's own differ."""

import itertools
from collections.abc import Mapping
from typing import Any

import torch

from reshard.forward import configs
from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.hf.adapted import AdaptedWeights
from reshard.forward.rank.hf.edited import Edited
from reshard.forward.rank.hf.weights import WHOLE, TensorPart, Tensors, Weights
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import RunSpec
from reshard.forward.request import Side

_OPENGVLAB_PARTS = {
    "vision_model.": "vision_tower.",
    "mlp1.0.": "multi_modal_projector.layer_norm.",
    "mlp1.1.": "multi_modal_projector.linear_1.",
    "mlp1.3.": "multi_modal_projector.linear_2.",
}
_OPENGVLAB_WORDS = {
    "class_embedding": "cls_token",
    "position_embedding": "position_embeddings",
    "patch_embedding": "patch_embeddings.projection",
    "layers": "layer",
    "norm1": "layernorm_before",
    "norm2": "layernorm_after",
    "attn": "attention",
    "proj": "projection_layer",
    "ls1": "lambda_1",
    "ls2": "lambda_2",
}


def open_weights(side: Side, run: RunSpec) -> Tensors:
    """A side's tensors, with its adapter and its edits applied."""
    weights: Tensors = Weights(side)
    if side.adapter:
        weights = AdaptedWeights(weights, side, run)
    if any(side.edits):
        weights = Edited(weights, side, run)
    if configs.model_type(side.config).opengvlab:
        return _OpenGVLab(weights)
    if configs.model_type(side.config).fused_qkv:
        return _QkvApart(weights, side.sizes.heads, side.sizes.kv_heads)
    if configs.model_type(side.config).experts_by_input:
        return _ExpertsByInput(weights, side.sizes.hidden, side.sizes.expert_ffn)
    return weights


class Renamed:
    """Tensors under their names in memory, by transformers' own rules. What it joins when it loads stays apart."""

    def __init__(self, stored: Tensors, model: Any, of_mtp: Mapping[str, str], is_guessed: bool = False) -> None:
        """`of_mtp` gives new names to the tensors of MTP layers, before any rule does."""
        may_rename = is_guessed or configs.model_type({"model_type": model.config.model_type}).renamed
        rules = _renaming_rules(model) if may_rename else []
        in_memory = model.state_dict().keys() if rules else ()
        self._stored = stored
        self.precision = stored.precision
        self.origins = {}
        for name in stored.shapes:
            new = of_mtp.get(name, name)
            if not new.startswith("mtp."):
                for rule in rules:
                    new = rule.rename_source_key(new)[0]
            if name in in_memory and new not in in_memory and name not in of_mtp:  # the loader leaves these alone too
                new = name
            self.origins[new] = name
        self.shapes = {new: stored.shapes[name] for new, name in self.origins.items()}

    def read(self, name: str, out: Tensor, part: TensorPart = WHOLE) -> None:
        self._stored.read(self.origins[name], out, part)

    def extents(self, name: str, part: TensorPart = WHOLE) -> list[Extent]:
        return self._stored.extents(self.origins[name], part)


class _OpenGVLab:
    """OpenGVLab's tower under transformers' names. It stores all of Q, then of K, then of V in one tensor."""

    def __init__(self, stored: Tensors) -> None:
        self._stored = stored
        self.precision = stored.precision
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._origins: dict[str, tuple[str, int | None]] = {}
        for name, shape in stored.shapes.items():
            native = name if name.startswith("language_model.") else _native_name(name)
            if ".qkv." not in native:
                self.shapes[native] = shape
                self._origins[native] = (name, None)
                continue
            for third, letter in enumerate("qkv"):
                projection = native.replace(".qkv.", f".{letter}_proj.")
                self.shapes[projection] = (shape[0] // 3, *shape[1:])
                self._origins[projection] = (name, third)

    def read(self, name: str, out: Tensor, part: TensorPart = WHOLE) -> None:
        origin, third = self._origins[name]
        if third is None:
            self._stored.read(origin, out, part)
            return
        fused = out.new_empty(self._stored.shapes[origin])
        self._stored.read(origin, fused)
        out.copy_(fused[third * len(out) : (third + 1) * len(out)])

    def extents(self, name: str, part: TensorPart = WHOLE) -> list[Extent]:
        origin, _ = self._origins[name]
        return self._stored.extents(origin, part)


class _QkvApart:
    """A query_key_value as the three projections that transformers cuts from it: all of Q, then of K, then of V."""

    def __init__(self, stored: Tensors, heads: int, kv_heads: int) -> None:
        self._stored = stored
        self.precision = stored.precision
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._origins: dict[str, tuple[str, range]] = {}
        for name, shape in stored.shapes.items():
            if ".query_key_value." not in name:
                self.shapes[name] = shape
                continue
            size = shape[0] // (heads + 2 * kv_heads)
            edges = (0, heads * size, (heads + kv_heads) * size, shape[0])
            for letter, (top, end) in zip("qkv", itertools.pairwise(edges), strict=True):
                projection = name.replace(".query_key_value.", f".{letter}_proj.")
                self.shapes[projection] = (end - top, *shape[1:])
                self._origins[projection] = (name, range(top, end))

    def _stored_part(self, name: str, part: TensorPart) -> tuple[str, TensorPart]:
        if name not in self._origins:
            return name, part
        origin, rows = self._origins[name]
        if part.rows is not None:
            rows = rows[part.rows.start : part.rows.stop]
        return origin, part._replace(rows=rows)

    def read(self, name: str, out: Tensor, part: TensorPart = WHOLE) -> None:
        origin, stored_part = self._stored_part(name, part)
        self._stored.read(origin, out, stored_part)

    def extents(self, name: str, part: TensorPart = WHOLE) -> list[Extent]:
        return self._stored.extents(*self._stored_part(name, part))


class _ExpertsByInput:
    """Qwen3-VL's releases store experts as [inputs, outputs]. Like transformers, this tells so by their shape."""

    def __init__(self, stored: Tensors, hidden: int, width: int) -> None:
        self._stored = stored
        self.precision = stored.precision
        self.shapes = dict(stored.shapes)
        wanted = {"gate_up_proj": (2 * width, hidden), "down_proj": (hidden, width)}
        for name, shape in stored.shapes.items():
            for leaf, (outputs, inputs) in wanted.items():
                if name.endswith(f".experts.{leaf}") and shape[1:] == (inputs, outputs):
                    self.shapes[name] = (shape[0], outputs, inputs)

    def read(self, name: str, out: Tensor, part: TensorPart = WHOLE) -> None:
        if self.shapes[name] == self._stored.shapes[name]:
            self._stored.read(name, out, part)
            return
        flipped = torch.empty(out.mT.shape, dtype=out.dtype)
        self._stored.read(name, flipped, part)
        out.copy_(flipped.mT)

    def extents(self, name: str, part: TensorPart = WHOLE) -> list[Extent]:
        return self._stored.extents(name, part)


def _renaming_rules(model: Any) -> list[Any]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightRenaming

    return [rule for rule in get_model_conversion_mapping(model, add_legacy=False) if type(rule) is WeightRenaming]


def _native_name(name: str) -> str:
    for start, native_start in _OPENGVLAB_PARTS.items():
        if name.startswith(start):
            name = native_start + name.removeprefix(start)
    return ".".join(_OPENGVLAB_WORDS.get(word, word) for word in name.split("."))
