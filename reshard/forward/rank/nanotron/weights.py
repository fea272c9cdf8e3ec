"""nanotron's parameters under transformers' names, taken apart as nanotron's forward takes their outputs apart."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from reshard.forward.rank.ahead import Extent
from reshard.forward.rank.hf.weights import WHOLE, TensorPart, Weights
from reshard.forward.rank.nanotron.shards import Parameter, find_parameters
from reshard.forward.rank.tensors import Tensor, precision_of
from reshard.storage import Reader

_RENAMED = (
    (r"^model\.token_position_embeddings\.pp_block\.token_embedding\.", "model.embed_tokens."),
    (r"^model\.final_layer_norm\.pp_block\.", "model.norm."),
    (r"^model\.lm_head\.pp_block\.", "lm_head."),
    (r"^model\.decoder\.(\d+)\.pp_block\.", r"model.layers.\1."),
    (r"\.attn\.", ".self_attn."),
    (r"\.router\.", ".gate."),
)


class _View(NamedTuple):
    """One of transformers' tensors, as some rows of a parameter or of one of its experts."""

    parameter: Parameter
    first: int
    shape: tuple[int, ...]
    expert: int | None = None


class NanotronWeights(Weights):
    def __init__(self, store: Reader, config: Mapping[str, Any], interleaved: bool) -> None:
        self._store = store
        self._config = config
        self._interleaved = interleaved
        self._head_size = config["hidden_size"] // config["num_attention_heads"]
        parameters = find_parameters(store).values()
        self._views: dict[str, _View] = {}
        for parameter in parameters:
            self._views.update(self._split(parameter))
        self.shapes = {name: view.shape for name, view in self._views.items()}
        self.precision = precision_of((parameter.slices[0].blob.dtype, parameter.shape) for parameter in parameters)

    def read(self, name: str, out: Tensor, part: TensorPart = WHOLE) -> None:
        view = self._views[name]
        if view.expert is not None:
            stored = out.new_empty(1, *view.parameter.shape[1:])
            view.parameter.read(self._store, view.expert, stored)
            out.copy_(stored[0].T[view.first : view.first + len(out)])
            return
        view.parameter.read(self._store, view.first + (part.rows.start if part.rows else 0), out)
        if self._interleaved and re.search(r"\.[qk]_proj\.", name):
            heads = out.unflatten(0, (-1, self._head_size))
            even_then_odd = [*range(0, self._head_size, 2), *range(1, self._head_size, 2)]
            heads.copy_(heads[:, even_then_odd])

    def extents(self, name: str, part: TensorPart = WHOLE) -> list[Extent]:
        view = self._views[name]
        if view.expert is not None:
            return view.parameter.extents(view.expert, 1)
        rows = range(view.shape[0]) if part.rows is None else part.rows
        return view.parameter.extents(view.first + rows.start, len(rows))

    def _split(self, parameter: Parameter) -> Iterator[tuple[str, _View]]:
        name = parameter.name
        shape = parameter.shape
        for pattern, replacement in _RENAMED:
            name = re.sub(pattern, replacement, name)
        block, merged, name_in_expert = name.partition(".merged_")
        if merged and len(shape) == 3:
            for expert in range(shape[0]):
                for part, first, rows in self._parts(f"{block}.{expert}.{name_in_expert}.weight", shape[2]):
                    yield part, _View(parameter, first, (rows, shape[1]), expert)
        elif shape:
            for part, first, rows in self._parts(name, shape[0]):
                yield part, _View(parameter, first, (rows, *shape[1:]))

    def _parts(self, name: str, rows: int) -> list[tuple[str, int, int]]:
        """The tensors in a matrix of so many rows: the name, the first row and the number of rows of each."""
        if ".qkv_proj." in name:
            queries = self._config["hidden_size"]
            keys = self._config["num_key_value_heads"] * self._head_size
            cuts = {"q": (0, queries), "k": (queries, keys), "v": (queries + keys, rows - queries - keys)}
            return [(name.replace(".qkv_", f".{part}_"), *cut) for part, cut in cuts.items()]
        if ".gate_up_proj." in name:
            cuts = {"gate": (0, rows // 2), "up": (rows // 2, rows - rows // 2)}
            return [(name.replace(".gate_up_", f".{part}_"), *cut) for part, cut in cuts.items()]
        if name in ("model.embed_tokens.weight", "lm_head.weight"):
            rows = min(rows, self._config["vocab_size"])
        return [(name, 0, rows)]
