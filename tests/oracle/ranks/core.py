"""Build megatron-core's GPTModel, load a checkpoint strictly, run it, and save it again if asked."""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
from megatron.core.fusions.fused_bias_geglu import quick_gelu
from megatron.core.transformer.transformer_config import MLATransformerConfig, TransformerConfig

from tests.oracle.ranks import forward, stand_ins, weights

SIZES = ("tensor_model", "pipeline_model", "virtual_pipeline_model", "expert_model", "expert_tensor")


def run(job):
    sizes = {f"{name}_parallel_size": job["config"][f"{name}_parallel_size"] for name in SIZES}
    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=False)
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    chunks = _build(job)
    weights.poison(chunks.values())
    load(chunks, Path(job["checkpoint"]), job["strictness"])
    weights.assert_overwritten(chunks.values())
    if job["save"]:
        stand_ins.save_helpers()
    for request in job["save"]:
        save(chunks, sizes, **request)
    if job["config"].get("moe_use_legacy_grouped_gemm"):
        for chunk in chunks.values():
            chunk.config.bf16 = True  # GroupedMLP asks for this on behalf of its kernel; the stand-in runs in fp32
    forward.record(list(chunks.values()), job)


def _build(job):
    fields = dict(job["config"])
    if fields.get("moe_use_legacy_grouped_gemm"):
        stand_ins.grouped_gemm()
    fields["activation_func"] = {"silu": torch.nn.functional.silu, "quick_gelu": quick_gelu}[fields["activation_func"]]
    kind = MLATransformerConfig if fields.get("multi_latent_attention") else TransformerConfig
    later = {name: fields.pop(name) for name in list(fields) if name.startswith("yarn_")}
    config = kind(**fields, use_cpu_initialization=True, pipeline_dtype=torch.float32)
    vars(config).update(later)  # GPTModel reads these, but the config does not declare them
    stages = config.virtual_pipeline_model_parallel_size
    names = {f"model{stage}": stage for stage in range(stages)} if stages else {"model": None}
    return {name: forward.build(config, stage, job["spec"] == "te", **job["model"]) for name, stage in names.items()}


def _sharded(chunks, metadata):
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    return {
        name: chunk.sharded_state_dict(metadata={**metadata, "dp_cp_group": group}) for name, chunk in chunks.items()
    }


def _rank_file(folder):
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02d}"
    if parallel_state.get_pipeline_model_parallel_world_size() > 1:
        name += f"_{parallel_state.get_pipeline_model_parallel_rank():03d}"
    if parallel_state.get_expert_model_parallel_world_size() > 1:
        name += f"_{parallel_state.get_expert_model_parallel_rank():03d}"
    return folder / name / "model_optim_rng.pt"


def _writes_its_file():
    """Of the ranks that share a file's name, the first."""
    files = [None] * dist.get_world_size()
    dist.all_gather_object(files, _rank_file(Path()))
    return files.index(_rank_file(Path())) == dist.get_rank()


def load(chunks, run_folder, strictness):
    folder = run_folder / f"iter_{int((run_folder / 'latest_checkpointed_iteration.txt').read_text()):07d}"
    if (folder / ".metadata").exists():
        metadata = dist_checkpointing.load_content_metadata(str(folder)) or {}
        state = dist_checkpointing.load(_sharded(chunks, metadata), str(folder), strict=strictness)
    else:
        with torch.serialization.safe_globals([argparse.Namespace]):
            state = torch.load(_rank_file(folder), weights_only=True)
    for name, chunk in chunks.items():
        chunk.load_state_dict(state[name], strict=True)


def save(chunks, args, path, form, metadata):
    """In bf16, as a training job would. A "bare" folder is dist_checkpointing.save's output and nothing else."""
    folder = Path(path) if form == "bare" else Path(path, "iter_0000010")
    folder.mkdir(parents=True, exist_ok=True)
    common = {"args": argparse.Namespace(**args), "checkpoint_version": 3.0, "iteration": 10}
    parameters = [parameter for chunk in chunks.values() for parameter in chunk.parameters()]
    for parameter in parameters:
        parameter.data = parameter.data.bfloat16()
    dist.barrier()
    if form == "bare":
        dist_checkpointing.save(_sharded(chunks, metadata)["model"], str(folder))
    elif form == "torch_dist":
        dist_checkpointing.save(common | _sharded(chunks, metadata), str(folder), content_metadata=metadata)
    elif _writes_its_file():
        _rank_file(folder).parent.mkdir()
        states = {name: chunk.state_dict_for_save_checkpoint() for name, chunk in chunks.items()}
        torch.save(common | states, _rank_file(folder))
    if form != "bare" and dist.get_rank() == 0:
        Path(path, "latest_checkpointed_iteration.txt").write_text("10")
    for parameter in parameters:
        parameter.data = parameter.data.float()
