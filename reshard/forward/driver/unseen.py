"""Settings that a short prompt in inference does not put to work, so that a pass says nothing about them."""

from collections.abc import Iterator

from reshard.forward import configs
from reshard.forward.records import Survey
from reshard.forward.request import Side

# Each has no effect until a sequence is longer than its value.
_WINDOWS = {"sliding_window": "sliding window", "attention_chunk_size": "attention chunk"}
_TRAINING = ("attention_dropout", "hidden_dropout", "router_jitter_noise", "input_jitter_noise")


def in_config(config: configs.Config, tokens: int) -> Iterator[str]:
    """From a language model's config as transformers completes it, with its defaults and under its names."""
    longest = config.get("max_position_embeddings")
    rope = config.get("rope_parameters") or {}
    kind = rope.get("rope_type", "default")
    original = rope.get("original_max_position_embeddings") or longest
    start = longest if "dynamic" in kind else original if kind == "longrope" else None
    if start is not None and tokens <= start:
        yield f"the {kind} RoPE scaling, which starts beyond {start} tokens"
    elif kind in ("yarn", "llama3") and tokens <= (original or 0):  # these act at once, but faintly
        yield f"the {kind} RoPE scaling at the positions that it is for, beyond {original} tokens"
    if rope.get("llama_4_scaling_beta") and tokens <= (original or 0):
        yield f"the scaling of queries by position, which starts beyond {original} tokens"
    if config.get("dual_chunk_attention_config"):
        yield "dual chunk attention, which neither framework computes"
    all_full = set(config.get("layer_types") or ["unlisted"]) == {"full_attention"}
    for name, words in _WINDOWS.items():
        if config.get(name) and not all_full and tokens <= config[name]:
            yield window(config[name], words)
    if config.get("model_type") == "gpt_oss" or config.get("swiglu_limit"):
        yield "the clamp of the MLP's activations, in layers where none reaches it"
    if active := [name for name in _TRAINING if config.get(name)]:
        yield f"{' and '.join(active)}, which only training uses"


def window(size: int, words: str = "sliding window") -> str:
    return f"the {words} of {size} tokens, which is longer than the prompt"


def spare_rows(first: int) -> str:
    return f"the vocabulary's rows from {first} on, which are not zero, but which no tokenizer is known to use"


def in_side(side: Side, survey: Survey, tokens: int) -> Iterator[str]:
    yield from in_config(survey.settings, tokens)
    if (size := side.megatron_args.get("window_size")) and tokens <= size[0] + 1:
        yield window(size[0] + 1)
    if side.config.get("model_type") in configs.WHOLE_TOWER:
        yield "video"
    if configs.has_idle_tower(side.config):
        yield "the vision tower, which megatron-core has no module for"
    if max(survey.settings.get("compress_rates", {}).values(), default=0) > tokens:
        yield "what attention reads from its most compressed tokens, of which the prompt does not fill one"
    if tokens <= (survey.settings.get("index_topk") or 0):
        yield "the indexer's pooling and its choice among tokens, since the prompt is no longer than index_topk"


def between(a: Survey, b: Survey) -> Iterator[str]:
    ours, theirs = (survey.settings.get("max_position_embeddings") for survey in (a, b))
    if ours != theirs:
        yield f"the context length, which is {ours} in the reference and {theirs} in the target"
