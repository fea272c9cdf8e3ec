"""The parameters of Megatron's usual modules, from which the blocks make theirs."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping

from reshard.blocks.base import Block
from reshard.pieces import Shape
from reshard.sharding import Param, Section, plain, whole


def norm(name: str, tensor: str, size: int, local_name: str = "") -> Param:
    """A norm's weight. It has a `local_name` where Transformer Engine holds it inside a linear layer."""
    param = Param(name, (whole(tensor, size),), local_name=local_name)
    if name.endswith("layer_norm_weight"):
        return param
    return dataclasses.replace(param, extra_state="te")


def column_weight(module: str, sections: Iterable[Section], columns: int) -> Param:
    return Param(f"{module}.weight", tuple(sections), (columns,), "column", extra_state="always")


def column_parallel(module: str, sections: Iterable[Section], columns: int, bias: bool = False) -> Iterator[Param]:
    weight = column_weight(module, sections, columns)
    yield weight
    if bias:
        yield Param(f"{module}.bias", weight.suffixed(".bias").sections, (), "column")


def row_parallel(module: str, tensor: str, shape: Shape, bias: bool = False) -> Iterator[Param]:
    yield Param(f"{module}.weight", (whole(tensor, shape[0]),), shape[1:], "row", extra_state="always")
    if bias:
        yield plain(f"{module}.bias", f"{tensor}.bias", shape[:1])


def as_named(
    block: Block, names: Mapping[str, str], prefix: str = "", stateful: Collection[str] = (), cut: Collection[str] = ()
) -> list[Param]:
    """Those of the block's weights that `names` has, each unchanged under the prefix and its name there.

    `stateful` are those with an _extra_state under Transformer Engine, and `cut` those whose rows TP cuts. Both go by
    the last word of the logical name.
    """
    params = []
    for weight in (*block.weights(), *block.model_weights()):
        if weight.name not in names:
            continue
        last_word = weight.name.rpartition(".")[2]
        param = dataclasses.replace(
            plain(prefix + names[weight.name], weight.name, weight.shape),
            parallel="column" if last_word in cut else "replicated",
            extra_state="te" if last_word in stateful else "never",
            integer=weight.integer,
        )
        params.append(param)
    return params
