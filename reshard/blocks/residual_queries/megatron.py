"""How Megatron Bridge holds queries over earlier layers."""

from reshard.blocks.megatron import MegatronBlock, Support
from reshard.blocks.parameters import as_named
from reshard.blocks.residual_queries import ResidualQueries
from reshard.blocks.saved_args import SavedArgs
from reshard.blocks.settings import OnlyValue, UnlessDefault
from reshard.layout import Layout
from reshard.sharding import Param

_SPAN = UnlessDefault("inkling2_attn_res_block_size", "residual_queries.span", "n_layers_per_attn_res_block")
_NAMES = {"attn_query": "attn_res_query", "mlp_query": "mlp_res_query", "output_query": "output_res_query"}


class MegatronResidualQueries(MegatronBlock[ResidualQueries]):
    SETTINGS = (_SPAN, OnlyValue("inkling2_attn_res_normalize_values", value=True))
    SUPPORT = Support(local_spec=False, gpt_model=False, stacked=False, provider=False)

    def params(self) -> list[Param]:
        return as_named(self.block, _NAMES)

    def first_params(self) -> list[Param]:
        return as_named(self.block, {"embed_norm": "embed_norm.weight"}, stateful=("embed_norm",))

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if layout.vpp > 1:
            return "Megatron Bridge has no virtual stages for this model. Leave out --vpp."
        if layout.etp > 1:
            return "Megatron Bridge does not cut this model's experts. Use --etp 1."
        return None

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.given(_SPAN.argument)


MEGATRON = MegatronResidualQueries
