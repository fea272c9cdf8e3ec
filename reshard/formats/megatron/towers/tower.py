"""How Megatron stores what lies outside the language model: a vision tower and its projector."""

import re
from collections.abc import Iterator, Mapping
from typing import TypeVar

from reshard.formats.megatron.params import Params, by_name
from reshard.formats.megatron.towers import internvit, qwen_vit
from reshard.formats.megatron.towers.base import VIT, Cut, TowerParam
from reshard.layout import Stage
from reshard.loaders import Build
from reshard.sharding import Param, plain
from reshard.vision import Vit

T = TypeVar("T")
LANGUAGE = "language_model."
LAYERS = f"{VIT}decoder.layers."
CUT = {"qwen_vit": qwen_vit.cut}  # by Build.tower
_IN_LAYER = re.compile(re.escape(LAYERS) + r"(?:(\d{1,6})\.)?(.+)")
_OF_A_LAYER = re.compile(r"layers\.(\d+)\.")


def language_prefix(params: Params) -> str:
    return params.build.language if params.arch.vision or params.build.wrapped else ""


def split(state: Mapping[str, T]) -> tuple[dict[str, T], dict[str, T]]:
    """The language model's keys with no prefix, and the tower's with the prefix that a combined model gives them."""
    if "class_token" in state:  # a tower that was saved alone
        return {}, {VIT + key: value for key, value in state.items()}
    bare = ("decoder.", "embedding.", "output_layer.", "mtp.")
    combined = any(key.startswith(LANGUAGE) for key in state)
    language = {}
    tower = {}
    for key, value in state.items():
        outside = combined and not key.startswith((LANGUAGE, *bare))
        if outside or key.startswith(("visual.", "vision.", "vision_", "audio_")):
            tower[key] = value
        else:
            language[key.removeprefix(LANGUAGE)] = value
    return language, tower


def _whole_key(build: Build, name: str) -> str:
    """The key of a tensor of a tower that is kept whole."""
    module, dot, rest = name.partition(".")
    return build.tower + dict(build.moved).get(module, module) + dot + rest


class Tower:
    """A tower's parameters. `heads` are those of a saved tower, dummy ones included."""

    def __init__(self, params: Params, tp: int = 1, heads: int = 0) -> None:
        vision = params.arch.vision
        form = params.build.tower
        self._alone = not params.arch.layers
        self._decoder = params.decoder
        if isinstance(vision, Vit):
            cut = internvit.cut(vision, tp, heads)
        elif vision and form in CUT:
            cut = CUT[form](vision)
        else:
            shapes = vision.shapes if vision else ()
            whole = [plain(_whole_key(params.build, name), f"vision.{name}", shape) for name, shape in shapes]
            cut = Cut(whole, [], 0, "", {})
        of_blocks = by_name(param for block in params.blocks for param in block.outer_params())
        self.single = [*cut.single, *of_blocks.values()]
        self.per_layer = cut.per_layer
        self.layers = cut.layers
        self.logical = cut.logical
        self.tp_sizes = cut.tp_sizes
        self._single = by_name(self.single)
        self._per_layer = by_name(self.per_layer)

    def key(self, name: str) -> str:
        """The key under which a name is saved. A tower that is saved alone has no prefix."""
        return name.removeprefix(VIT) if self._alone else name

    def parameters(self) -> Iterator[tuple[str, Param, str]]:
        """Every parameter, between the prefix of its key and that of its logical tensors."""
        for param in self.single:
            yield "", param, ""
        for layer in range(self.layers):
            for param in self.per_layer:
                yield f"{LAYERS}{layer}.", param, self.logical.format(layer)

    def on_stage(self, stage: Stage) -> Iterator[tuple[str, Param, str]]:
        """The parameters that a stage holds: with the embedding, or with the language layer that they belong to."""
        layers = {self._decoder[number].layer for number in stage.layers}
        for prefix, param, logical in self.parameters():
            owner = _OF_A_LAYER.match(logical + param.strips[0].tensor)
            here = int(owner[1]) in layers if owner else stage.embedding
            if here:
                yield prefix, param, logical

    def find(self, key: str) -> TowerParam | None:
        """The parameter that is saved under this key, if the tower has one."""
        if key not in self._single and key.startswith("visual."):
            key = f"visual.{key}"  # Megatron Bridge has this prefix once where ms-swift has it twice
        if key in self._single:
            return TowerParam(self._single[key], "")
        match = _IN_LAYER.fullmatch(key)
        if not match:
            return None
        layer, name = match.groups()
        if name not in self._per_layer or int(layer or 0) >= self.layers:
            return None
        if layer is None:
            return TowerParam(self._per_layer[name], self.logical, (self.layers,))
        return TowerParam(self._per_layer[name], self.logical.format(int(layer)))
