"""Have transformers' own loader judge a checkpoint's index. It runs on the meta device, so no weight is read."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from reshard.errors import some
from reshard.forward.rank.hf.names import layer_of
from reshard.forward.rank.tensors import Tensor
from reshard.forward.records import Mismatch

# The stored tensors that make one of the model's, from top to bottom; or such a list for each of its experts.
Parts = list[str] | list[list[str]]
_JOINS: dict[Any, Callable[..., Any]] = {torch.cat: np.concatenate, torch.stack: np.stack}
_KEEPS_THE_ORDER = (torch.Tensor.to, torch.Tensor.contiguous, torch.Tensor.detach, torch.Tensor.requires_grad_)


class _WithOrigins(torch.Tensor):  # type: ignore[misc]
    """A tensor with no values, which knows the stored tensors that it was joined from."""

    # Their names, arranged as they are, with one cell for each. None once anything else has moved its values.
    origins: Any = None

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        if func in _KEEPS_THE_ORDER and isinstance(result, cls):
            result.origins = getattr(args[0], "origins", None)
        elif func in _JOINS:
            parts = [getattr(part, "origins", None) for part in args[0]]
            axis = args[1] if len(args) > 1 else (kwargs or {}).get("dim", 0)
            if all(part is not None for part in parts):
                result.origins = _JOINS[func](parts, axis)
        return result


class _UnreadTensor:
    """Stands for the safetensors slice of one stored tensor."""

    def __init__(self, name: str, shape: tuple[int, ...]) -> None:
        self._name = name
        self._shape = shape

    def __getitem__(self, everything: Any) -> "_UnreadTensor":
        return self

    def to(self, device: Any, dtype: Any) -> Tensor:
        tensor = torch.empty(self._shape, dtype=dtype, device="meta").as_subclass(_WithOrigins)
        tensor.origins = np.full((1,) * len(self._shape), self._name, dtype=object)
        return tensor


def judge(model: Any, shapes: Mapping[str, tuple[int, ...]], places: Mapping[str, Parts]) -> list[Mismatch]:
    """What from_pretrained would report of these stored tensors, or else where it puts them otherwise than `places`.

    `model` is on the meta device, and is of no use afterwards. `places` goes by its names.
    """
    report = _load(model, shapes)
    return list(_refusals(report)) or list(_misplaced(model, places))


def by_expert(stored: list[tuple[int | None, str]]) -> Parts:
    """The parts of a tensor, from each one's name and any expert that it belongs to."""
    rows: dict[int | None, list[str]] = {}
    for expert, name in stored:
        rows.setdefault(expert, []).append(name)
    return rows[None] if None in rows else list(rows.values())


def by_outer_name(places: Mapping[str, Parts], part: Any, outer: Any) -> dict[str, Parts]:
    """Places that go by the names in a part of a model, under the names in the whole."""
    paths = {module: path for path, module in outer.named_modules()}
    renamed = {}
    for name, parts in places.items():
        path, _, leaf = name.rpartition(".")
        renamed[f"{paths[part.get_submodule(path)]}.{leaf}"] = parts
    return renamed


def _load(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> Any:
    """Take those steps of from_pretrained that decide what a stored name means. The others would allocate weights."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    rules = get_model_conversion_mapping(model)
    settings = LoadStateDictConfig(device_map={"": "meta"}, dtype=model.dtype, weight_mapping=rules)
    stored = {name: _UnreadTensor(name, shape) for name, shape in shapes.items()}
    report, _ = convert_and_load_state_dict_in_model(model, stored, settings)
    model.tie_weights(missing_keys=report.missing_keys, recompute_mapping=False)
    model._adjust_missing_and_unexpected_keys(report)
    return report


def _refusals(report: Any) -> Iterator[Mismatch]:
    names_by_fault = {
        "cannot convert the stored tensors into": report.conversion_errors,
        "finds no stored tensor for": report.missing_keys - report.conversion_errors.keys(),
        "has no place for": report.unexpected_keys,
        "finds another shape than it needs for": [name for name, _, _ in report.mismatched_keys],
    }
    for fault, found in names_by_fault.items():
        if names := sorted(found):
            yield Mismatch(layer_of(names[0]), "load", None, f"transformers {fault} {some(names)}.")


def _misplaced(model: Any, places: Mapping[str, Parts]) -> Iterator[Mismatch]:
    loaded = model.state_dict(keep_vars=True)
    for name, parts in places.items():
        wanted = np.array(parts, dtype=object)
        origins = getattr(loaded[name], "origins", None)
        if origins is None or not _lie_alike(origins, wanted):
            message = f"transformers does not fill {name!r} with {some(wanted.ravel())}, as the check does."
            yield Mismatch(layer_of(name), "load", None, message)


def _lie_alike(origins: Any, wanted: Any) -> bool:
    """Whether two arrangements of names are the same, but for axes of one cell at their ends."""
    axes = max(origins.ndim, wanted.ndim)
    padded = [names.reshape(names.shape + (1,) * (axes - names.ndim)) for names in (origins, wanted)]
    return bool(np.array_equal(*padded))
