"""Run a user's script against SGLang's own Engine, with its scheduler in another process."""

import multiprocessing

import sglang
from sglang.srt.entrypoints.engine import Engine

from tests.engines.inside.patching import replaces


def run(script: str, options: dict, then: str) -> dict:
    """`options` are added to those of its Engine. `then` is run after it. Returns the names that they have bound."""

    @replaces(multiprocessing)
    def set_start_method(*_, **__):
        """A spawned process would lack the stand-ins."""

    multiprocessing.context._default_context.set_start_method("fork", force=True)
    sglang.Engine = lambda **given: Engine(**options, **given)
    names = {"__name__": "__main__", "log_probabilities": log_probabilities}
    try:
        exec(script, names)
        exec(then, names)
    finally:
        if "engine" in names:
            names["engine"].shutdown()
    return names


def log_probabilities(engine: Engine, prompt: list[int]) -> list[float]:
    """Of each token of the prompt but the first."""
    reply = engine.generate(
        input_ids=prompt, sampling_params={"max_new_tokens": 1}, return_logprob=True, logprob_start_len=0
    )
    return [value for value, _, _ in reply["meta_info"]["input_token_logprobs"][1:]]
