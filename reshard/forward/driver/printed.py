"""What a job gets from the flags that `reshard args` prints. A setting that they do not say has Megatron's default."""

import ast
from collections.abc import Sequence
from typing import Any

from reshard.forward.arguments import KDA_GATES
from reshard.layer_pattern import parse_pattern

# Megatron-LM's command line has none of these. Only a script or another loader can set them.
NO_FLAG = ("softmax_scale", "beta_fast", "beta_slow", *KDA_GATES)
_TURNS_OFF = {"--disable-bias-linear": "add_bias_linear", "--no-rope-fusion": "apply_rope_fusion"}
_LONGEST_PATTERN = 100_000


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """The arguments that these words set."""
    args: dict[str, Any] = {}
    for flag, texts in _by_flag(words).items():
        name = flag.removeprefix("--").replace("-", "_")
        values = [value_of(text, _LONGEST_PATTERN) for text in texts]
        if flag in _TURNS_OFF:
            args[_TURNS_OFF[flag]] = False
        elif not values:
            args[name.removeprefix("no_")] = not name.startswith("no_")
        elif len(values) == 1:
            args[name] = values[0]
        else:
            args[name] = values
    return {name: value for name, value in args.items() if name not in NO_FLAG}


def _by_flag(words: Sequence[str]) -> dict[str, list[str]]:
    """Each flag, with the words that follow it."""
    texts: dict[str, list[str]] = {}
    flag = ""
    for word in words:
        if word.startswith("--"):
            flag, equals, text = word.partition("=")
            texts[flag] = [text] if equals else []
        else:
            texts[flag].append(word)
    return texts


def value_of(text: str, most_layers: int) -> Any:
    """The pattern of layers or the literal that a text spells. Any other text stays as it is."""
    pattern = parse_pattern(text, most_layers)
    if pattern is not None:
        return pattern
    try:
        return ast.literal_eval(text.strip())
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text
