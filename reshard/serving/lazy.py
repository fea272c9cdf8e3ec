"""Tensors that are read only once something needs their values, and then only where it needs them.

vLLM hands each rank whole tensors, and the rank narrows them or passes them over. A view of one of these reads nothing,
so a rank fetches just its part, and reshard needs to know nothing of how vLLM shards a model.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from reshard.pieces import Shape
from reshard.planner.windows import Window, whole_window
from reshard.serving.views import StridedView, enclosed

_ATEN = torch.ops.aten


class LazyStorage:
    """What the views of one tensor share."""

    def __init__(self, shape: Shape, read: Callable[[Window], Any]) -> None:
        self._shape = shape
        self._read = read
        self._whole: Any = None

    def pin(self) -> None:
        """Read all of it and keep it, so that it can be changed in place, or outlive its source."""
        if self._whole is None:
            self._whole = self._read(whole_window(self._shape)).clone()

    def values(self, view: StridedView) -> Any:
        if self._whole is not None:
            return self._whole.as_strided(*view)
        window, within = enclosed(view, self._shape)
        return self._read(window).as_strided(*within)


class LazyTensor(torch.Tensor):  # type: ignore[misc]
    """To its users, an ordinary tensor in the host's memory."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # so that results are not made into this class
    _lazy: LazyStorage
    _layout: Any  # the same view, of a tensor with no data

    @staticmethod
    def __new__(cls: type, lazy: LazyStorage, layout: Any) -> Any:
        geometry = {"strides": layout.stride(), "storage_offset": layout.storage_offset()}
        tensor = torch.Tensor._make_wrapper_subclass(cls, layout.shape, dtype=layout.dtype, device="cpu", **geometry)
        tensor._lazy = lazy
        tensor._layout = layout
        return tensor

    def loaded(self) -> Any:
        """Its values, as a plain tensor."""
        if not self.numel():
            return torch.empty(self.shape, dtype=self.dtype, device="cpu")
        view = StridedView(tuple(self.shape), self.stride(), self.storage_offset())
        return self._lazy.values(view).view(self.dtype)

    def pinned(self) -> Any:
        """A plain tensor that shares its memory with every other view."""
        self._lazy.pin()
        return self.loaded()

    # These reach a tensor's memory without an operation that could be intercepted.

    def tolist(self) -> Any:
        return self.loaded().tolist()

    def numpy(self, **options: Any) -> Any:
        return self.pinned().numpy(**options)

    def data_ptr(self) -> Any:
        return self.pinned().data_ptr()

    def untyped_storage(self) -> Any:
        return self.pinned().untyped_storage()

    def __repr__(self, **_: Any) -> str:
        return f"LazyTensor({list(self.shape)}, {self.dtype})"

    @classmethod
    def __torch_dispatch__(cls, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.inplace_view in operation.tags:
            raise NotImplementedError(f"reshard's tensors cannot be reshaped in place, as {operation} would.")
        if operation.is_view and isinstance(args[0], cls):
            return _viewed(operation, args, kwargs)
        if operation is _ATEN.copy_.default and args[0].is_meta:  # vLLM counts elements so, and copies them later
            return args[0]
        if operation._schema.is_mutable:
            for tensor in _written(operation, args, kwargs):
                tensor.pinned()
        plain_args, plain_kwargs = tree_map_only(cls, cls.loaded, (args, kwargs))
        return operation(*plain_args, **plain_kwargs)


def _viewed(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensor, *others = args
    result = operation.decompose(*args, **kwargs)  # `to` and `reshape`, which may copy, come whole in inference mode
    if result is not NotImplemented:
        return result
    if operation is _ATEN.view.dtype and others[0].itemsize != tensor.itemsize:
        return operation(tensor.pinned(), *others)
    layouts = operation(tensor._layout, *others, **kwargs)
    return tree_map(lambda layout: LazyTensor(tensor._lazy, layout), layouts)


def _written(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[LazyTensor]:
    """The lazy tensors that an operation changes."""
    parameters = operation._schema.arguments
    given = kwargs | {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
    written = [given.get(one.name) for one in parameters if one.alias_info and one.alias_info.is_write]
    return [tensor for tensor in tree_leaves(written) if isinstance(tensor, LazyTensor)]
