"""A config as transformers resolves it, and which of its settings a forward check can put to work."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from reshard.config import flattened
from reshard.families.borrowed import ABSENT
from reshard.families.family import Config
from reshard.families.unmapped import HARMLESS, transformers_heeds
from reshard.model import Arch

_SHAPES = ("head_dim", "attention_bias", "qkv_bias", "mlp_bias", "max_window_layers")  # harmless, and yet read
_OF_TRAINING = re.compile(r"dropout|pdrop|_loss|initializer|_token_id")
_LONGEST_WINDOW = 1 << 20  # that the forward check probes
_INDEXED = ("dsa.", "csa.")


class Resolved(NamedTuple):
    """What transformers makes of a config. Without transformers at hand, that is the config as it stands."""

    architecture: str
    values: Config
    aliases: Mapping[str, str] = {}  # from another name of a key, to the key
    in_model: Collection[str] = ()  # the words of its model's code
    in_config: Collection[str] = ()  # and of its config's, which may derive one key from another
    rope_in_pairs: bool = False  # its code seems to turn neighbouring values, and not the halves of a head

    def beyond(self, config: Config) -> dict[str, Any]:
        """The keys under which a family reads from the config what transformers does."""
        values = {**ABSENT, **self.values}
        if type(values.get("hidden_size")) is int:  # a type with no dense MLP has no width for one
            values.setdefault("intermediate_size", 4 * values["hidden_size"])
        values |= {alias: values[key] for alias, key in self.aliases.items() if key in values}
        if config.get("rope_scaling") and "rope_scaling" not in self.values:  # it has joined rope_parameters
            values["rope_scaling"] = None
        matter = {key: value for key, value in values.items() if key not in HARMLESS or key in _SHAPES}
        return {key: value for key, value in matter.items() if key not in config or config[key] != value}

    def judged(self, arch: Arch, config: Config) -> list[str]:
        """The keys that the family does not read, and that transformers may: the forward check answers for them."""
        added = self.beyond(config)
        return [name for name in arch.unmapped if name in added or self._is_read(name) or _leaf(name) in self.in_config]

    def idle(self, arch: Arch) -> list[str]:
        """The settings that may be at rest throughout a forward check, and at work for another input."""
        unread = [name for name in arch.unmapped if self._is_read(name) and not self._is_mapped_alias(name, arch)]
        idle = [name for name in unread if _may_be_a_limit(name, arch)]
        if arch.glu_limit:
            idle.append("the clamp of the MLP")
        if _LONGEST_WINDOW <= arch.window < arch.max_positions:
            idle.append("sliding_window")
        if any(name.startswith(_INDEXED) for name in arch.block_fields):
            idle.append("the indexer's choice among tokens")
        return idle

    def _is_read(self, name: str) -> bool:
        names = self._names_of(_leaf(name))
        return transformers_heeds("", name) or any(one in self.in_model for one in names)

    def _is_mapped_alias(self, name: str, arch: Arch) -> bool:
        return any(other not in arch.unmapped for other in self._names_of(name))

    def _names_of(self, name: str) -> set[str]:
        key = self.aliases.get(name, name)
        return {key, *(alias for alias, meant in self.aliases.items() if meant == key)}


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _may_be_a_limit(name: str, arch: Arch) -> bool:
    value = arch.unmapped[name]
    if name == "moe_intermediate_size" and value == arch.expert_ffn:  # the shapes prove it
        return False
    return _is_amount(value) and not _OF_TRAINING.search(name)


def _is_amount(value: object) -> bool:
    """A switch or a word chooses code that every token runs through. An amount may be a limit that none reaches."""
    if isinstance(value, dict):
        return any(map(_is_amount, flattened(value).values()))
    if isinstance(value, list):
        return any(map(_is_amount, value))
    return isinstance(value, int | float) and value not in (0, 1)
