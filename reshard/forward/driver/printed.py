"""What a job gets from the flags that `reshard args` prints. A setting that they do not say has Megatron's default."""

import ast
import operator
from collections.abc import Sequence
from typing import Any

# Megatron-LM's command line has none of these. Only a script or another loader can set them.
KDA = ("kda_safe_gate", "kda_lower_bound", "kda_two_stage_gates")
NO_FLAG = ("softmax_scale", "beta_fast", "beta_slow", *KDA)
_OFF = {"--disable-bias-linear": "add_bias_linear", "--no-rope-fusion": "apply_rope_fusion"}
_LONGEST_LIST = 100_000


def read_flags(words: Sequence[str]) -> dict[str, Any]:
    """The arguments that these words set."""
    texts: dict[str, list[str]] = {}
    for word in words:
        if word.startswith("--"):
            flag, equals, text = word.partition("=")
            following = texts[flag] = [text] if equals else []
        else:
            following.append(word)
    args: dict[str, Any] = {}
    for flag, values in texts.items():
        name = flag.removeprefix("--").replace("-", "_")
        if flag in _OFF:
            args[_OFF[flag]] = False
        elif not values:
            args[name.removeprefix("no_")] = not name.startswith("no_")
        elif len(values) == 1:
            args[name] = value_of(values[0], _LONGEST_LIST)
        else:
            args[name] = [value_of(text, _LONGEST_LIST) for text in values]
    return {name: value for name, value in args.items() if name not in NO_FLAG}


def value_of(text: str, most: int) -> Any:
    """A number, or a pattern of at most so many layers, such as "[0]+([1,0]*3)". Any other text stays as it is."""
    try:
        return _arithmetic(ast.parse(text.strip(), mode="eval").body, most)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return text


def _arithmetic(node: ast.expr, most: int) -> Any:
    if not isinstance(node, ast.BinOp):
        return ast.literal_eval(node)
    operands = _arithmetic(node.left, most), _arithmetic(node.right, most)
    operation = {ast.Add: operator.add, ast.Mult: operator.mul}.get(type(node.op))
    if not operation or operation(*(len(one) if type(one) is list else operator.index(one) for one in operands)) > most:
        raise ValueError("not a pattern of layers")
    return operation(*operands)
