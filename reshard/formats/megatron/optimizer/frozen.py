"""The weights that a run did not train, though its arguments give no reason."""

from collections.abc import Collection, Mapping
from typing import Any

from reshard.checkpoint.optimizer import roles_of
from reshard.errors import some
from reshard.formats.megatron.optimizer.algorithms import ONLY_MTP
from reshard.formats.megatron.optimizer.roles import trained_by
from reshard.formats.megatron.params import Params


def by_script(params: Params, args: Mapping[str, Any], names: Collection[str]) -> list[str]:
    """The weights that a script froze. `names` are those of the weights and of their state.

    A tensor that no block knows may be a buffer, and does not count.
    """
    trained = trained_by(params, args)
    unknown = {tensor.key for tensor in params.arch.keyed}
    stateless = (name for name in names if "#" not in name and not roles_of(name, names))
    frozen = [name for name in stateless if trained(name) and name not in unknown]
    if args.get(ONLY_MTP):
        of_mtp = tuple(sites[0].logical for sites in params.mtp)
        return [name for name in frozen if name.startswith(of_mtp)]
    return frozen


def notes(params: Params, args: Mapping[str, Any], names: Collection[str]) -> list[str]:
    frozen = by_script(params, args, names)
    if not frozen:
        return []
    return [
        f"The run has no optimizer state for {some(frozen)}. The job that resumes must freeze the same weights, "
        "for which Megatron-LM has no flag."
    ]
