"""How Megatron Bridge holds convolutions after attention and the MLP."""

from reshard.blocks.megatron import MegatronBlock, Support
from reshard.blocks.parameters import as_named
from reshard.blocks.settings import UnlessDefault
from reshard.blocks.short_conv import ShortConv
from reshard.sharding import Param

_NAMES = {"attn_conv": "self_attention.out_conv_weight", "mlp_conv": "mlp_conv_weight"}


class MegatronShortConv(MegatronBlock[ShortConv]):
    SETTINGS = (UnlessDefault("inkling2_sconv_kernel_size", "short_conv.taps", "sconv_kernel_size"),)
    SUPPORT = Support(local_spec=False, provider=False)

    def params(self) -> list[Param]:
        return as_named(self.block, _NAMES)


MEGATRON = MegatronShortConv
