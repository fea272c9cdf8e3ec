"""Start as pretrain_gpt.py does: Megatron-LM's own parser and set-up."""

import os
import sys
import types
from unittest import mock

import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, initialize, training

from reshard.forward.rank.mcore.stand_ins import mamba
from tests.oracle.ranks import stand_ins
from tests.oracle.ranks.forward import LatentAttention


def start(flags, load, hooks=()):
    """The model's chunks, the optimizer and the scheduler. `load` is called in place of load_checkpoint."""
    torch.cuda.device_count = lambda: 1  # Megatron-LM sets up model parallelism only where it counts a device
    torch.cuda.get_device_properties = lambda *args: types.SimpleNamespace(major=9, minor=0)
    torch.cuda.Event = mock.Mock  # GTP gives each weight one
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    sys.argv = ["pretrain_gpt.py", *flags]
    args = arguments.parse_and_validate_args()
    if args.transformer_impl == "local":
        from megatron.core.models import backends

        backends.DotProductAttention = LatentAttention
        stand_ins.local_layers()
    if args.optimizer_cpu_offload:
        stand_ins.host_memory()
    if args.hybrid_layer_pattern:
        mamba.install()
        model = argument_utils.hybrid_config_from_args(args)
    else:
        model = argument_utils.gpt_config_from_args(args)
    model.pre_wrap_hooks += hooks
    config = argument_utils.pretrain_cfg_container_from_args(args, model)
    global_vars.set_run_config(config)
    config.validate()
    config.finalize()
    groups = initialize.initialize_megatron(allow_no_cuda=True, skip_dependency_compilation=True, training=True)
    training.load_checkpoint = load
    return training.setup_model_and_optimizer(ModelType.encoder_or_decoder, cfg_container=config, pg_collection=groups)
