"""vLLM's weight-transfer backend `reshard`, whose update is a path."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer.base import WeightTransferEngine, WeightTransferInitInfo, WeightTransferUpdateInfo

from reshard.serving import NAME, weights
from reshard.serving.served import SOURCE_KEY
from reshard.sources.locations import protocol

_STORE_OPTIONS = "src_options"


@dataclass
class SourceUpdate(WeightTransferUpdateInfo):  # type: ignore[misc]
    request: dict[str, Any]  # as --model-loader-extra-config


class ReshardTransfer(WeightTransferEngine):  # type: ignore[misc]
    """Each worker reads its own part. One `update_weights` is a whole update."""

    init_info_cls = WeightTransferInitInfo
    update_info_cls = SourceUpdate

    def init_transfer_engine(self, init_info: Any) -> None:
        """There is no sender to connect to."""

    def start_weight_update(self) -> None:
        """vLLM's own preparation changes weights, so it waits until the source has been accepted."""

    def parse_update_info(self, update_dict: dict[str, Any]) -> SourceUpdate:
        return SourceUpdate(update_dict)

    def receive_weights(self, update_info: SourceUpdate) -> None:
        load_config = self.vllm_config.load_config
        is_ours = load_config.load_format == NAME
        request = update_info.request
        if is_ours:
            request = _with_store_options(request, load_config.model_loader_extra_config)
        with torch.no_grad():
            weights.replace(self.vllm_config, self.model_config, self.model, request, self.device)
        if is_ours and self.model_config is self.vllm_config.model_config:
            load_config.model_loader_extra_config = request

    def finish_weight_update(self) -> None:
        weights.require_unmixed(self.model)

    def shutdown(self) -> None:
        """Each update has closed its source."""


def _with_store_options(request: dict[str, Any], earlier: dict[str, Any]) -> dict[str, Any]:
    """A store's endpoint and keys need not be sent again. Every other option is of one checkpoint."""
    if _STORE_OPTIONS not in earlier or protocol(str(request.get(SOURCE_KEY))) != protocol(earlier[SOURCE_KEY]):
        return request
    return {_STORE_OPTIONS: earlier[_STORE_OPTIONS]} | request
