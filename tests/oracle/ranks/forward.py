"""Run loaded chunks in fp32, through Megatron's own pipeline schedule."""

import copy
import os
import re
import sys

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt import gpt_layer_specs as specs
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.moe import moe_utils

from tests.oracle.ranks.weights import weights

LOCAL_NAMES = [
    (r"self_attention\.linear_qkv\.layer_norm_", "input_layernorm."),
    (r"mlp\.linear_fc1\.layer_norm_", "pre_mlp_layernorm."),
    (r"linear_(q|kv)_up_proj\.layer_norm_", r"\1_layernorm."),
    (r"experts\.(linear_fc\d)\.(weight|bias)(\d+)$", r"experts.local_experts.\3.\1.\2"),
]
KERNELS = """
    apply_rope_fusion bias_activation_fusion bias_dropout_fusion masked_softmax_fusion persist_layer_norm
    gradient_accumulation_fusion moe_grouped_gemm moe_permute_fusion overlap_p2p_comm bf16 fp16
"""


class LatentAttention(DotProductAttention):
    """Latent attention passes two keywords that only Transformer Engine's attention takes."""

    def __init__(self, *args, k_channels=None, v_channels=None, **kwargs):
        super().__init__(*args, **kwargs)


def build(config, stage, engine, **options):
    """One model chunk, with the layer spec that pretrain_gpt.py would choose."""
    if config.num_moe_experts:
        spec = specs.get_gpt_decoder_block_spec(config, engine, normalization="RMSNorm", vp_stage=stage)
        for layer in spec.layer_specs if config.multi_latent_attention and not engine else ():
            layer.submodules.self_attention.submodules.core_attention = LatentAttention
    elif engine:
        spec = specs.get_gpt_layer_with_transformer_engine_spec(qk_layernorm=config.qk_layernorm)
    else:
        spec = specs.get_gpt_layer_local_spec(qk_layernorm=config.qk_layernorm, normalization="RMSNorm")
    mtp = specs.get_gpt_mtp_block_spec(config, spec, engine, vp_stage=stage) if config.mtp_num_layers else None
    first = parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage)
    last = parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage)
    return GPTModel(
        config, spec, pre_process=first, post_process=last, mtp_block_spec=mtp, vp_stage=stage, **options
    ).eval()


@torch.no_grad()
def record(chunks, job):
    """Write the logits, and the output of each MTP layer, to the job's result file."""
    if "transformer_engine.pytorch" in sys.modules:
        chunks = [_runnable_twin(chunk) for chunk in chunks]
    ids = torch.tensor(job["ids"])
    batch, length = ids.shape
    inputs = ids, torch.arange(length).repeat(batch, 1), torch.ones(1, 1, length, length, dtype=torch.bool).triu(1)
    last, hidden = chunks[-1], []
    has_mtp = last.mtp_process
    for chunk in chunks:  # with MTP on, the model wants labels and gives only a loss
        chunk.mtp_process, chunk.config.mtp_num_layers = False, None
    last.decoder.register_forward_hook(lambda module, args, output: hidden.append(output))

    def step(data, model):
        return model(*inputs, runtime_gather_output=True), lambda output, **kwargs: output.clone()

    outputs = get_forward_backward_func()(
        forward_step_func=step,
        data_iterator=[None] * len(chunks) if len(chunks) > 1 else None,
        model=chunks if len(chunks) > 1 else last,
        num_microbatches=last.config.pipeline_model_parallel_size,  # the interleaved schedule wants a multiple of it
        seq_length=length,
        micro_batch_size=batch,
        forward_only=True,
        collect_non_loss_data=True,
    )
    if last.post_process:
        result = {"logits": outputs[0], **(_mtp_outputs(last, hidden[0], *inputs) if has_mtp else {})}
        torch.save(result, f"{job['results']}/{torch.distributed.get_rank()}.pt")


def write_logits(chunks, ids, folder):
    """In fp32, from chunks of any precision. The last stage's ranks each write a file."""
    for module in (module for chunk in chunks for module in chunk.float().eval().modules()):
        if hasattr(module, "config"):
            vars(module.config).update(params_dtype=torch.float32, pipeline_dtype=torch.float32, bf16=False)
    os.makedirs(folder, exist_ok=True)
    record(chunks, {"ids": ids, "results": folder})


def _mtp_outputs(chunk, hidden, ids, positions, mask):
    chunk.config.mtp_num_layers = len(chunk.mtp.layers)
    rotary = chunk.rotary_pos_emb(ids.shape[1]) if hasattr(chunk, "rotary_pos_emb") else None
    joined = chunk.mtp(ids, positions, hidden, mask, rotary_pos_emb=rotary, embedding=chunk.embedding)
    return {f"mtp{depth}": part.transpose(0, 1) for depth, part in enumerate(joined.split(len(hidden))[1:])}


def _runnable_twin(chunk):
    """Transformer Engine's kernels need a GPU, so its weights are copied into a chunk of the local spec."""
    moe_utils.te_general_gemm = None
    config = copy.copy(chunk.config)
    vars(config).update(dict.fromkeys(KERNELS.split(), False), transformer_impl="local", batch_p2p_comm=True)
    config.params_dtype = config.pipeline_dtype = torch.float32
    names = ("vocab_size", "max_sequence_length", "share_embeddings_and_output_weights", "position_embedding_type")
    twin = build(config, chunk.vp_stage, False, **{name: getattr(chunk, name) for name in names})
    if hasattr(chunk, "rotary_pos_emb"):
        twin.rotary_pos_emb = chunk.rotary_pos_emb
    if getattr(twin.decoder, "final_layernorm", None) is not None:  # even the local spec takes this from the engine
        twin.decoder.final_layernorm = torch.nn.RMSNorm(config.hidden_size, config.layernorm_epsilon)
    loaded = {_local_name(name): tensor for name, tensor in weights(chunk).items()}
    assert loaded.keys() == weights(twin).keys(), loaded.keys() ^ weights(twin).keys()
    for name, tensor in weights(twin).items():
        value = loaded[name]
        if "_down_proj" in name and len(value) > len(tensor):  # the engine keeps these whole on every rank
            value = value.split(len(tensor))[parallel_state.get_tensor_model_parallel_rank()]
        assert value.shape == tensor.shape, name
        tensor.copy_(value)
    return twin


def _local_name(name):
    for pattern, replacement in LOCAL_NAMES:
        name = re.sub(pattern, replacement, name)
    return name
