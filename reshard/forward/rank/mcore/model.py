"""Build megatron-core's model from Megatron-LM's arguments, with its weights on the meta device."""

import contextlib
import copy
import importlib
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import megatron.core
import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.enums import LayerType
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.transformer.multi_token_prediction import MultiTokenPredictionBlock
from megatron.core.transformer.torch_norm import WrappedTorchNorm
from megatron.core.transformer.transformer_block import get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset

from reshard.errors import InputError
from reshard.forward import configs, modules
from reshard.forward.arguments import PATTERN, UNTIED, Args, table_rows
from reshard.forward.modules.kinds import Kind
from reshard.forward.rank.mcore import hybrid
from reshard.forward.rank.mcore.config import build_refused, configure
from reshard.forward.rank.mcore.stand_ins import layers
from reshard.forward.rank.runner import place
from reshard.forward.rank.tensors import Tensor
from reshard.forward.request import Side
from reshard.layout import Layout


class PipelinePlace(NamedTuple):
    """Where a pipeline has a layer."""

    pp: int
    vpp: int
    number: int  # among the layers of that chunk


def build(
    side: Side, layout: Layout, dtype: Any, engine: bool = False, grouped: bool = False, mtp_layers: int = 0
) -> list[Any]:
    """This rank's chunks, one for each virtual stage, then any MTP layers. `engine` selects Transformer Engine."""
    require_release(side, layout)
    config = configure(side, layout, dtype, engine, grouped)
    for kind in _kinds(side, layout.tp):
        vars(config).update(kind.config)
        for name in side.megatron_args.keys() & kind.undeclared:
            setattr(config, name, side.megatron_args[name])
    stages = list(range(layout.vpp)) if layout.vpp > 1 else [None]
    stand_ins = contextlib.nullcontext() if engine else layers.in_modules()
    try:
        with torch.device("meta"), stand_ins:
            specs = [_spec(side, config, stage, engine) for stage in stages]
            chunks = [_chunk(side, config, layout, stage, spec) for stage, spec in zip(stages, specs, strict=True)]
            if mtp_layers and chunks[-1].post_process:
                chunks.append(_MtpLayers(side, config, stages[-1], engine, mtp_layers))
    except (AssertionError, ValueError) as error:
        raise build_refused(error, layout) from error
    for chunk in chunks:
        _empty_weights(chunk, dtype)
        for module in chunk.modules():
            module.training = False  # Mamba's eval() would copy weights that are not there yet
    return chunks


@contextlib.contextmanager
def one_expert_a_layer() -> Iterator[None]:
    """Inside, a layer builds only its first expert. The others would show nothing new, and a large model has 15,000."""
    build_experts = SequentialMLP.__init__

    def build_one(self: Any, num_local_experts: int, *args: Any, **kwargs: Any) -> None:
        build_experts(self, 1, *args, **kwargs)
        self.num_local_experts = num_local_experts  # which gives the shape that it asks of a checkpoint

    SequentialMLP.__init__ = build_one
    try:
        yield
    finally:
        SequentialMLP.__init__ = build_experts


def _empty_weights(chunk: Any, dtype: Any) -> None:
    """Put every weight on the meta device, in its dtype: some modules ignore the first, and norms the second."""
    in_fp32 = {name for name, value in chunk.named_parameters() if getattr(value, "keep_in_fp32", False)}
    for name, tensor in weights(chunk).items():
        its_dtype = torch.float32 if name.endswith(modules.IN_FP32) or name in in_fp32 else dtype
        place(chunk, name, torch.empty(tensor.shape, dtype=its_dtype, device="meta"))


def require_release(side: Side, layout: Layout) -> None:
    """Refuse a release that is too old. It would pass over settings that it does not know, or fail later."""
    installed = megatron.core.__version__
    release = tuple(int(number) for number in installed.split(".")[:2])
    for kind in _kinds(side, layout.tp):
        if release < kind.since:
            raise InputError(
                f"megatron-core {installed} is too old to run {kind.title}. Install {kind.since[0]}.{kind.since[1]} "
                "or newer, which needs Python 3.12, or use --verify bytes."
            )


def placement(side: Side) -> dict[int, PipelinePlace]:
    """Where Megatron puts each layer at the side's own layout."""
    layout = side.layout
    places: dict[int, PipelinePlace] = {}
    if side.megatron_args.get(PATTERN):
        for index, count in enumerate(hybrid.counts(side.megatron_args, layout)):
            vpp, pp = divmod(index, layout.pp)
            for number in range(count):
                places[len(places)] = PipelinePlace(pp, vpp, number)
        return places
    config = configure(side, layout, torch.float32)
    for vpp, pp in itertools.product(range(layout.vpp), range(layout.pp)):
        stage = {"vp_stage": vpp if layout.vpp > 1 else None, "pp_rank": pp}
        if given := config.pipeline_model_parallel_layout:  # its methods go by the running layout's groups
            first = len(places)
            count = given.layout[pp][vpp].count(LayerType.decoder)
        else:
            first = get_transformer_layer_offset(config, **stage)
            count = get_num_layers_to_build(config, **stage)
        for number in range(count):
            places[first + number] = PipelinePlace(pp, vpp, number)
    return places


def weights(chunk: Any) -> dict[str, Any]:
    return {name: value for name, value in chunk.state_dict().items() if not name.endswith("_extra_state")}


def _kinds(side: Side, tp: int) -> list[Kind]:
    return modules.kinds_used({**side.megatron_args, "tensor_model_parallel_size": tp})


def _spec(side: Side, config: Any, stage: int | None, engine: bool) -> Any:
    """Megatron's standard spec for this stage, as the stand-ins of the model's kinds change it."""
    kinds = _kinds(side, config.tensor_model_parallel_size)
    stand_ins = [importlib.import_module(f"{layers.__package__}.{kind.stand_ins}") for kind in kinds if kind.stand_ins]
    for module in stand_ins:
        if hasattr(module, "install"):
            module.install()
    if side.megatron_args.get(PATTERN):
        return layers.hybrid_spec(config, engine)
    standard = copy.copy(config)
    standard.experimental_attention_variant = None
    spec = get_gpt_decoder_block_spec(standard, engine, config.normalization, config.qk_l2_norm, vp_stage=stage)
    if not engine:
        spec.layer_norm = WrappedTorchNorm  # with Apex installed, 0.16 picks a norm that cannot be RMSNorm
    for module in stand_ins:
        module.adapt(spec, config, engine, get_transformer_layer_offset(config, vp_stage=stage))
    return spec


def _chunk(side: Side, config: Any, layout: Layout, stage: int | None, spec: Any) -> Any:
    """The model of one virtual stage."""
    args = side.megatron_args
    stock_class, options = _model_class(args, layout, spec)
    # That method would copy the first stage's initial embedding to the last. Ours have no values until each is loaded.
    model_class = type(stock_class.__name__, (stock_class,), {"setup_embeddings_and_output_layer": lambda self: None})
    chunk = model_class(
        config,
        vocab_size=math.ceil(table_rows(args) / layout.tp) * layout.tp,
        max_sequence_length=args["max_position_embeddings"],
        pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
        post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
        share_embeddings_and_output_weights=not args[UNTIED],
        position_embedding_type=args["position_embedding_type"],
        rotary_percent=args.get("rotary_percent", 1.0),
        rotary_base=args["rotary_base"],
        seq_len_interpolation_factor=args.get("rotary_seq_len_interpolation_factor"),
        vp_stage=stage,
        **options,
    )
    if chunk.post_process and configs.is_classifier(side.config):
        chunk.output_layer = _ScoreLayer(
            configs.labels(side.config), config.hidden_size, configs.has_head_bias(side.config)
        )
    return chunk


def _model_class(args: Args, layout: Layout, spec: Any) -> tuple[type, dict[str, Any]]:
    """Megatron's class for the model, and the options that only this class takes."""
    if args.get(PATTERN):
        from megatron.core.models.hybrid.hybrid_model import HybridModel  # older releases lack it

        return HybridModel, hybrid.model_options(args, layout, spec)
    return GPTModel, {
        "transformer_layer_spec": spec,
        "rope_scaling": args.get("use_rope_scaling", False),
        "rope_scaling_factor": args.get("rope_scaling_factor", 8.0),
    }


class _MtpLayers(MegatronModule):  # type: ignore[misc]
    """The MTP layers by themselves. In a whole model they only add to the loss, and to what a last stage holds."""

    def __init__(self, side: Side, config: Any, stage: int | None, engine: bool, count: int) -> None:
        config = copy.copy(config)
        vars(config).update(mtp_num_layers=count, mtp_use_repeated_layer=False)
        super().__init__(config)
        args = side.megatron_args
        groups = ProcessGroupCollection.use_mpu_process_groups()
        if args.get(PATTERN):
            options = hybrid.mtp_options(args, _spec(side, config, stage, engine), count)
        else:
            alone = copy.copy(config)  # whose last layer is the model's, even where the last stage has none
            vars(alone).update(vars(configure(side, Layout(), config.params_dtype, engine)))
            alone.moe_grouped_gemm = config.moe_grouped_gemm
            config.pipeline_model_parallel_layout = None
            spec = get_gpt_mtp_block_spec(config, _spec(side, alone, None, engine), engine, vp_stage=stage)
            options = {"spec": spec if engine else layers.with_norms(spec)}
        self.mtp = MultiTokenPredictionBlock(config, vp_stage=stage, pg_collection=groups, **options)


class _ScoreLayer(torch.nn.Module):  # type: ignore[misc]
    """A classifier's head as ms-swift and slime keep it: a row for each label, whole on every rank."""

    def __init__(self, labels: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.empty(labels, hidden, device="meta"))
        self.bias = torch.nn.Parameter(torch.empty(labels, device="meta")) if bias else None

    def forward(self, hidden: Tensor, **vocabulary_options: Any) -> tuple[Tensor, None]:
        return torch.nn.functional.linear(hidden, self.weight, self.bias), None
