"""Drive SGLang's ModelRunner as its own one-batch benchmark does, with no server."""

import signal

import torch
from sglang.benchmark import model_batch
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.model_loader import get_model, loader
from sglang.srt.server_args import PortArgs, ServerArgs

from tests.engines.inside import strict
from tests.engines.inside.findings import Findings
from tests.engines.inside.patching import replaces
from tests.engines.inside.sglang import adapters, layers, twins  # noqa: F401  (each patches SGLang)

WARM = [
    "sglang.srt.models.registry",
    "sglang.srt.models.deepseek_v2",
    "sglang.srt.models.qwen3_moe",
    "transformers.models.llama.modeling_llama",
]
OPTIONS = {
    "device": "cpu",
    "dtype": "float32",
    "attention_backend": "intel_amx",  # gpt-oss accepts this name; without AMX it becomes torch_native
    "skip_tokenizer_init": True,
    "context_length": 32,
    "max_total_tokens": 1024,
    "max_running_requests": 32,
    "disable_radix_cache": True,
    "log_level": "error",
}

model_batch.get_tokenizer = lambda *_, **__: None
_initialize = loader._initialize_model


def _watch_next_model(findings: Findings) -> None:
    @replaces(loader)
    def _initialize_model(*args, **kwargs):
        model = _initialize(*args, **kwargs)
        layers.stand_in(model)
        strict.watch(model, findings)
        return model


def _count_as_loaded_before_the_cache(findings: Findings) -> None:
    """Some models' caches need a GPU. What stops there is no fault of the checkpoint."""
    allocate = ModelRunner.alloc_memory_pool

    @replaces(ModelRunner)
    def alloc_memory_pool(*args, **kwargs):
        findings.loaded = True
        return allocate(*args, **kwargs)


def _logits(runner, prompt: list[int]) -> list[list[float]]:
    """SGLang gives the last position's logits, so every prefix is a request of one batch."""
    runner.req_to_token_pool.clear()
    runner.token_to_kv_pool_allocator.clear()
    prefixes = [prompt[: last + 1] for last in range(len(prompt))]
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(prompt), None, prefixes, output_len=1)
    return model_batch.extend(requests, runner)[1].float().tolist()


def _start(findings: Findings, folder: str, options: dict):
    _watch_next_model(findings)
    arguments = ServerArgs(model_path=folder, **(OPTIONS | options))
    with twins.pretend_hopper():
        arguments.resolve_once()
    return model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, False)[0].torch_runner


def _drafted(model: torch.nn.Module, rows: dict) -> dict[str, list[list[float]]]:
    """What Qwen4's draft model computes before and after its inner layer, whose attention has no stand-in."""
    embeddings, hidden, inner = (torch.tensor(rows[name]) for name in ("embeddings", "hidden", "inner"))
    merge = model.model.hyper_connection_mixer.float()  # it is built in bf16, whatever the engine's type
    merge.params_dtype = torch.float32
    with torch.inference_mode():
        projected = model._mtp_input_fusion(embeddings, hidden)
        output, _ = merge.mix(inner)
    return {"projected": projected.tolist(), "output": output.tolist()}


def run_script(findings: Findings, script: str, then: str) -> None:
    """`then` is run after a user's script, and leaves what it finds in `found`."""
    from tests.engines.inside.sglang import recipe

    @replaces(loader)
    def _initialize_model(*args, **kwargs):
        model = _initialize(*args, **kwargs)
        layers.stand_in(model)
        return model

    signal.alarm(120)
    findings.steps = recipe.run(script, OPTIONS, then)["found"]


def load_parts(findings: Findings, folder: str, mtp: bool, options: dict, rows: dict | None = None) -> None:
    """Load the model, which always has its tower, and the draft model of `--speculative-algorithm NEXTN`."""
    if not mtp:
        _count_as_loaded_before_the_cache(findings)
    runner = _start(findings, folder, options)
    if mtp:
        draft = Findings()
        _watch_next_model(draft)
        config = ModelConfig.from_server_args(runner.server_args, is_draft_model=True)
        model = get_model(model_config=config, load_config=runner.load_config, device_config=DeviceConfig("cpu"))
        findings.add_draft(draft)
        if rows:
            findings.drafted = _drafted(model, rows)
    findings.loaded = True


def serve(findings: Findings, folder: str, prompt: list[int] | None, options: dict, lora: str | None = None) -> None:
    if lora:
        options = {"lora_paths": [lora], "lora_backend": "torch_native"} | options
    else:
        _count_as_loaded_before_the_cache(findings)
    runner = _start(findings, folder, options)
    findings.loaded = True
    if prompt:
        findings.logits = _logits(runner, prompt)
