"""Read a Megatron run's settings: the args in its common state, and its run_config.yaml."""

from collections.abc import Mapping
from typing import Any

from reshard.checkpoint.saved_run import SavedRun
from reshard.containers.unpickle import fields
from reshard.errors import InputError
from reshard.formats.megatron.args.hybrid import as_gpt
from reshard.formats.megatron.args.run_config import RUN_CONFIG, read_run_config, run_config_args
from reshard.storage import FileInfo, Reader


def read_saved_run(store: Reader, files: Mapping[str, FileInfo], common: Mapping[str, Any]) -> SavedRun:
    """The settings of the iteration in `store`, whose common state is `common`."""
    args = fields(common.get("args"))
    if RUN_CONFIG not in files:
        return SavedRun(as_gpt(args))
    if SavedRun(args).has_architecture:
        return _with_run_config_beside(as_gpt(args), store, files)
    document = read_run_config(store, files)
    return SavedRun(as_gpt(args | run_config_args(document, store.name(RUN_CONFIG))), document)


def _with_run_config_beside(args: dict[str, Any], store: Reader, files: Mapping[str, FileInfo]) -> SavedRun:
    """Full args describe the model, so a run_config.yaml that cannot be read is no reason to refuse them."""
    try:
        document = read_run_config(store, files)
    except InputError as error:
        return SavedRun(args, run_config_fault=str(error))
    try:
        model = as_gpt(run_config_args(document, store.name(RUN_CONFIG)))
    except InputError:
        return SavedRun(args, document)
    if model.get("position_embedding_type") == "yarn" and not model.get("rotary_scaling_factor"):
        del model["position_embedding_type"]  # Megatron-LM saves YaRN's own settings only among its args
    return SavedRun(args, document, model)
