"""What to ask of a class of transformers that the check was not written for, before its layers prove anything."""

import contextlib
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from reshard.errors import InputError
from reshard.forward import configs
from reshard.forward.rank.hf import model as hf
from reshard.forward.rank.runner import replacing
from reshard.forward.rank.tensors import Tensor, seeded
from reshard.forward.records import Mismatch

_CLAMPS = re.compile(r"(clamp(_min|_max)?|clip|hardtanh)_?")
# Bounds outside these only keep a divisor from zero, or a sum within fp16.
_LEAST_BOUND = 1e-3
_GREATEST_BOUND = 6e4


def resolved(config: configs.Config, where: str) -> dict[str, Any]:
    """A config as its class completes it, the name of its language model, and the words in the code of both."""
    import transformers

    kind = str(config.get("model_type"))
    if kind not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} has no model of the type {kind[:80]!r}, so nothing can prove a "
            "guess: a checkpoint's own code is never run. Upgrade transformers, or see docs/adding-a-family.md."
        )
    complete = hf.config_object(config, where)
    if type(complete) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or complete.get_text_config() is not complete:
        raise InputError(f"--family is for plain language models, and transformers' {kind} is none.")
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(complete)]
    return {
        "architecture": model_class.__name__,
        "values": json.loads(complete.to_json_string(use_diff=False)),
        "aliases": dict(complete.attribute_map),
        "in_model": _words(model_class, transformers.PreTrainedModel),
        "in_config": _words(type(complete), transformers.PreTrainedConfig),
        "rope_in_pairs": _turns_pairs(model_class),
    }


def _turns_pairs(model_class: type) -> bool:
    """Whether the RoPE of a class swaps each value with its neighbour. This is a hint, which the check then tests."""
    rotate = getattr(sys.modules[model_class.__module__], "rotate_half", None)
    return rotate is not None and bool(rotate(torch.tensor([1, 2, 3, 4])).tolist() == [-2, 1, -4, 3])


def _words(own: type, base: type) -> set[str]:
    """Every word in the files that define a class, apart from those that all models share."""
    files = {sys.modules[kind.__module__] for kind in own.__mro__ if issubclass(kind, base) and kind is not base}
    return {word for file in files for word in re.findall(r"\w+", inspect.getsource(file))}


def miswired(body: Any, device: Any) -> list[Mismatch]:
    """The check runs each layer once, on the output of the one before. Say so if the decoder itself does otherwise."""
    stages = [*body.layers, getattr(body, hf.ends(body)[1])]
    generator = seeded()
    states = [torch.randn(1, 4, body.config.hidden_size, generator=generator).to(device, body.dtype) for _ in stages]
    order: list[int] = []
    faults: list[Mismatch] = []

    def stand_in(number: int) -> Callable[..., Tensor]:
        def forward(hidden: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
            if number and not torch.equal(hidden, states[number - 1]):
                faults.append(_fault(number - 1, "residual", "is changed by the decoder on its way"))
            if any(isinstance(value, dict | list) for value in (*args, *kwargs.values())):
                faults.append(_fault(number, "inputs", "may hold what another layer has left there"))
            order.append(number)
            return states[number].clone()

        return forward

    with contextlib.ExitStack() as stack:
        for number, stage in enumerate(stages):
            stack.enter_context(replacing(stage, "forward", stand_in(number)))
        body(inputs_embeds=states[-1].clone())
    if order != list(range(len(stages))):
        return [Mismatch(None, "architecture", None, "Its decoder does not run each layer once, and in order.")]
    return faults[:1]


def _fault(layer: int, module: str, what: str) -> Mismatch:
    return Mismatch(layer, module, None, f"Layer {layer}, {module}: it {what}, which no family computes.")


@contextlib.contextmanager
def watching_clamps(number: int, layer: Any, problems: list[Mismatch]) -> Iterator[None]:
    """Report a clamp in a layer's code. No config shows one that is written there, and no prompt need reach it."""
    inside = ["residual"]

    def report(bound: float) -> None:
        message = f"Layer {number}, {inside[-1]}: it clamps values at {bound:g}, which the check cannot exercise."
        problem = Mismatch(number, inside[-1], None, message)
        if problem not in problems:
            problems.append(problem)

    def leave(*args: Any) -> None:
        inside.pop()

    with contextlib.ExitStack() as hooks:
        for name, child in layer.named_children():
            hooks.enter_context(child.register_forward_pre_hook(lambda *args, name=name: inside.append(name)))
            hooks.enter_context(child.register_forward_hook(leave))
        hooks.enter_context(_Clamps(report))
        yield


class _Clamps(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, report: Callable[[float], None]) -> None:
        super().__init__()
        self._report = report

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if _CLAMPS.fullmatch(getattr(func, "__name__", "")) and result.is_floating_point():
            for bound in (*args, *kwargs.values()):
                if type(bound) in (int, float) and _LEAST_BOUND < abs(bound) < _GREATEST_BOUND:
                    self._report(bound)
        return result
