"""Drive vLLM through its own LLM class, in one process."""

import functools
import multiprocessing
import os
import signal
import tempfile
from concurrent.futures import ProcessPoolExecutor

import torch
from vllm import LLM, SamplingParams
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.lora.request import LoRARequest
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.model_loader.base_loader import BaseModelLoader
from vllm.model_executor.models import registry
from vllm.v1.engine.core import EngineCore

from tests.engines.inside import strict
from tests.engines.inside.attention import attend
from tests.engines.inside.findings import Findings
from tests.engines.inside.patching import replaces
from tests.engines.inside.vllm import (  # noqa: F401  (each patches vLLM)
    batches,
    layers,
    paged_attention,
    recurrent,
    sessions,
    twins,
)

WARM = [
    "vllm.entrypoints.common.cli_args",
    "vllm.distributed.elastic_ep.elastic_execute",
    "vllm.model_executor.models.qwen3_5",
    "vllm.v1.worker.cpu_worker",
    "vllm.v1.worker.cpu.standalone_model_runner",
    "vllm.model_executor.models.transformers",
    "vllm.model_executor.models.deepseek_v2",
    "vllm.model_executor.models.qwen3_moe",
    "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors",
    "vllm.model_executor.layers.quantization.modelopt",
    "transformers.models.llama.modeling_llama",
]
OPTIONS = {
    "dtype": "float32",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "max_model_len": 32,
    "enable_prefix_caching": False,
    "use_tqdm_on_load": False,
}
SERVING = {
    "language_model_only": True,
    "max_num_seqs": 1,
    "max_num_batched_tokens": 64,
    "kv_cache_memory_bytes": 1 << 25,
    "disable_log_stats": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}

registry._run_in_subprocess = lambda function: function()  # a new process would lack the stand-ins
EngineCore.shutdown = lambda self: None  # it is slow, and the job's process ends anyway
_create_model = BaseModelLoader.create_model


def _watch_next_model(findings: Findings) -> None:
    @replaces(BaseModelLoader)
    def create_model(self, *args, **kwargs):
        model = _create_model(self, *args, **kwargs)
        layers.stand_in(model)
        strict.watch(model, findings)
        return model


def _count_as_loaded_before_the_cache(findings: Findings) -> None:
    """Some models' caches need a GPU. What stops there is no fault of the checkpoint."""
    load = BaseModelLoader.load_model

    @replaces(BaseModelLoader)
    def load_model(*args, **kwargs):
        model = load(*args, **kwargs)
        findings.loaded = True
        return model


def _logits(llm: LLM, prompt: list[int], request: LoRARequest | None) -> list[list[float]]:
    """The logits at every position of one prompt, sent through the engine's own generate."""
    model = llm.apply_model(lambda model: model)[0]
    outputs = []
    model.register_forward_hook(lambda module, args, output: outputs.append(output.clone()))
    greedy = SamplingParams(max_tokens=1, temperature=0)
    llm.generate({"prompt_token_ids": prompt}, greedy, lora_request=request, use_tqdm=False)
    with torch.inference_mode():
        states = torch.cat(outputs)[: len(prompt)]
        # With LoRA on, the head takes one row for each request.
        return [model.compute_logits(row[None])[0].float().tolist() for row in states]


def serve(findings: Findings, folder: str, prompt: list[int] | None, options: dict, lora: str | None = None) -> None:
    _watch_next_model(findings)
    if not lora:
        _count_as_loaded_before_the_cache(findings)
    llm = LLM(folder, **(OPTIONS | SERVING | options))
    request = None
    if lora:
        fused = options.get("enable_mixed_moe_lora_format", False)
        request = LoRARequest("adapter", 1, lora, is_3d_lora_weight=fused)
        llm.llm_engine.add_lora(request)
    findings.loaded = True
    if prompt:
        findings.logits = _logits(llm, prompt, request)


def _drafted(model: torch.nn.Module, rows: dict) -> dict[str, list[list[float]]]:
    """The draft model's output for these embeddings and hidden states. They are one step, so need no cache."""

    @replaces(Attention)
    def forward(self, query, key, value, **_):
        q = query.unflatten(-1, (self.num_heads, -1))
        k = key.reshape(len(q), self.num_kv_heads, -1)
        v = value.reshape(len(q), self.num_kv_heads, -1)
        return attend(q, k, v, self.impl.scale, self.sliding_window or -1, sinks=self.impl.sinks).flatten(1)

    hidden = torch.tensor(rows["hidden"])
    with torch.inference_mode():
        output = model(None, torch.arange(len(hidden)), hidden, inputs_embeds=torch.tensor(rows["embeddings"]))
    return {"output": output.tolist()}


def _prepare_workers(environment: dict, zeroed: bool = False) -> None:
    """For the plug-in's tests. The weights are not watched, since that would read them whole."""

    @replaces(BaseModelLoader)
    def create_model(self, *args, **kwargs):
        model = _create_model(self, *args, **kwargs)
        layers.stand_in(model)
        if zeroed:  # so that what no loader fills is the same each time
            for parameter in model.parameters():
                parameter.data.zero_()
        return model

    signal.alarm(sessions.PATIENCE)
    os.environ.update(environment)
    sessions.prepare()


def session(findings: Findings, folder: str, options: dict, steps: list[list], environment: dict) -> None:
    """Each step is a method of Session, and its arguments."""
    _prepare_workers(environment)
    llm = LLM(folder, **(OPTIONS | SERVING | options))
    findings.loaded = True
    for name, *arguments in steps:
        try:
            findings.steps.append(getattr(sessions.Session(llm), name)(*arguments))
        except Exception as failure:
            findings.steps.append(f"{type(failure).__name__}: {failure}")
            if name == "logits":  # the engine has died, and would not answer
                break
    llm.llm_engine.engine_core.engine_core.model_executor.shutdown()  # or its workers would outlive the job


def over_http(findings: Findings, words: list[str], requests: list[list], environment: dict) -> None:
    """Start `vllm serve` with these words, and send it each path and body."""
    from tests.engines.inside.vllm import api_server

    _prepare_workers(environment)
    with api_server.serving([*words, *api_server.flags_of(OPTIONS | SERVING)]) as url:
        findings.steps = [api_server.send(url, *request) for request in requests]


def parameters(findings: Findings, folder: str, mtp: bool, options: dict) -> None:
    """The digests of each rank's parameters, with the tower and the draft model. No engine is started."""
    _prepare_workers({}, zeroed=True)
    size = options.get("tensor_parallel_size", 1)
    forking = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor(size, forking) as ranks:
        load = functools.partial(_parameters_of_rank, folder, mtp, options, f"file://{scratch}/store")
        findings.steps = list(ranks.map(load, range(size)))


def _parameters_of_rank(folder: str, mtp: bool, options: dict, store: str, rank: int) -> list[dict[str, str]]:
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    signal.alarm(sessions.PATIENCE)
    config = _parts_config(folder, mtp, options)
    with set_current_vllm_config(config):
        init_worker_distributed_environment(config, rank, store, rank, "gloo")
        models = [get_model(vllm_config=config)]
        if config.speculative_config:
            draft = config.speculative_config.draft_model_config
            models.append(get_model(vllm_config=config, model_config=draft, prefix="" if mtp else "draft_model"))
    return [sessions.digests_of(model) for model in models]


def _parts_config(folder: str, mtp: bool, options: dict) -> VllmConfig:
    VllmConfig._get_standalone_cpu_model_runner_unsupported_features = lambda self: []  # no runner is made here
    if mtp:
        options = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 1}} | options
    return EngineArgs(model=folder, **(OPTIONS | options)).create_engine_config()


def load_parts(findings: Findings, folder: str, mtp: bool, options: dict, rows: dict | None = None) -> None:
    """Load the model with its tower, and the draft model of `--speculative-config '{"method": "mtp"}'`."""
    from vllm.v1.worker.gpu_worker import init_worker_distributed_environment

    if rows:
        options = {"compilation_config": SERVING["compilation_config"]} | options
    config = _parts_config(folder, mtp, options)
    with set_current_vllm_config(config), tempfile.TemporaryDirectory() as scratch:
        init_worker_distributed_environment(config, 0, f"file://{scratch}/store", 0, "gloo")
        _watch_next_model(findings)
        get_model(vllm_config=config)
        if config.speculative_config:
            draft = Findings()
            _watch_next_model(draft)
            model = get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config)
            findings.add_draft(draft)
            if rows:
                findings.drafted = _drafted(model, rows)
    findings.loaded = True
