"""How a rank takes up a nanotron side."""

from reshard.forward.rank.hf.side import dry_run
from reshard.forward.rank.nanotron.runner import NanotronRunner
from reshard.forward.rank.runner import Runner
from reshard.forward.request import Side

__all__ = ["dry_run", "runner_class"]


def runner_class(side: Side) -> type[Runner]:
    return NanotronRunner
