"""Build megatron-core's GPTModel from Megatron-LM's arguments, with its weights on the meta device."""

import copy
import datetime
import importlib
import itertools
from collections.abc import Mapping
from functools import partial
from typing import Any

import megatron.core
import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from reshard.errors import InputError
from reshard.forward import configs, modules
from reshard.forward.mcore.config import configure, parallel_sizes, refusal
from reshard.forward.request import Side
from reshard.forward.runner import place
from reshard.forward.tensors import Tensor
from reshard.layout import Layout


def start(layout: Layout, timeout: datetime.timedelta) -> None:
    minutes = int(timeout.total_seconds() // 60)
    parallel_state.initialize_model_parallel(
        **parallel_sizes(layout), distributed_timeout_minutes=minutes, create_gloo_process_groups=False
    )
    tensor_parallel.model_parallel_cuda_manual_seed(0)


def stop() -> None:
    parallel_state.destroy_model_parallel()


def build(side: Side, layout: Layout, dtype: Any, engine: bool = False, grouped: bool = False) -> list[Any]:
    """This rank's chunks, one for each virtual stage. `engine` selects the Transformer Engine spec."""
    require_release(side, layout)
    config = configure(side, layout, dtype, engine, grouped)
    for kind in _kinds(side, layout.tp):
        vars(config).update(kind.config)
    stages = list(range(layout.vpp)) if layout.vpp > 1 else [None]
    try:
        return [_chunk(side, config, stage, engine) for stage in stages]
    except (AssertionError, ValueError) as error:
        raise refusal(error, layout) from error


def require_release(side: Side, layout: Layout) -> None:
    """An older release would pass over settings that it does not know, or fail once the layer runs."""
    installed = megatron.core.__version__
    for kind in _kinds(side, layout.tp):
        if tuple(map(int, installed.split(".")[:2])) < kind.since:
            raise InputError(
                f"megatron-core {installed} is too old to run {kind.title}. Install {kind.since[0]}.{kind.since[1]} "
                "or newer, or use --verify bytes."
            )


def placement(side: Side) -> dict[int, tuple[int, int, int]]:
    """Where Megatron puts each layer at the side's own layout: its pipeline rank, its chunk and its number there."""
    layout = side.layout
    places: dict[int, tuple[int, int, int]] = {}
    config = configure(side, layout, torch.float32)
    for vpp, pp in itertools.product(range(layout.vpp), range(layout.pp)):
        stage = {"vp_stage": vpp if layout.vpp > 1 else None, "pp_rank": pp}
        if given := config.pipeline_model_parallel_layout:  # 0.16 gives its offsets for the calling rank only
            first, count = len(places), given.get_num_layers_to_build(**stage)
        else:
            first, count = get_transformer_layer_offset(config, **stage), get_num_layers_to_build(config, **stage)
        places |= {first + number: (pp, vpp, number) for number in range(count)}
    return places


def weights(chunk: Any) -> dict[str, Any]:
    return {name: value for name, value in chunk.state_dict().items() if not name.endswith("_extra_state")}


def _kinds(side: Side, tp: int) -> list[modules.Kind]:
    return modules.kinds_used({**side.megatron_args, "tensor_model_parallel_size": tp})


def _block_spec(side: Side, config: Any, stage: int | None, engine: bool) -> Any:
    """Megatron's standard spec for this stage, as the stand-ins of the model's kinds change it."""
    standard = copy.copy(config)
    standard.experimental_attention_variant = None
    spec = get_gpt_decoder_block_spec(standard, engine, config.normalization, config.qk_l2_norm, vp_stage=stage)
    if not engine:
        spec.layer_norm = WrappedTorchNorm  # with Apex installed, 0.16 picks a norm that cannot be RMSNorm
    for kind in _kinds(side, config.tensor_model_parallel_size):
        if kind.stand_ins:
            stand_ins = importlib.import_module(f"reshard.forward.mcore.stand_ins.{kind.stand_ins}")
            stand_ins.adapt(spec, config, engine, get_transformer_layer_offset(config, vp_stage=stage))
    return spec


def _chunk(side: Side, config: Any, stage: int | None, engine: bool) -> Any:
    args, tp = side.megatron_args, config.tensor_model_parallel_size
    with torch.device("meta"):
        chunk = _Model(
            config,
            _block_spec(side, config, stage, engine),
            -(-max(args.get("padded_vocab_size") or 0, args["vocab_size"]) // tp) * tp,
            args["max_position_embeddings"],
            pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
            post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
            share_embeddings_and_output_weights=not args["untie_embeddings_and_output_weights"],
            position_embedding_type=args["position_embedding_type"],
            rotary_percent=args.get("rotary_percent", 1.0),
            rotary_base=args["rotary_base"],
            rope_scaling=args.get("use_rope_scaling", False),
            rope_scaling_factor=args.get("rope_scaling_factor", 8.0),
            seq_len_interpolation_factor=args.get("rotary_seq_len_interpolation_factor"),
            vp_stage=stage,
        )
    if chunk.post_process and configs.is_classifier(side.config):
        chunk.output_layer = _ScoreLayer(configs.labels(side.config), config.hidden_size)
    for name, tensor in weights(chunk).items():  # some ignore the meta device, and torch's norms the dtype
        dtype = torch.float32 if name.endswith("expert_bias") else config.params_dtype
        place(chunk, name, torch.empty(tensor.shape, dtype=dtype, device="meta"))
    _apply_multipliers(chunk, args)
    return chunk.eval()


def _apply_multipliers(chunk: Any, args: Mapping[str, Any]) -> None:
    """Granite scales four activations by constants that are in no weight. Megatron has a setting for only one."""
    scaled = [(layer.self_attention, args.get("residual_multiplier", 1)) for layer in chunk.decoder.layers]
    scaled += [(layer.mlp, args.get("residual_multiplier", 1)) for layer in chunk.decoder.layers]
    if chunk.pre_process:
        scaled.append((chunk.embedding, args.get("embedding_multiplier", 1)))
    if chunk.post_process:
        scaled.append((chunk.output_layer, 1 / args.get("logits_scaling", 1)))
    for module, factor in scaled:
        if factor != 1:
            module.register_forward_hook(partial(_scale, factor))


def _scale(factor: float, module: Any, args: Any, output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if part is None else part * factor for part in output)
    return output * factor


class _Model(GPTModel):  # type: ignore[misc]
    def setup_embeddings_and_output_layer(self) -> None:
        """Would copy the first stage's initial embedding to the last. Ours have no values until each is loaded."""


class _ScoreLayer(torch.nn.Module):  # type: ignore[misc]
    """A classifier's head as ms-swift keeps it: a row for each label, whole on every rank."""

    def __init__(self, labels: int, hidden: int) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(labels, hidden, device="meta"))

    def forward(self, hidden: Tensor, **vocabulary_options: Any) -> tuple[Tensor, None]:
        return torch.nn.functional.linear(hidden, self.weight), None
