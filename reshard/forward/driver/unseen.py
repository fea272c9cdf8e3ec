"""Settings that a short prompt in inference does not put to work, so that a pass says nothing about them."""

from collections.abc import Iterator

from reshard.forward import configs
from reshard.forward.records import RankSurvey
from reshard.forward.request import Side

# Each has no effect until a sequence is longer than its value.
_WINDOWS = {"sliding_window": "sliding window", "attention_chunk_size": "attention chunk"}
_TRAINING = ("attention_dropout", "hidden_dropout", "router_jitter_noise", "input_jitter_noise")


def in_side(side: Side, survey: RankSurvey, tokens: int) -> Iterator[str]:
    """What a prompt of so many tokens leaves idle in one side."""
    yield from in_config(survey.settings, tokens)
    if reach := side.megatron_args.get("window_size"):
        size = reach[0] + 1  # Megatron counts the tokens before the current one
        if tokens <= size:
            yield _unfilled("sliding window", size)
    if configs.model_type(side.config).tower is configs.TowerKind.WHOLE:
        yield "video"
    if configs.has_idle_tower(side.config):
        yield "the vision tower, which megatron-core has no module for"
    if max(survey.settings.get("compress_rates", {}).values(), default=0) > tokens:
        yield "what attention reads from its most compressed tokens, of which the prompt does not fill one"
    if tokens <= (survey.settings.get("index_topk") or 0):
        yield "the indexer's pooling and its choice among tokens, since the prompt is no longer than index_topk"


def in_config(config: configs.Config, tokens: int) -> Iterator[str]:
    """What stays idle in a language model's config, as transformers completes it with its defaults."""
    yield from _in_rope(config, tokens)
    if config.get("dual_chunk_attention_config"):
        yield "dual chunk attention, which neither framework computes"
    all_full = set(config.get("layer_types") or ()) == {"full_attention"}
    for name, words in _WINDOWS.items():
        if config.get(name) and not all_full and tokens <= config[name]:
            yield _unfilled(words, config[name])
    if configs.model_type(config).clamped or config.get("swiglu_limit"):
        yield "the clamp of the MLP's activations, in layers where none reaches it"
    if active := [name for name in _TRAINING if config.get(name)]:
        yield f"{' and '.join(active)}, which only training uses"


def between(reference: RankSurvey, target: RankSurvey) -> Iterator[str]:
    """What differs between the sides, and no prompt shows."""
    in_reference = reference.settings.get("max_position_embeddings")
    in_target = target.settings.get("max_position_embeddings")
    if in_reference != in_target:
        yield f"the context length, which is {in_reference} in the reference and {in_target} in the target"


def _in_rope(config: configs.Config, tokens: int) -> Iterator[str]:
    rope = config.get("rope_parameters") or {}
    kind = rope.get("rope_type", "default")
    longest = config.get("max_position_embeddings") or 0
    original = rope.get("original_max_position_embeddings") or longest
    if "dynamic" in kind and tokens <= longest:
        yield f"the {kind} RoPE scaling, which starts beyond {longest} tokens"
    if tokens > original:
        return
    if kind == "longrope":
        yield f"the {kind} RoPE scaling, which starts beyond {original} tokens"
    if kind in ("yarn", "llama3"):  # these act at once, but faintly
        yield f"the {kind} RoPE scaling at the positions that it is for, beyond {original} tokens"
    if rope.get("llama_4_scaling_beta"):
        yield f"the scaling of queries by position, which starts beyond {original} tokens"


def _unfilled(window: str, size: int) -> str:
    return f"the {window} of {size} tokens, which is longer than the prompt"
