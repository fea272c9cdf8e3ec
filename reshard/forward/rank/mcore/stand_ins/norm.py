"""Zero-centred norms, which megatron-core leaves to Transformer Engine and Apex."""

from typing import Any

from reshard.forward.rank.mcore.stand_ins.layers import with_norms


def adapt(spec: Any, config: Any, te: bool, first: int) -> None:
    if not te:
        vars(spec).update(vars(with_norms(spec)))
