"""Train with Megatron-LM's own parser, set-up, train_step, save_checkpoint and load_checkpoint."""

import functools
import json
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.utils import get_model_config, unwrap_model
from megatron.training import checkpointing, global_vars, training

from tests.oracle.ranks import megatron_lm, run_state, weights
from tests.oracle.ranks.forward import write_logits
from tests.oracle.ranks.scripted import HOOKS

LENGTH, BATCH = 16, 4
# What a user's own script adds: data, schedule and machine. The rate still rises at the step where a run resumes.
RUN_FLAGS = f"""
    --mock-data --tokenizer-type NullTokenizer --seq-length {LENGTH} --micro-batch-size 1 --global-batch-size {BATCH}
    --train-iters 20 --lr 2e-3 --min-lr 1e-4 --lr-warmup-iters 5 --lr-warmup-init 1e-3 --weight-decay 0.1
    --hidden-dropout 0 --attention-dropout 0 --eval-iters 0 --eval-interval 100 --save-interval 100
    --no-save-tokenizer-assets --no-one-logger --distributed-backend gloo --use-cpu-initialization --rerun-mode disabled
    --no-gradient-accumulation-fusion --no-masked-softmax-fusion --no-persist-layer-norm --no-rope-fusion
    --no-bias-swiglu-fusion --no-bias-dropout-fusion
"""


def run(job):
    """Each action is ["train", steps], ["train on", batches], ["advance", steps], ["randomise"], ["invent"],
    ["measure"], ["save", form, path] or, last, ["logits", ids, folder].

    Those of ranks/scripted.py, ["tower", ...] and ["freeze", pattern], change the model before it gets an optimizer.
    ranks/run_state.py has more, and with ["draw"] dropout draws from the generators that a checkpoint holds.
    """
    hooks = [functools.partial(HOOKS[action], *details) for action, *details in job["actions"] if action in HOOKS]
    if ["draw"] in job["actions"]:
        run_state.use_cpu_generator()
    model, optimizer, scheduler = megatron_lm.start([*RUN_FLAGS.split(), *job["flags"]], _load, hooks)
    losses = []
    memory = None
    for action, *details in job["actions"]:
        if action == "train":
            losses += [_step(model, optimizer, scheduler) for _ in range(*details)]
        elif action == "train on":
            losses += [_step(model, optimizer, scheduler, batch) for batch in details[0]]
        elif action == "advance":
            global_vars.get_train_state().consumed_train_samples = details[0] * BATCH
            scheduler.step(details[0] * BATCH)
        elif action == "randomise":
            weights.randomise(unwrap_model(model))
            optimizer.reload_model_params()
        elif action == "logits":
            write_logits(unwrap_model(model), *details)
        elif action == "invent":
            _invent(optimizer)
        elif action == "measure":
            memory = _memory(unwrap_model(model), optimizer)
        elif action in run_state.ACTIONS:
            run_state.ACTIONS[action](*details)
        elif action not in (*HOOKS, "draw"):
            _save(model, optimizer, scheduler, *details)
    if dist.get_rank() == dist.get_world_size() - 1:
        state = global_vars.get_train_state()
        result = {
            "losses": losses,
            "memory": memory,
            "iteration": state.iteration,
            "samples": state.consumed_train_samples,
            "scheduler": scheduler.state_dict(),
            "scale": optimizer.get_loss_scale().item(),
            "steps": [group.get("step") for group in optimizer.param_groups],
        }
        with open(job["result"], "w") as file:
            json.dump(result, file)


def _links(optimizer):
    """The optimizers of a chain, in which the layer-wise one is a chain itself."""
    if not hasattr(optimizer, "chained_optimizers"):
        return [optimizer]
    return [link for inner in optimizer.chained_optimizers for link in _links(inner)]


def _load(model, chained, *rest, **options):
    """Megatron's loader is made for fused Adam. torch's needs state before a load, and steps of its own after one."""
    adams = [link.optimizer for link in _links(chained) if isinstance(link.optimizer, torch.optim.AdamW)]
    for adam in adams:
        for master in (master for group in adam.param_groups for master in group["params"]):
            moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[master] = moments | {"step": torch.tensor(0.0)}
    skipped = []  # a strict load that fails is tried again leniently
    for chunk in unwrap_model(model):
        chunk.register_load_state_dict_post_hook(
            lambda _, keys: skipped.extend(keys.missing_keys + keys.unexpected_keys)
        )
    loaded = checkpointing.load_checkpoint(model, chained, *rest, **options)
    assert not skipped, f"load_checkpoint passed over {skipped}"
    for state in (state for adam in adams for state in adam.state.values()):
        state["step"] = state["step"].clone()
    return loaded


def _step(model, optimizer, scheduler, batch=None):
    """With no batch of ids, the data follow from the samples consumed, so a run that lost that count sees others."""
    state, config = global_vars.get_train_state(), get_model_config(model[0])
    first, ranks = state.consumed_train_samples, parallel_state.get_data_parallel_world_size()
    samples = range(first + parallel_state.get_data_parallel_rank(), first + BATCH, ranks)
    data = [iter(samples) for _ in model]

    def forward(numbers, chunk):
        start = next(numbers)
        ids = (5 * start + (1 + start % 2) * torch.arange(LENGTH + 1)[None]) % 24  # there is something to learn
        if batch:
            ids = torch.tensor([batch[start - first]])
        mask = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
        return chunk(ids[:, :-1], torch.arange(LENGTH)[None], mask, labels=ids[:, 1:].contiguous()), _loss

    config.finalize_model_grads_func, config.grad_scale_func = finalize_model_grads, optimizer.scale_loss
    data = data if len(model) > 1 else data[0]
    schedule = get_forward_backward_func()
    losses, skipped, *_ = training.train_step(
        forward, data, model, optimizer, scheduler, config, schedule, state.iteration
    )
    config.finalize_model_grads_func = config.grad_scale_func = None  # a save would put them in run_config.yaml
    assert not skipped
    state.iteration += 1
    state.consumed_train_samples += BATCH
    return float(losses["lm loss"]) if losses else None


def _loss(losses):
    count = torch.tensor(losses.numel(), dtype=torch.int)
    return losses.float().sum(), count, {"lm loss": torch.stack([losses.detach().float().sum(), count])}


@torch.no_grad()
def _invent(chained):
    """State for a model that cannot run on a CPU. It follows from the weights, so that replicas agree."""
    for optimizer in _links(chained):
        weights = {id(shard) for group in getattr(optimizer, "shard_fp32_groups", ()) for shard in group}
        for group in optimizer.param_groups:
            if "eps" in group:  # only Adam counts its steps
                group["step"] = 7
            for master in group["params"]:
                master.mul_(1 if id(master) in weights else 1 + 2**-13)  # too little to change its rounding
                moments = {"exp_avg": (master * 999).sin(), "exp_avg_sq": (master * 77).cos().abs()}
                if "eps" not in group:
                    moments = {"momentum_buffer" if "momentum" in group else "exp_avg": moments["exp_avg"]}
                optimizer.optimizer.state[master] = moments
                if isinstance(optimizer.optimizer, torch.optim.AdamW):
                    moments["step"] = torch.tensor(7.0)
    state = global_vars.get_train_state()
    state.iteration, state.consumed_train_samples = 7, 7 * BATCH


def _memory(chunks, chained):
    """For every rank: its stage, and the bytes that it has allocated for weights and for Adam's state."""
    held = [tensor for chunk in chunks for key, tensor in chunk.state_dict().items() if "_extra_state" not in key]
    held = {tensor.data_ptr(): tensor for tensor in held}.values()
    of_weights = {tensor.untyped_storage().data_ptr() for tensor in held}
    state = []
    for link in chained.chained_optimizers:
        for master, moments in link.optimizer.state.items():
            state += [moments["exp_avg"], moments["exp_avg_sq"]]
            if master.untyped_storage().data_ptr() not in of_weights:
                state.append(master)
    mine = {
        "pp": parallel_state.get_pipeline_model_parallel_rank(),
        "weights": sum(tensor.nbytes for tensor in held),
        "adam": sum(tensor.nbytes for tensor in state),
    }
    ranks = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, mine)
    return ranks


def _save(model, optimizer, scheduler, form, path):
    if form == "by layer":
        with mock.patch.object(get_model_config(model[0]), "hetereogenous_dist_checkpoint", True):
            _save(model, optimizer, scheduler, "fully_reshardable", path)
        return
    global_vars.get_run_config().checkpoint.dist_ckpt_optim_fully_reshardable = form == "fully_reshardable"
    global_vars.get_run_config().checkpoint.verify_integrity = form == "hashed"
    iteration = global_vars.get_train_state().iteration
    form = {"ranks": "torch", "torch_dcp": "torch_dcp"}.get(form, "torch_dist")
    checkpointing.save_checkpoint(iteration, model, optimizer, scheduler, 1e6, save=path, ckpt_format=form)
