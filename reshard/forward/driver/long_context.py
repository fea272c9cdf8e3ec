"""How far the probes of attention go. They follow the settings of both sides, so that either's can show."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard.forward import configs
from reshard.forward.records import LongContext
from reshard.forward.request import Side

FAR_ROWS = 24
MOST_POSITIONS = 1 << 24  # fp32 holds no more of them
LONGEST_WINDOW = 1 << 20  # its probe takes 64 MiB
_USUAL_CONTEXT = 4096  # for a model that names none
_ORIGINAL = "original_max_position_embeddings"
_WINDOWS = {"sliding_window": "sliding window", "attention_chunk_size": "attention chunk"}


class Built(NamedTuple):
    """A side, with its language model's config as transformers completes it."""

    side: Side
    settings: configs.Config

    @property
    def context(self) -> int:
        """The most tokens that it is meant for."""
        stated = self.side.megatron_args.get("max_position_embeddings") or self.settings.get("max_position_embeddings")
        return int(stated or _USUAL_CONTEXT)

    @property
    def windows(self) -> dict[int, str]:
        """By size, the windows and chunks that limit its attention within its context."""
        found = {}
        # A class that the check has never met may not heed layer_types.
        if self.side.is_guessed or set(self.settings.get("layer_types") or ()) != {"full_attention"}:
            found = {self.settings[key]: words for key, words in _WINDOWS.items() if self.settings.get(key)}
        if reach := self.side.megatron_args.get("window_size"):
            found[reach[0] + 1] = "sliding window"  # Megatron counts the tokens before the current one
        return {size: words for size, words in found.items() if 0 < size < self.context}


def plan(reference: Built, target: Built) -> LongContext:
    """The probes of a comparison."""
    sides = (reference, target)
    positions = max(end for built in sides for end in _ends(built))
    # An indexer must choose all the rows, since rounding would tip its near ties.
    rows = min(FAR_ROWS, *(_most_picks(built) or FAR_ROWS for built in sides))
    longest = min(LONGEST_WINDOW, _shared_context(reference, target), _shared_context(target, reference))
    windows = {size for built in sides for size in built.windows if size < longest}
    if any(built.settings.get("compress_rates") for built in sides):  # its core takes whole sequences only
        windows = set()
    return LongContext(min(max(positions, 2), MOST_POSITIONS), max(rows, 2), tuple(sorted(windows)))


def scalings(settings: configs.Config) -> list[Mapping[str, Any]]:
    """RoPE's settings: the model's, or those of each type of layer."""
    rope = settings.get("rope_parameters") or {}
    return [of_type for of_type in rope.values() if isinstance(of_type, Mapping)] or [rope]


def _ends(built: Built) -> Iterator[int]:
    """The side's context, and the longer ones that its scalings are for."""
    yield built.context
    for rope in scalings(built.settings):
        kind = rope.get("rope_type") or ""
        original = rope.get(_ORIGINAL) or built.context
        if kind == "yarn":
            yield int(original * (rope.get("factor") or 1))
        elif kind == "longrope":
            yield 2 * original
        elif "dynamic" in kind:
            yield int(built.context * max(2, rope.get("factor") or 1))


def _most_picks(built: Built) -> int | None:
    """How many tokens sparse attention chooses for each."""
    return built.side.megatron_args.get("dsa_indexer_topk") or built.settings.get("index_topk")


def _shared_context(built: Built, other: Built) -> int:
    """The longest sequence for which a side answers to the other.

    A run with no window may be exported under a config with one that its sequences never filled.
    """
    args = built.side.megatron_args
    if args.get("seq_length") and not args.get("window_size") and not other.side.is_megatron:
        return int(min(built.context, args["seq_length"]))
    return built.context
