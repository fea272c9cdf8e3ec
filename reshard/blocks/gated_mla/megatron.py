"""How Megatron Bridge holds gated latent attention. Its sizes are the arguments of the latent attention beneath it."""

from collections.abc import Iterator

from reshard.blocks import attention
from reshard.blocks.gated_mla import GatedMla
from reshard.blocks.megatron import BlockGap, HybridRole, MegatronBlock, ModuleNames, Support, When, undivided
from reshard.blocks.mla.megatron import NORM_EPS, epsilon_gaps
from reshard.blocks.parameters import as_named, row_parallel
from reshard.blocks.saved_args import SavedArgs
from reshard.blocks.settings import Always
from reshard.sharding import Param

_NAMES = {
    "attn.q_down": "q_a_proj.weight",
    "attn.q_down_norm": "q_a_layernorm.weight",
    "attn.q_up": "q_b_proj.weight",
    "attn.kv_down": "kv_a_proj_with_mqa.weight",
    "attn.kv_down_norm": "kv_a_layernorm.weight",
    "attn.kv_up": "kv_b_proj.weight",
    "attn.gate": "g_proj.weight",
}
_CUT = ("q_up", "kv_up", "gate")


class MegatronGatedMla(MegatronBlock[GatedMla]):
    SETTINGS = (Always("position_embedding_type", value="none"),)
    MODULES = ModuleNames(
        registered=tuple(f"self_attention.{name}" for name in (*_NAMES.values(), "o_proj.")),
        input_norm=attention.SEPARATE_NORM,
        stateful=(attention.CORE_ATTENTION,),
    )
    HYBRID = HybridRole("+")
    SUPPORT = Support(local_spec=False, gpt_model=False, stacked=False, provider=False)

    def params(self) -> list[Param]:
        block = self.block
        return [
            *as_named(block, _NAMES, "self_attention.", stateful=("q_down", "kv_down", *_CUT), cut=_CUT),
            *row_parallel("self_attention.o_proj", "attn.out", (block.hidden, block.heads * block.v_dim)),
        ]

    def query_weights(self) -> list[str]:
        return ["attn.q_up"]

    def tp_fault(self, tp: int, te: bool) -> str | None:
        return undivided(tp, {"attention heads": self.block.heads})

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        """Megatron Bridge gives the latent norms the epsilon of the others."""
        for gap in epsilon_gaps(self.arch, NORM_EPS):
            yield gap._replace(when=When.LOADERS_MODEL)
            yield gap._replace(when=When.SAVED_RUN)


MEGATRON = MegatronGatedMla
