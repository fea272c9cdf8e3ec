"""Every row of Megatron's settings, and the look-ups that follow from them."""

from collections.abc import Iterable, Mapping
from typing import Any

from reshard.blocks import flag_forms
from reshard.blocks.megatron import MegatronBlock, kinds
from reshard.blocks.saved_args import SavedArgs
from reshard.blocks.settings import Args, Chooses, Setting, provide_all
from reshard.formats.megatron.args import mup, repeated_mtp, training, trunk

# Those that neither the trunk nor a block writes.
_OF_THE_JOB = (
    Setting("tensor_model_parallel_size", provided=True),
    Setting("pipeline_model_parallel_size", provided=True),
    Setting(
        "virtual_pipeline_model_parallel_size",
        flag=flag_forms.renamed("num_virtual_stages_per_pipeline_rank"),
        provided=True,
    ),
    Setting("expert_model_parallel_size", provided=True),
    Setting("expert_tensor_parallel_size", provided=True),
    Setting("account_for_embedding_in_pipeline_split", provided=True),
    Setting("account_for_loss_in_pipeline_split", provided=True),
    Setting("pipeline_model_parallel_layout", provided=True),
    Setting("make_vocab_size_divisible_by", provided=True),
    Setting("bf16", provided=True),
    Setting("fp16", provided=True),
    Setting("moe_grouped_gemm", provided=True),
    Setting("bias_gelu_fusion", flag=flag_forms.on_by_default),
    Setting("spec", flag=flag_forms.several_words),
    Setting(training.KIND, flag=flag_forms.several_words),
    Setting(training.COEFFICIENT, flag=flag_forms.several_words),
    Setting("mtp_num_layers", provided=True),
    Setting(repeated_mtp.REPEATED),
    *map(Setting, (mup.ON, *mup.SETTINGS)),
)


def _all_settings() -> list[Setting]:
    settings: list[Setting] = [*trunk.SETTINGS, *_OF_THE_JOB]
    for kind in kinds():
        settings += kind.SETTINGS
    return settings


SETTINGS = _all_settings()
ARGUMENTS = frozenset(setting.argument for setting in SETTINGS)
FIELDS = frozenset(setting.field for setting in SETTINGS if setting.field)
# Several rows may have one argument. Any of them can give its flag and its default.
_FLAG_FORMS = {setting.argument: setting.flag for setting in SETTINGS if setting.flag is not flag_forms.usual}
_DEFAULTS = {setting.argument: setting.default for setting in SETTINGS if setting.default is not None}
_CHOOSING = [setting for setting in SETTINGS if isinstance(setting, Chooses)]


def config_name(field: str) -> str:
    """What a message calls a field of an architecture in a config.json."""
    for setting in SETTINGS:
        if setting.field == field:
            return setting.config_key or setting.argument
    return field


def saved_name(field: str) -> str:
    """What a message calls it among Megatron's arguments."""
    if field == "rope_scaling":  # a dozen of them give it
        return "RoPE scaling arguments"
    arguments = dict.fromkeys(setting.argument for setting in SETTINGS if setting.field == field)
    return " or ".join(arguments) or field


def flag_words(argument: str, value: Any) -> list[str]:
    """The words that give an argument this value on Megatron-LM's command line."""
    if value is None or value == _DEFAULTS.get(argument):
        return []
    form = _FLAG_FORMS.get(argument, flag_forms.usual)
    return form(argument, value)


def provider_fields(args: Mapping[str, Any]) -> Args:
    """The fields of a Megatron Bridge provider that the rows and the blocks make of these arguments."""
    fields = provide_all((*trunk.SETTINGS, *_OF_THE_JOB), args)
    for kind in kinds():
        fields |= kind.provider(args)
    return fields


def needed_fields(saved: SavedArgs) -> list[str]:
    """The fields without which these arguments describe no model."""
    settings: list[Setting] = list(trunk.SETTINGS)
    for kind in kinds():
        if kind.chosen_by(saved):
            settings += kind.SETTINGS
    return [setting.field for setting in settings if setting.needed]


def kept_arguments(blocks: Iterable[MegatronBlock[Any]]) -> list[str]:
    """The arguments of a model with these blocks for which a run's own value stands."""
    settings: list[Setting] = list(trunk.SETTINGS)
    for block in blocks:
        settings += block.SETTINGS
    return [setting.argument for setting in settings if setting.kept]


def chooses_a_block(argument: str, saved: SavedArgs) -> bool:
    return any(setting.argument == argument and setting.matches(saved) for setting in _CHOOSING)
