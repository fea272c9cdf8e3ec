"""Drive SGLang's ModelRunner as its own one-batch benchmark does, with no server."""

from sglang.benchmark import model_batch
from sglang.srt.model_loader import loader
from sglang.srt.server_args import PortArgs, ServerArgs

from tests.engines.inside import strict
from tests.engines.inside.findings import Findings
from tests.engines.inside.patching import replaces
from tests.engines.inside.sglang import layers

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


def _watch_next_model(findings: Findings) -> None:
    initialize = loader._initialize_model

    @replaces(loader)
    def _initialize_model(*args, **kwargs):
        model = initialize(*args, **kwargs)
        layers.stand_in(model)
        strict.watch(model, findings)
        return model


def _logits(runner, prompt: list[int]) -> list[list[float]]:
    """SGLang gives the last position's logits, so every prefix is a request of one batch."""
    runner.req_to_token_pool.clear()
    runner.token_to_kv_pool_allocator.clear()
    prefixes = [prompt[: last + 1] for last in range(len(prompt))]
    requests = model_batch.prepare_synthetic_inputs_for_latency_test(len(prompt), None, prefixes, output_len=1)
    return model_batch.extend(requests, runner)[1].float().tolist()


def serve(findings: Findings, folder: str, prompt: list[int] | None, options: dict) -> None:
    _watch_next_model(findings)
    arguments = ServerArgs(model_path=folder, **(OPTIONS | options))
    arguments.resolve_once()
    runner = model_batch._load_rank_model(arguments, PortArgs.init_new(arguments), 0, 0, False)[0].torch_runner
    findings.loaded = True
    if prompt:
        findings.logits = _logits(runner, prompt)
