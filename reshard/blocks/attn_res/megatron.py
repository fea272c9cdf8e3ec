"""How Megatron Bridge holds attention residuals, in a stack of layers of its own."""

from reshard.blocks.attn_res import AttnRes
from reshard.blocks.flag_forms import no_flag
from reshard.blocks.megatron import HybridRole, MegatronBlock, ModuleNames, Support
from reshard.blocks.parameters import as_named
from reshard.blocks.saved_args import SavedArgs
from reshard.blocks.settings import UnlessDefault
from reshard.layout import Layout, expand, layout_string
from reshard.sharding import Param

SPAN = UnlessDefault("kimi_attn_res_block_size", "attn_res.span", "attn_res_block_size", flag=no_flag)
_MODULES = {"attn_res": "self_attention_res", "mlp_res": "mlp_res"}


class MegatronAttnRes(MegatronBlock[AttnRes]):
    SETTINGS = (SPAN,)
    MODULES = ModuleNames(registered=tuple(f"{module}_" for module in _MODULES.values()))
    HYBRID = HybridRole(leads=True)
    SUPPORT = Support(local_spec=False, gpt_model=False, stacked=False, provider=False, from_settings=False)

    def params(self) -> list[Param]:
        return self._scorer_params(self.block.name, _MODULES[self.block.name])

    def final_params(self) -> list[Param]:
        return self._scorer_params("final_res", "decoder.output_attn_res")

    def _scorer_params(self, name: str, module: str) -> list[Param]:
        names = {f"{name}.norm": f"{module}_norm.weight", f"{name}.score": f"{module}_proj.weight"}
        return as_named(self.block, names)

    def amend(self, params: list[Param]) -> list[Param]:
        """No norm is inside a linear layer, since the mean is taken in the same step as the norm."""
        return [param.renamed(param.local_name, extra_state="te") if param.local_name else param for param in params]

    def layout_fault(self, layout: Layout, starts: list[float]) -> str | None:
        if layout.vpp > 1:
            return "Megatron Bridge has no virtual stages for attention residuals. Leave out --vpp."
        least, longer = divmod(self.arch.layers, layout.pp)
        need = "Megatron Bridge needs one or more whole layers in each stage, each with its attention and its MLP."
        if not least:
            return f"{need} Use --pp {self.arch.layers} or less."
        has_empty_stage = layout.pipeline_layout and not all("t" in stage for stage in expand(layout.pipeline_layout))
        if not has_empty_stage and not any(start % 1 for start in starts):
            return None
        counts = [2 * (least + 1)] * longer + [2 * least] * (layout.pp - longer)
        return f"{need} Use --pipeline-layout '{layout_string(counts)}' with no other placement flag."

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.given(SPAN.argument)


MEGATRON = MegatronAttnRes
