"""Teach a small Llama one answer with megatron-core, on a CPU. Each process is one pipeline stage.

    torchrun --nproc-per-node 2 examples/train.py --model HF_DIR --load CHECKPOINT --save RUN --steps 4

A real job uses Megatron-LM, with the flags that `reshard args` prints. docs/walkthrough.md runs this script.
"""

# ruff: noqa: E402
import argparse
import contextlib
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoTokenizer

from reshard.forward.rank import cpu

warnings.simplefilter("ignore")  # of GPU libraries that are missing
cpu.install()  # megatron-core expects a GPU. This must come before it is imported.

from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer import TransformerConfig

QUESTION = "What is reshard?"
ANSWER = "reshard moves a checkpoint to any format and layout, and then proves the result."
RATE = 2e-4
TRACKER = "latest_checkpointed_iteration.txt"


def build_model(hf):
    """This process's stage of the model that a Hugging Face config describes."""
    if hf.model_type != "llama" or hf.rope_parameters["rope_type"] != "default" or hf.attention_bias or hf.mlp_bias:
        raise SystemExit("This example builds only a Llama with no biases and no RoPE scaling.")
    config = TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        kv_channels=hf.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        pipeline_model_parallel_size=dist.get_world_size(),
        pipeline_dtype=torch.bfloat16,
        params_dtype=torch.bfloat16,
        bf16=True,
        use_cpu_initialization=True,
        perform_initialization=False,
        finalize_model_grads_func=finalize_model_grads,
    )
    model = GPTModel(
        config,
        get_gpt_layer_local_spec(normalization="RMSNorm"),
        vocab_size=hf.vocab_size,
        max_sequence_length=hf.max_position_embeddings,
        pre_process=parallel_state.is_pipeline_first_stage(),
        post_process=parallel_state.is_pipeline_last_stage(),
        share_embeddings_and_output_weights=hf.tie_word_embeddings,
        position_embedding_type="rope",
        rotary_base=hf.rope_parameters["rope_theta"],
    )
    return DistributedDataParallel(
        config, DistributedDataParallelConfig(use_distributed_optimizer=True), model.bfloat16()
    )


def build_optimizer(model):
    config = OptimizerConfig(
        lr=RATE, min_lr=0.0, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True
    )
    return get_megatron_optimizer(config, [model])


def build_scheduler(optimizer):
    """The rate falls to zero in 20 steps."""
    rates = {"init_lr": 0.0, "max_lr": RATE, "min_lr": 0.0, "lr_warmup_steps": 0, "lr_decay_steps": 20}
    decay = {"start_wd": 0.0, "end_wd": 0.0, "wd_incr_steps": 20, "wd_incr_style": "constant"}
    return OptimizerParamScheduler(optimizer, lr_decay_style="linear", **rates, **decay)


def sharded_state(model, optimizer, metadata, is_loading=False):
    """Megatron's description of the tensors that this process holds."""
    metadata = metadata | {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    state = {"model": model.module.sharded_state_dict(metadata=metadata)}
    if "distrib_optim_sharding_type" in metadata:
        state["optimizer"] = optimizer.sharded_state_dict(state, is_loading=is_loading, metadata=metadata)
    return state


def allocate_moments(adam):
    """Megatron's loader is made for fused Adam. torch's must have some state before a load."""
    for group in adam.param_groups:
        for master in group["params"]:
            moments = {name: torch.zeros_like(master) for name in ("exp_avg", "exp_avg_sq")}
            adam.state[master] = moments | {"step": torch.tensor(0.0)}


@contextlib.contextmanager
def steps_set_aside(adam):
    """torch's Adam also counts steps for each parameter, where Megatron loads one count for each group."""

    def remove_steps(_):
        for moments in adam.state.values():
            del moments["step"]

    with adam.register_load_state_dict_post_hook(remove_steps):
        yield
    for group in adam.param_groups:
        for master in group["params"]:
            adam.state[master]["step"] = torch.tensor(float(group["step"]))


def load(model, optimizer, scheduler, run):
    """Load the run's latest iteration, with the optimizer's state if it has any."""
    folder = str(run / f"iter_{int((run / TRACKER).read_text()):07d}")
    adam = optimizer.optimizer
    allocate_moments(adam)
    metadata = dist_checkpointing.load_content_metadata(folder) or {}
    state = dist_checkpointing.load(sharded_state(model, optimizer, metadata, is_loading=True), folder)
    model.module.load_state_dict(state["model"])
    if "optimizer" not in state:
        optimizer.reload_model_params()
        return
    with steps_set_aside(adam):
        optimizer.load_state_dict(state["optimizer"])
    scheduler.load_state_dict(state["opt_param_scheduler"])


def save(model, optimizer, scheduler, run):
    """Save in Megatron-LM's default form, whose optimizer state Megatron loads only at the same TP and PP."""
    step = scheduler.num_steps
    folder = run / f"iter_{step:07d}"
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    args = argparse.Namespace(
        tensor_model_parallel_size=1,
        pipeline_model_parallel_size=dist.get_world_size(),
        transformer_impl="local",
        use_distributed_optimizer=True,
    )
    state = sharded_state(model, optimizer, metadata) | {"args": args, "iteration": step, "checkpoint_version": 3.0}
    state["opt_param_scheduler"] = scheduler.state_dict()
    dist_checkpointing.save(state, str(folder), content_metadata=metadata)
    if dist.get_rank() == 0:
        (run / TRACKER).write_text(str(step))


def train_step(model, optimizer, ids, answer_start):
    """One step on one conversation. Only the last stage gets a loss."""
    length = ids.shape[1] - 1

    def loss_of_answer(losses):
        loss = losses[0, answer_start - 1 :].float().mean()
        return loss, loss.item()

    def forward(_, stage):
        later = torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
        return stage(ids[:, :-1], torch.arange(length)[None], later, labels=ids[:, 1:]), loss_of_answer

    model.zero_grad_buffer()
    optimizer.zero_grad()
    losses = get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=length,
        micro_batch_size=1,
    )
    optimizer.step()
    return losses[0] if losses else None


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", required=True, help="a Hugging Face folder, for its config and tokenizer")
    parser.add_argument("--load", required=True, type=Path, help="the Megatron checkpoint to start from")
    parser.add_argument("--save", type=Path, help="the folder to save the last step in")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()

    dist.init_process_group("gloo")
    parallel_state.initialize_model_parallel(pipeline_model_parallel_size=dist.get_world_size())
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    model = build_model(AutoConfig.from_pretrained(options.model))
    optimizer = build_optimizer(model)
    scheduler = build_scheduler(optimizer)
    load(model, optimizer, scheduler, options.load)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": ANSWER}]
    ids = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    answer_start = len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])
    for _ in range(options.steps):
        loss = train_step(model, optimizer, ids, answer_start)
        scheduler.step(1)
        if loss is not None:
            print(f"step {scheduler.num_steps}: loss {loss:.3f}", flush=True)
    if options.save:
        save(model, optimizer, scheduler, options.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
