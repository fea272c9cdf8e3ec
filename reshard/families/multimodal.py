"""A vision-language family: a tower, and a language model whose config is nested in the whole one's."""

import dataclasses
from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

from reshard.families.family import AS_RELEASED, Config, Family, Field, InMemory, Names, Prefixes
from reshard.families.fields import HEAD_BIAS
from reshard.families.renames import Renames
from reshard.loaders import USUAL, Build
from reshard.model import Arch

_OF_THE_HEAD = ("id2label", "num_labels", HEAD_BIAS)  # a classifier's, which transformers reads from the outer config


@dataclasses.dataclass(frozen=True)
class Multimodal:
    model_type: str
    architecture: str
    text_key: str
    language: Callable[[Config], Family] | None  # from the whole config; None lets the nested one name its family
    tower: Sequence[Field]  # read from vision_config
    prefixes: Sequence[Prefixes]
    tower_names: Sequence[Names] = ()
    joint: Sequence[Field] = ()  # read from the whole config, after both parts
    builds: Sequence[Build] = (USUAL,)
    audio: bool = False  # whether `joint` reads an audio tower
    in_memory: InMemory = AS_RELEASED  # these two add to the language model's
    resaved: Renames = dataclasses.field(default_factory=dict)

    def resolve(self, config: Config, family_of: Callable[[Config], Family]) -> Family:
        """The family of one config: its language model's, with the tower's fields and these prefixes."""
        language = self.language(config) if self.language else family_of(self._text(config))
        fields = (
            _nested(self.text_key, self._text, language.fields),
            _nested("vision_config", lambda whole: whole.get("vision_config") or {}, self.tower),
            *self.joint,
            Field(self._copies, lambda arch: {}),
        )
        return dataclasses.replace(
            language,
            model_type=self.model_type,
            architecture=self.architecture,
            fields=fields,
            prefixes=self.prefixes,
            tower_names=self.tower_names,
            builds=self.builds,
            in_memory=language.in_memory.then(self.in_memory),
            resaved={**language.resaved, **self.resaved},
        )

    def _text(self, config: Config) -> Config:
        """The language model's keys. Older configs are flat. The outer config decides on tying, if it says."""
        nested = config.get(self.text_key)
        text = nested if isinstance(nested, dict) else config
        outer: dict[str, Any] = {"architectures": config.get("architectures")}
        if self.language is None and text is config:
            outer["model_type"] = None
        text.get("tie_word_embeddings")  # mapped, even where it is outranked
        if config.get("tie_word_embeddings") is not None:
            outer["tie_word_embeddings"] = config["tie_word_embeddings"]
        for key in _OF_THE_HEAD:
            if key in config:
                outer[key] = config[key]
        return ChainMap(outer, text)  # type: ignore[arg-type]

    def _copies(self, config: Config, _: Config) -> Config:
        """transformers ignores the language model's keys where the outer config repeats them."""
        nested = config.get(self.text_key)
        if isinstance(nested, dict):
            for key in (*nested, "rope_scaling", "rope_theta", "hidden_size"):
                config.get(key)  # which marks it as read
        return {}


def _nested(key: str, part: Callable[[Config], Config], fields: Sequence[Field]) -> Field:
    def read(config: Config, known: Config) -> Config:
        inner = part(config)
        values = dict(known)
        for field in fields:
            values.update(field.read(inner, values))
        return values

    def write(arch: Arch) -> dict[str, Any]:
        config = {}
        for field in fields:
            config.update({f"{key}.{name}": value for name, value in field.write(arch).items()})
        return config

    return Field(read, write)
