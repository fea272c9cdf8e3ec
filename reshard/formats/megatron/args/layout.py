"""A parallel layout as Megatron-LM's arguments, and back."""

from collections.abc import Mapping
from typing import Any

from reshard.blocks.saved_args import MAX_LAYERS, SavedArgs
from reshard.containers.unpickle import fields
from reshard.formats.megatron.args import repeated_mtp
from reshard.layout import Layout

_LETTERS = {"embedding": "E", "decoder": "t", "mtp": "m", "loss": "L"}


def layout_args(layout: Layout) -> dict[str, Any]:
    return {
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "virtual_pipeline_model_parallel_size": layout.vpp if layout.vpp > 1 else None,
        "expert_model_parallel_size": layout.ep,
        "expert_tensor_parallel_size": layout.etp,
        "decoder_first_pipeline_num_layers": layout.first_stage_layers,
        "decoder_last_pipeline_num_layers": layout.last_stage_layers,
        "account_for_embedding_in_pipeline_split": layout.count_embedding,
        "account_for_loss_in_pipeline_split": layout.count_loss,
        "pipeline_model_parallel_layout": layout.pipeline_layout,
    }


def read_layout(args: Mapping[str, Any]) -> Layout | None:
    """The layout of the job that saved the checkpoint, or None if the arguments give none."""
    saved = SavedArgs(args)
    if not saved.given("tensor_model_parallel_size"):
        return None
    pipeline_layout = _layout_text(saved.raw("pipeline_model_parallel_layout"))
    if pipeline_layout:
        pipeline_layout = repeated_mtp.by_stored_layers(pipeline_layout, args)
    return Layout(
        tp=saved.count("tensor_model_parallel_size") or 1,
        pp=saved.count("pipeline_model_parallel_size") or 1,
        vpp=saved.count("virtual_pipeline_model_parallel_size") or 1,
        ep=saved.count("expert_model_parallel_size") or 1,
        etp=saved.count("expert_tensor_parallel_size"),
        first_stage_layers=saved.count("decoder_first_pipeline_num_layers") or None,
        last_stage_layers=saved.count("decoder_last_pipeline_num_layers") or None,
        count_embedding=saved.flag("account_for_embedding_in_pipeline_split"),
        count_loss=saved.flag("account_for_loss_in_pipeline_split"),
        pipeline_layout=pipeline_layout,
    )


def _layout_text(value: Any) -> str | None:
    """The pipeline layout as a string. Megatron takes one or lists of names, and a config holds an object of either."""
    value = fields(value).get("input_data", value)
    if isinstance(value, str):
        return value
    if isinstance(value, list) and all(isinstance(chunk, list) for chunk in value) and len(value) <= MAX_LAYERS:
        return "|".join("".join(map(_letter, chunk)) for chunk in value)
    return None


def _letter(name: object) -> str:
    return _LETTERS.get(name, "?") if isinstance(name, str) else "?"
