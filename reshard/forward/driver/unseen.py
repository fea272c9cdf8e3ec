"""Settings that neither the prompt nor a probe puts to work, so that a pass says nothing about them."""

from collections.abc import Iterator

from reshard.forward import configs
from reshard.forward.driver.long_context import Built
from reshard.forward.records import LongContext, RankSurvey
from reshard.forward.request import Side

_SCALE_QUERIES = ("ministral3", "mistral4")  # the types whose code in transformers reads llama_4_scaling_beta
_TRAINING = ("attention_dropout", "hidden_dropout", "router_jitter_noise", "input_jitter_noise")


def in_side(side: Side, survey: RankSurvey, tokens: int, probes: LongContext) -> Iterator[str]:
    """What a prompt of so many tokens, and these probes of attention, leave idle in one side."""
    for size, words in Built(side, survey.settings).windows.items():
        if tokens <= size and size not in probes.windows:
            yield f"the {words} of {size} tokens, which neither the prompt nor a probe fills"
    yield from in_config(survey.settings)
    if configs.model_type(side.config).takes_video:
        yield "video"
    if configs.has_idle_tower(side.config):
        yield "the vision and audio towers" if side.config.get("audio_config") else "the vision tower"
    if max(survey.settings.get("compress_rates", {}).values(), default=0) > tokens:
        yield "what attention reads from its most compressed tokens, of which the prompt does not fill one"
    if 0 < tokens <= _chosen_tokens(survey.settings):
        yield "the indexer's pooling and its choice among tokens, since it chooses all of so short a prompt"


def _chosen_tokens(config: configs.Config) -> int:
    """How many tokens an indexer chooses for each, or 0 in a model that has none."""
    in_blocks = (config.get("index_topk_blocks") or 0) * (config.get("index_block_size") or 0)
    return int(config.get("index_topk") or config.get("indexer_budget") or in_blocks)


def in_config(config: configs.Config) -> Iterator[str]:
    """What stays idle in a language model's config, as transformers completes it with its defaults."""
    rope = config.get("rope_parameters") or {}
    if rope.get("llama_4_scaling_beta") and config.get("model_type") not in _SCALE_QUERIES:
        yield "the scaling of queries by position, which neither framework computes for this model"
    if config.get("dual_chunk_attention_config"):
        yield "dual chunk attention, which neither framework computes"
    if configs.model_type(config).clamped or config.get("swiglu_limit"):
        yield "the clamp of the MLP's activations, in layers where none reaches it"
    if active := [name for name in _TRAINING if config.get(name)]:
        yield f"{' and '.join(active)}, which only training uses"


def between(reference: RankSurvey, target: RankSurvey) -> Iterator[str]:
    """What differs between the sides, and need not show."""
    in_reference = reference.settings.get("max_position_embeddings")
    in_target = target.settings.get("max_position_embeddings")
    if in_reference != in_target:
        yield f"the context length, which is {in_reference} in the reference and {in_target} in the target"
