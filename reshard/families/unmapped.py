"""Find the keys of a config that no field reads, and that are not known to be harmless."""

from collections.abc import Iterator, Mapping
from typing import Any

_HARMLESS = {
    "where the config came from, and how to load it": """
        _name_or_path name_or_path _commit_hash transformers_version unsloth_version unsloth_fixed model_type
        architectures auto_map dtype torch_dtype use_bfloat16 torchscript tf_legacy_loss tokenizer_class
        task_specific_params finetuning_task prefix max_sequence_length quantization_config transformers.js_config
        transformers_weights
    """,
    "kernels and parallelism": """
        attn_implementation _attn_implementation _attn_implementation_autoset experts_implementation fusion_config
        use_flash_attn _flash_attn_2_enabled chunk_size_feed_forward pretraining_tp ep_size gradient_checkpointing
    """,
    "what a call returns": """
        return_dict output_attentions output_hidden_states output_router_logits id2label label2id num_labels
        problem_type is_decoder is_encoder_decoder tie_encoder_decoder add_cross_attention cross_attention_hidden_size
    """,
    "generation": """
        use_cache cache_implementation max_length min_length do_sample early_stopping num_beams num_beam_groups
        diversity_penalty temperature top_k top_p typical_p repetition_penalty length_penalty no_repeat_ngram_size
        encoder_no_repeat_ngram_size bad_words_ids num_return_sequences output_scores return_dict_in_generate
        remove_invalid_values exponential_decay_length_penalty suppress_tokens begin_suppress_tokens
    """,
    "token ids": """
        bos_token_id eos_token_id pad_token_id sep_token_id unk_token_id decoder_start_token_id forced_bos_token_id
        forced_eos_token_id image_token_id video_token_id vision_token_id vision_start_token_id vision_end_token_id
        audio_token_id boa_token_id boi_token_id boi_token_index eoa_token_id eoa_token_index eoi_token_id
        eoi_token_index image_end_token_id image_start_token_id image_token_index media_placeholder_token_id
        video_end_token_id video_start_token_id video_token_index
    """,
    "training alone": """
        initializer_range initializer_factor layer_scale_init_value attention_dropout dropout hidden_dropout_prob
        projection_dropout drop_path_rate router_aux_loss_coef router_jitter_noise aux_loss_alpha seq_aux
        classifier_dropout
    """,
    "shapes and biases, which the tensors prove": "head_dim qk_head_dim attention_bias qkv_bias mlp_bias",
    "the layers of a window, whose own key is judged": "max_window_layers",
}
HARMLESS = frozenset(" ".join(_HARMLESS.values()).split())
# Features that configs often mention only to leave them off.
HARMLESS_WHEN_OFF = frozenset(
    """
    sliding_window use_sliding_window use_mrope rope_interleaved per_layer_config pruned_heads moe_config use_moe
    image_fold use_backbone_lora use_llm_lora shared_expert_intermediate_size num_nextn_predict_layers
    attention_chunk_size kv_sharing_modes
    """.split()  # noqa: SIM905
)
# What transformers heeds though a class has no field of that name. Its masks and its cache read these in any family.
_HEEDED = "attention_chunk_size is_causal kv_sharing_modes layer_types per_layer_config sliding_window"
# Other spellings that one family's class takes for its fields.
_HEEDED_BY = {
    "deepseek_v4": "compress_rate_csa compress_rate_hca rope_parameters",
    "ernie4_5_moe": "num_experts num_experts_per_tok",
    "hy_v3": "num_local_experts",
    "nemotron_h": "mamba_conv_bias mamba_dt_limit",
}


def transformers_heeds(model_type: str, name: str) -> bool:
    """Whether a key that the family leaves unmapped can change what transformers computes."""
    heeded = f"{_HEEDED} {_HEEDED_BY.get(model_type, '')}".split()
    return any(part in heeded for part in name.split("."))


class Watched(dict[str, Any]):
    """A config that notes each key that is asked for, in its nested objects too."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        super().__init__({k: Watched(v) if isinstance(v, dict) else v for k, v in dict(config).items()})
        self.asked: set[object] = set()

    def __getitem__(self, key: str) -> Any:
        self.asked.add(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self.asked.add(key)
        return super().__contains__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return super().get(key, default)

    def unmapped(self, path: str = "") -> Iterator[tuple[str, Any]]:
        """The keys that nothing asked for, by dotted name. An object that was read as one value counts as one."""
        for key, value in self.items():
            if key not in self.asked:
                if not _harmless(key, value):
                    yield f"{path}{key}", value
            elif isinstance(value, Watched) and value.asked:
                yield from value.unmapped(f"{path}{key}.")


def dotted(config: Mapping[str, Any]) -> Iterator[str]:
    """The dotted name of every key, at any depth."""
    for key, value in config.items():
        yield key
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in dotted(value))


def _harmless(key: str, value: Any) -> bool:
    if key == "layer_types":
        return not value or (isinstance(value, list) and all(kind == "full_attention" for kind in value))
    return key in HARMLESS or (key in HARMLESS_WHEN_OFF and not value)
