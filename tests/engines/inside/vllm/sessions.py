"""Start vLLM, perhaps on several workers, and take it through a list of steps. Nothing here names reshard's code."""

import hashlib
import os
import time
from collections import Counter

import torch
from vllm import LLM, SamplingParams
from vllm.distributed import get_pp_group
from vllm.model_executor.model_loader import get_model_loader
from vllm.platforms.cpu import CpuPlatform

from tests.engines.inside.patching import replaces

PATIENCE = 120  # seconds. Workers that wait for each other keep their cores busy
_READ = Counter()  # in each worker, the bytes by file
_STATES = []
_preadv = os.preadv
_configure = CpuPlatform.check_and_update_config


def prepare() -> None:
    @replaces(os)
    def preadv(file, *args):
        count = _preadv(file, *args)
        _READ.update({os.readlink(f"/proc/self/fd/{file}"): count})
        return count

    @replaces(CpuPlatform)
    @classmethod
    def check_and_update_config(cls, config):
        _configure(config)
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # a new process would lack the stand-ins


def _record_states(worker) -> None:
    _STATES.clear()
    worker.hook = worker.get_model().register_forward_hook(lambda module, args, output: _STATES.append(output))


def _logits_of_states(worker, count: int):
    worker.hook.remove()
    if not get_pp_group().is_last_rank:
        return None
    with torch.inference_mode():
        logits = worker.get_model().compute_logits(_STATES[0][:count])
    return None if logits is None else logits.float().tolist()


def digests_of(model: torch.nn.Module) -> dict[str, str]:
    digests = {}
    for name, parameter in model.named_parameters():
        dense = parameter.detach().clone(memory_format=torch.contiguous_format)
        digests[name] = hashlib.sha256(dense.reshape(-1).view(torch.uint8).numpy()).hexdigest()
    return digests


def _digests(worker) -> dict[str, str]:
    return digests_of(worker.get_model())


def _addresses(worker) -> list[int]:
    return [parameter.data_ptr() for parameter in worker.get_model().parameters()]


def _picked(worker, key: str) -> list:
    """As vLLM picks out experts after a rank is lost: by a new loader."""
    tensors = get_model_loader(worker.load_config).get_all_weights(worker.model_config, worker.get_model())
    return dict(tensors)[key].float().tolist()


def _take_reads(worker) -> dict:
    reads = dict(_READ)
    _READ.clear()
    return reads


class Session:
    """Each public method is a step."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm

    def logits(self, prompt: list[int]) -> list:
        self._llm.collective_rpc(_record_states)
        self._llm.generate({"prompt_token_ids": prompt}, SamplingParams(max_tokens=1, temperature=0), use_tqdm=False)
        return next(filter(None, self._llm.collective_rpc(_logits_of_states, args=(len(prompt),))))

    def digests(self) -> list[dict[str, str]]:
        """Of each rank's parameters."""
        return self._llm.collective_rpc(_digests)

    def addresses(self) -> list[list[int]]:
        """Of each rank's parameters. Captured graphs hold them, so they must never move."""
        return self._llm.collective_rpc(_addresses)

    def picked(self, key: str) -> list:
        return self._llm.collective_rpc(_picked, args=(key,))[0]

    def reads(self) -> list[dict]:
        """What each rank has read since the last such step."""
        return self._llm.collective_rpc(_take_reads)

    def update(self, *updates: dict | list[dict]) -> None:
        self._llm.start_weight_update()
        for update in updates:
            self._llm.update_weights({"update_info": update})
        self._llm.finish_weight_update()

    def reload(self, path: str | None = None) -> None:
        """vLLM's own reload: by the start's loader, and from a folder if one is given."""
        self._llm.collective_rpc("reload_weights", kwargs={"weights_path": path})

    def clock(self) -> float:
        return time.time()
