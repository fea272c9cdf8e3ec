"""Every name that --accept takes: what differs, how much that matters, and the better way out.

A Gap takes only a `Name`, and mypy holds it to that. To add one, give it a row here under its effect, and run
scripts/write-accept-page, which makes docs/accept.md of these rows. Each cell is one fact, in a few words.
"""

import enum
from typing import NamedTuple, NewType

Name = NewType("Name", str)


class Effect(enum.Enum):
    """How much a difference matters, as a heading and a sentence."""

    OTHER_MODEL = "Another model", "Ordinary inputs give other outputs. Measure the result before you rely on it."
    LONG_INPUTS = "Long inputs", "Inputs above a certain length give other outputs."
    CONSTANT = "A constant changes", "Outputs shift by as much as the two values in the message differ."
    UNKNOWN = "Unknown effect", "reshard cannot tell what changes."
    LOSS = "Loss or damage", "The target lacks something, or holds values that no trained model has."
    RESUMING = "The run resumes differently", "The weights are right."
    YOUR_STEP = "Needs a step from you", "The target is right only if you take the way out as well."


class Meaning(NamedTuple):
    effect: Effect
    what_differs: str
    way_out: str


ROWS: dict[Name, Meaning] = {}


def _add(name: str, effect: Effect, what_differs: str, way_out: str) -> Name:
    ROWS[Name(name)] = Meaning(effect, what_differs, way_out)
    return Name(name)


def of_setting(key: str) -> Name:
    """The name of a setting that reshard does not know. It comes from a checkpoint, so its length is limited."""
    return Name(key[:80])


ANY_SETTING = Meaning(Effect.UNKNOWN, "The source has a setting that reshard does not know", "Find out what reads it")


def meaning(name: str) -> Meaning:
    return ROWS.get(Name(name), ANY_SETTING)


_ELSEWHERE = "Train in another framework"
_OTHER_LOADER = "Use `--loader bridge`, `swift` or `verl`"
_STAY = "Keep the run in Megatron"

# Effect.OTHER_MODEL
HIDDEN_ACT = _add("hidden_act", Effect.OTHER_MODEL, "Megatron uses SiLU for this gate", _ELSEWHERE)
IS_CAUSAL = _add("is_causal", Effect.OTHER_MODEL, "Megatron always hides later tokens", _ELSEWHERE)
LINEAR_BIASES = _add("linear_biases", Effect.OTHER_MODEL, "Megatron puts biases on other layers", _ELSEWHERE)
NORM_TOPK_PROB = _add("norm_topk_prob", Effect.OTHER_MODEL, "Megatron normalises routing differently", _ELSEWHERE)
SCORING_FUNC = _add("scoring_func", Effect.OTHER_MODEL, "Megatron adds no bias to softmax routing", _ELSEWHERE)
TOPK_GROUP = _add("topk_group", Effect.OTHER_MODEL, "Megatron ranks groups of experts differently", _ELSEWHERE)
USE_QK_NORM = _add("use_qk_norm", Effect.OTHER_MODEL, "Megatron applies Llama 4's QK norm everywhere", _ELSEWHERE)
ROPE_SCALING = _add("rope_scaling", Effect.OTHER_MODEL, "Megatron scales positions differently", "Use `--loader swift`")
PARTIAL_ROTARY_FACTOR = _add(
    "partial_rotary_factor", Effect.OTHER_MODEL, "Megatron's YaRN rotates the whole head", "Use `--loader swift`"
)
NUM_LABELS = _add(
    "num_labels", Effect.OTHER_MODEL, "The loader builds no classifier head", "Use `--loader swift`, `slime` or `verl`"
)
MTP_LAYER = _add("mtp_layer", Effect.OTHER_MODEL, "Megatron builds MTP like the last layer", "Use `--mtp drop`")
MTP_ATTENTION = _add(
    "mtp_attention", Effect.OTHER_MODEL, "Megatron Bridge's full MTP layer has no RoPE", "Use `--mtp drop`"
)
MTP_MODULE = _add("mtp_module", Effect.OTHER_MODEL, "The loader leaves the MTP layer random", "Use `--to megatron`")
UNTRAINED_TENSORS = _add(
    "untrained_tensors", Effect.OTHER_MODEL, "The target gains untrained tensors", "Use `--mtp drop`"
)
LOST_TENSORS = _add("lost_tensors", Effect.OTHER_MODEL, "The target loses trained tensors", "Use `--mtp drop`")
USE_MUP = _add("use_mup", Effect.OTHER_MODEL, "The run's muP factors are lost", "Keep the run in Megatron-LM")
_MULTIPLIER = (Effect.OTHER_MODEL, "Megatron did not or cannot apply this multiplier", "Stay in the same framework")
ATTENTION_MULTIPLIER = _add("attention_multiplier", *_MULTIPLIER)
EMBEDDING_MULTIPLIER = _add("embedding_multiplier", *_MULTIPLIER)
RESIDUAL_MULTIPLIER = _add("residual_multiplier", *_MULTIPLIER)
LOGITS_SCALING = _add("logits_scaling", *_MULTIPLIER)
_HARD_CODED = (Effect.OTHER_MODEL, "The loader has the published model's value", "Override it in your script")
MROPE_SECTION = _add("mrope_section", *_HARD_CODED)
LAYER_TYPES = _add("layer_types", *_HARD_CODED)
N_GROUP = _add("n_group", *_HARD_CODED)
N_SHARED_EXPERTS = _add("n_shared_experts", *_HARD_CODED)
ROPE_PARAMETERS = _add("rope_parameters", *_HARD_CODED)
TIE_WORD_EMBEDDINGS = _add("tie_word_embeddings", *_HARD_CODED)
CONFIG_KEYS = _add(
    "config_keys", Effect.OTHER_MODEL, "The loader reads keys that the config lacks", "Use the published config"
)
RUN_CONFIG = _add("run_config", Effect.OTHER_MODEL, "`run_config.yaml` contradicts the model's config", _STAY)
ADAPTER_SETTINGS = _add(
    "adapter_settings", Effect.OTHER_MODEL, "The adapter was trained under other settings", "Give a base that has them"
)

# Effect.LONG_INPUTS
_SHORT = "Keep sequences below that length"
ATTENTION_CHUNK_SIZE = _add("attention_chunk_size", Effect.LONG_INPUTS, "Megatron attends across chunks", _SHORT)
ATTN_TEMPERATURE_TUNING = _add(
    "attn_temperature_tuning", Effect.LONG_INPUTS, "Megatron does not scale late queries", _SHORT
)
LIGHTNING = _add("lightning", Effect.LONG_INPUTS, "Megatron Bridge attends to every token", _SHORT)
WINDOW = _add("window", Effect.LONG_INPUTS, "Megatron Bridge's window differs by one token", _SHORT)

# Effect.CONSTANT
_ROUNDED = (Effect.CONSTANT, "Megatron-LM's flag takes whole numbers", _OTHER_LOADER)
ROTARY_BASE = _add("rotary_base", *_ROUNDED)
ROTARY_INTERPOLATION = _add("rotary_seq_len_interpolation_factor", *_ROUNDED)
_BETA = (Effect.CONSTANT, "Megatron-LM has no flag for this YaRN setting", _OTHER_LOADER)
BETA_FAST = _add("beta_fast", *_BETA)
BETA_SLOW = _add("beta_slow", *_BETA)
RMS_NORM_EPS = _add("rms_norm_eps", Effect.CONSTANT, "Megatron's latent norms have another epsilon", _ELSEWHERE)
LAYER_NORM_EPSILON = _add("layer_norm_epsilon", Effect.CONSTANT, "Megatron's Mamba-2 has a fixed epsilon", _ELSEWHERE)
_RUNS_EPSILON = (Effect.CONSTANT, "The run's epsilon differs from transformers'", _STAY)
LATENT_NORM_EPSILON = _add("attention_latent_norm_epsilon", *_RUNS_EPSILON)
INDEXER_NORM_EPSILON = _add("dsa_indexer_k_norm_epsilon", *_RUNS_EPSILON)
MHC_EPSILON_INSIDE = _add("mhc_norm_eps_inside_sqrt", *_RUNS_EPSILON)
SWIGLU_LIMITS = _add("swiglu_limits", Effect.CONSTANT, "Megatron clamps a gate before its SiLU", _ELSEWHERE)
MAX_POSITION_EMBEDDINGS = _add(
    "max_position_embeddings", Effect.CONSTANT, "`--like` changes RoPE's scaling", "Keep the run's length"
)

# Effect.UNKNOWN
AUTO_MAP = _add("auto_map", Effect.UNKNOWN, "The model has code of its own", "Compare it with transformers' class")
TWO_SAVES = _add("two_saves", Effect.UNKNOWN, "Either of two saves may be the newer", "Move one away")
LINKED_CONFIG = _add("linked_config", Effect.UNKNOWN, "`config.json` links out of the source", "Copy it in")
FAILED_FORWARD_CHECK = _add(
    "failed_forward_check", Effect.UNKNOWN, "The target has failed the forward check", "Mend what the check names"
)

# Effect.LOSS
NOT_FINITE = _add("not_finite", Effect.LOSS, "A tensor holds NaN or infinity", "Use an earlier save")
ZEROS = _add("zeros", Effect.LOSS, "A matrix holds only zeros", "Download or copy it again")
CHANGED_WEIGHTS = _add("changed_weights", Effect.LOSS, "Weights that someone changed are replaced", "Use a new target")
UNMERGED_ADAPTER = _add("unmerged_adapter", Effect.LOSS, "An adapter stays behind", "Give it as `--adapter`")
LINKED_FILES = _add("linked_files", Effect.LOSS, "Files that link out of the source stay behind", "Copy them in")
UNAVERAGED_WEIGHTS = _add(
    "unaveraged_weights", Effect.LOSS, "Further weight files come from the first source", "Average them yourself"
)
ADDED_TOKENS = _add("added_tokens", Effect.LOSS, "An average loses a later source's tokens", "Give that source first")
CUT_TOKENS = _add("cut_tokens", Effect.LOSS, "`--vocab-size` cuts tokens that are in use", "Give a larger size")
_TOKENS = (Effect.LOSS, "The tokenizer lacks tokens that the run added", "Give the run's tokenizer as `--like`")
SPECIAL_TOKENS = _add("special_tokens", *_TOKENS)
NEW_SPECIAL_TOKENS = _add("new_special_tokens", *_TOKENS)

# Effect.RESUMING
_SAME_LAYOUT = "Keep the trainer and the layout"
DATA_LOADER = _add("data_loader", Effect.RESUMING, "The data loader loses its place", _SAME_LAYOUT)
RUN_FILES = _add("run_files", Effect.RESUMING, "Other files of the step stay behind", _SAME_LAYOUT)
FP8_HISTORY = _add("fp8_history", Effect.RESUMING, "FP8's delayed scales start afresh", "Use another `--fp8-recipe`")
RERUN_STATE = _add("rerun_state", Effect.RESUMING, "A suspect step is not run again", "Convert a later save")

# Effect.YOUR_STEP
Q_LORA_RANK = _add(
    "q_lora_rank", Effect.YOUR_STEP, "megatron-core 0.21 adds a query norm", "Use a layer spec without it"
)
KDA_TWO_STAGE_GATES = _add(
    "kda_two_stage_gates", Effect.YOUR_STEP, "Megatron-LM has no flags for these gates", "Set them in your script"
)
CRITIC = _add("critic", Effect.YOUR_STEP, "verl's critic stays behind", "Convert it next")
FROZEN_PARAMETERS = _add(
    "frozen_parameters", Effect.YOUR_STEP, "DeepSpeed loads no frozen parameters", "Start from a model that has them"
)
ROUND_ROBIN_GRADIENTS = _add(
    "round_robin_gradients", Effect.YOUR_STEP, "With this setting, DeepSpeed misplaces the state", "Turn it off"
)

# These show only once the weights or the target are read, so they can be accepted in advance.
FOUND_LATE = (NOT_FINITE, ZEROS, CHANGED_WEIGHTS, FAILED_FORWARD_CHECK)
