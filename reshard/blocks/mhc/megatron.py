"""How Megatron holds hyper-connections."""

from collections.abc import Iterator

from reshard import gap_names
from reshard.blocks.flag_forms import on_by_default
from reshard.blocks.megatron import BlockGap, HybridRole, MegatronBlock, ModuleNames, Support, When
from reshard.blocks.mhc import Mhc
from reshard.blocks.mtp import MERGE_PARTS
from reshard.blocks.parameters import as_named
from reshard.blocks.saved_args import Fields, SavedArgs
from reshard.blocks.settings import Always, Args, Computed, UnlessDefault
from reshard.sharding import Param, Rows, joined

_ON = "enable_mhc_connections"
_LEARNED = "mhc_learned_output_contract"
_EPS_INSIDE = "mhc_norm_eps_inside_sqrt"


class MegatronMhc(MegatronBlock[Mhc]):
    SETTINGS = (
        UnlessDefault("mhc_num_residual_streams", "mhc.streams"),
        UnlessDefault("mhc_sinkhorn_iterations", "mhc.iterations"),
        UnlessDefault(_LEARNED, "mhc.learned_merge", flag=on_by_default),
        Always(_ON, value=True),
        Computed(_LEARNED, flag=on_by_default),  # it must be saved when it is off too
        Always(_EPS_INSIDE, value=True, kept=True),
    )
    MODULES = ModuleNames(
        registered=("hyper_connection.alpha", "hyper_connection.bias", "hyper_connection.mapping_proj"),
        inner="inner_layer.",
    )
    HYBRID = HybridRole(leads=True)
    SUPPORT = Support(local_spec=False, gpt_model=False, stacked=False)

    def params(self) -> list[Param]:
        name = self.block.name
        names = {f"{name}.fn": "mapping_proj.weight", f"{name}.base": "bias"}
        params = as_named(self.block, names, "hyper_connection.")
        for row, stage in enumerate(("pre", "post", "res")):
            scale = joined([Rows(f"{name}.scale", row, 1)])
            params.append(Param(f"hyper_connection.alpha_{stage}", (scale,)))
        return params

    def final_params(self) -> list[Param]:
        return as_named(self.block, {f"merge.{part}": f"decoder.hc_head_{part}" for part in MERGE_PARTS})

    def gaps(self, run: SavedArgs) -> Iterator[BlockGap]:
        if run.flag(_ON) and not run.flag(_EPS_INSIDE):
            yield BlockGap(
                gap_names.MHC_EPSILON_INSIDE,
                When.SAVED_RUN,
                "The run normalised its streams with epsilon outside the root, and transformers has it inside.",
            )

    def computed_args(self) -> Args:
        return {_LEARNED: self.block.learned_merge}

    @classmethod
    def chosen_by(cls, saved: SavedArgs) -> bool:
        return saved.flag(_ON)

    @classmethod
    def computed_fields(cls, saved: SavedArgs) -> Fields:
        if not cls.chosen_by(saved):
            return
        learned = saved.flag(_LEARNED) or not saved.given(_LEARNED)
        yield "mhc.learned_merge", learned
        yield "mtp.apart", learned  # as the published models have it


MEGATRON = MegatronMhc
