"""Start Megatron-LM from a checkpoint, see that it loaded every weight, and run it."""

import functools

from megatron.core.utils import unwrap_model
from megatron.training import checkpointing

from tests.oracle.ranks import forward, megatron_lm, weights

# What a user's own script adds: data, schedule and machine. Nothing here describes the model.
RUN_FLAGS = """
    --mock-data --tokenizer-type NullTokenizer --seq-length 16 --micro-batch-size 2 --train-iters 100 --lr 0 --min-lr 0
    --eval-iters 0 --eval-interval 100 --save-interval 100 --no-save-optim --no-save-tokenizer-assets --no-one-logger
    --distributed-backend gloo --use-cpu-initialization --no-gradient-accumulation-fusion --no-masked-softmax-fusion
    --no-persist-layer-norm --no-rope-fusion
"""


def run(job):
    loads = []
    flags = [*job["flags"], *RUN_FLAGS.split()]
    model, optimizer, scheduler = megatron_lm.start(flags, functools.partial(_watched_load, loads))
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
