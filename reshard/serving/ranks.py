"""Have all of an engine's ranks take one decision, so that none goes on with other weights than the rest."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch.distributed
from vllm.distributed import get_dp_group, get_pcp_group, get_pp_group, get_tp_group

from reshard.errors import InputError, ReshardError, StorageError
from reshard.serving.served import is_draft


class EngineRanks:
    """The ranks that compute an answer together."""

    def __init__(self, vllm_config: Any, model_config: Any) -> None:
        self._groups = []
        if is_draft(model_config):  # only some ranks hold one, and the main model checks whatever it proposes
            return
        self._groups = [get_tp_group(), get_pcp_group(), get_pp_group()]
        if vllm_config.model_config.is_moe and vllm_config.parallel_config.data_parallel_size > 1:
            self._groups.append(get_dp_group())  # its replicas share out the experts

    def gathered(self, value: object) -> list[Any]:
        """Each rank's value, in the same order on all."""
        values = [value]
        for group in self._groups:
            if group.world_size > 1:
                parts: list[Any] = [None] * group.world_size
                torch.distributed.all_gather_object(parts, values, group=group.cpu_group)
                values = [one for part in parts for one in part]
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """A block that fails on every rank if it fails on any."""
        try:
            yield
        except Exception as error:
            self.gathered(str(error) if isinstance(error, ReshardError) else repr(error))
            raise
        for rank, failure in enumerate(self.gathered(None)):
            if failure is not None:
                raise StorageError(f"Rank {rank} has failed: {failure}")

    def require_alike(self, value: object, refusal: str) -> None:
        if any(other != value for other in self.gathered(value)):
            raise InputError(refusal)
