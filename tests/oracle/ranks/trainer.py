"""Start as pretrain_gpt.py does: Megatron-LM's own parser, set-up and load_checkpoint."""

import os
import sys

import torch
from megatron.core.enums import ModelType
from megatron.core.utils import unwrap_model
from megatron.training import argument_utils, arguments, checkpointing, global_vars, initialize, training

from tests.oracle.ranks import forward, weights

# What a user's own script adds: data, schedule and machine. Nothing here describes the model.
RUN_FLAGS = """
    --mock-data --tokenizer-type NullTokenizer --seq-length 16 --micro-batch-size 2 --train-iters 100 --lr 0 --min-lr 0
    --eval-iters 0 --eval-interval 100 --save-interval 100 --no-save-optim --no-save-tokenizer-assets --no-one-logger
    --distributed-backend gloo --use-cpu-initialization --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-persist-layer-norm --no-rope-fusion
"""


def run(job):
    torch.cuda.device_count = lambda: 1  # Megatron-LM sets up model parallelism only where it counts a device
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "1"
    sys.argv = ["pretrain_gpt.py", *job["flags"], *RUN_FLAGS.split()]
    args = arguments.parse_and_validate_args()
    config = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    global_vars.set_run_config(config)
    config.validate()
    config.finalize()
    groups = initialize.initialize_megatron(allow_no_cuda=True, skip_dependency_compilation=True, training=True)
    loads = []
    training.load_checkpoint = lambda model, *rest, **options: _watched_load(loads, model, *rest, **options)
    model, optimizer, scheduler = training.setup_model_and_optimizer(
        ModelType.encoder_or_decoder, cfg_container=config, pg_collection=groups
    )
    chunks = unwrap_model(model)
    assert len(loads) >= len(chunks), "load_checkpoint loaded nothing"
    assert not any(loads), f"load_checkpoint passed over keys: {loads}"
    weights.assert_overwritten(chunks)
    for form, path in job["save"].items():
        checkpointing.save_checkpoint(10, model, optimizer, scheduler, 0, save=path, ckpt_format=form)
    forward.record(chunks, job)


def _watched_load(loads, model, *rest, **options):
    """A strict load that fails is tried again leniently, with only a line in the log to show for it."""
    weights.poison(unwrap_model(model))
    for chunk in unwrap_model(model):
        chunk.register_load_state_dict_post_hook(lambda _, keys: loads.append(keys.missing_keys + keys.unexpected_keys))
    return checkpointing.load_checkpoint(model, *rest, **options)
