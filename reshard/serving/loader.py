"""vLLM's --load-format reshard. Every worker imports this file, so the rest of reshard waits until it is used."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from reshard.errors import InputError


class ReshardLoader(BaseModelLoader):  # type: ignore[misc]
    """Takes the weights from the source that --model-loader-extra-config names, and none from the model."""

    def __init__(self, load_config: Any) -> None:
        super().__init__(load_config)
        usual = copy.copy(load_config)
        usual.load_format = "auto"
        usual.model_loader_extra_config = {}
        self._usual = DefaultModelLoader(usual)
        self._loaded_as: str | None = None

    @property
    def _request(self) -> Any:
        """An update changes this, so that whatever vLLM loads again later is of the same step."""
        return self.load_config.model_loader_extra_config

    def download_model(self, model_config: Any) -> None:
        """There is nothing to download."""

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        speculation = vllm_config.speculative_config
        if speculation and model_config.model != speculation.target_model_config.model:  # a draft model of its own
            return self._usual.load_model(vllm_config, model_config, prefix)
        return super().load_model(vllm_config, model_config, prefix)

    def load_weights(self, model: Any, model_config: Any) -> None:
        from reshard.serving import weights

        loaded = weights.fill(get_current_vllm_config(), model_config, model, self._request)
        if model_config.quantization is None:  # as vLLM's own loader does
            self._usual.track_weights_loading(model, loaded)
        self._loaded_as = model_config.model

    def reload_model(
        self, vllm_config: Any, model_config: Any, model: Any, *, is_checkpoint_format: bool = True
    ) -> None:
        """For `reload_weights`, as after a sleep that has discarded them."""
        from reshard.serving import weights

        if not is_checkpoint_format:
            raise InputError("reshard gives weights as a checkpoint holds them. Leave out is_checkpoint_format.")
        if self._loaded_as in (None, model_config.model):
            device = torch.device(self.load_config.device or vllm_config.device_config.device)
            weights.replace(vllm_config, model_config, model, self._request, device)
            return
        with weights.blocked_on_failure(model):  # the caller has named another model, with weights_path
            self._usual.reload_model(vllm_config, model_config, model)

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, Any]]:
        """Whole tensors, for the parts of vLLM that pick some out. One rank alone may ask."""
        from reshard.serving import weights

        return weights.whole_tensors(model_config, self._request)
