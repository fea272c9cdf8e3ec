"""How Megatron Bridge holds per-layer embeddings. Their table is cut by TP, and has no padding."""

from reshard.blocks.layer_inputs import LayerInputs
from reshard.blocks.megatron import MegatronBlock, undivided
from reshard.blocks.parameters import as_named
from reshard.blocks.saved_args import SavedArgs
from reshard.blocks.settings import UnlessDefault
from reshard.sharding import Param

_WIDTH = "per_layer_embed_dim"
_IN_A_LAYER = {
    "layer_input.gate": "per_layer_input_gate.weight",
    "layer_input.out": "per_layer_projection.weight",
    "layer_input.norm": "post_per_layer_input_norm.weight",
}
_WITH_THE_EMBEDDING = {
    "layer_inputs.table": "per_layer_embedding.weight",
    "layer_inputs.proj": "per_layer_model_proj.weight",
    "layer_inputs.norm": "per_layer_proj_norm.weight",
}


class MegatronLayerInputs(MegatronBlock[LayerInputs]):
    SETTINGS = (
        UnlessDefault(_WIDTH, "layer_inputs.width"),
        UnlessDefault("per_layer_embed_vocab_size", "layer_inputs.tokens"),
    )

    def params(self) -> list[Param]:
        return as_named(self.block, _IN_A_LAYER)

    def first_params(self) -> list[Param]:
        return as_named(self.block, _WITH_THE_EMBEDDING, stateful=("proj",), cut=("table", "proj"))

    def tp_fault(self, tp: int, te: bool) -> str | None:
        block = self.block
        sizes = {
            "rows of the per-layer embeddings": block.tokens,
            "columns of the per-layer embeddings": block.layers * block.width,
        }
        return undivided(tp, sizes)

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.count(_WIDTH) > 0


MEGATRON = MegatronLayerInputs
