"""Megatron-LM's way of writing one mark for each layer on a command line, such as "[0]+[1]*3"."""

import ast
import math
from typing import Any


def parse_pattern(text: str, most: int) -> int | list[int] | None:
    """The period or the marks that the text gives, or None if it is no pattern of at most so many layers.

    Megatron-LM passes the text to eval. Here it may hold only sums and repeats of whole numbers and of their lists.
    """
    try:
        pattern: int | list[int] = _evaluate(ast.parse(text.strip(), mode="eval").body, most)
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        return None
    return pattern


def _evaluate(node: ast.expr, most: int) -> Any:
    match node:
        case ast.Constant(value=int(value)) if value <= most:
            return value
        case ast.List(elts=items):
            return [int(_evaluate(item, most)) for item in items]
        case ast.BinOp(op=ast.Add() | ast.Mult()):
            left = _evaluate(node.left, most)
            right = _evaluate(node.right, most)
            sizes = [len(operand) if isinstance(operand, list) else operand for operand in (left, right)]
            if isinstance(node.op, ast.Add) and sum(sizes) <= most:
                return left + right
            if isinstance(node.op, ast.Mult) and math.prod(sizes) <= most:
                return left * right
    raise ValueError("not a pattern of layers")
