"""Write what the trainers' benchmarks read. torch writes each file; ZeRO's are laid out here, and have no moments."""

import os
import struct
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from benchmarks.sections.values import CONFIG
from tests.support.presets import PRESETS
from tests.support.trainers import as_rank

RANKS = 4
MANY = 512
MARK = 0x7FFFFF01  # stands for a rank's coordinate


def empty_state(fields: dict) -> tuple[transformers.PretrainedConfig, dict[str, torch.Tensor]]:
    config = transformers.AutoConfig.for_model(**fields | {"torch_dtype": "float32"})
    with torch.device("meta"):
        return config, transformers.AutoModelForCausalLM.from_config(config).state_dict()


def save_zero(folder: Path, stage: int, state: dict, rank: int, ranks: int, share: torch.Tensor) -> list[Path]:
    step = folder / "global_step1"
    step.mkdir(parents=True, exist_ok=True)
    (folder / "latest").write_text(step.name)
    name = "fp32_flat_groups" if stage == 3 else "single_partition_of_fp32_groups"
    paths = [step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"]
    torch.save({"optimizer_state_dict": {"zero_stage": stage, "partition_count": ranks, name: [share]}}, paths[0])
    if stage == 3 or rank == 0:
        prefix = f"zero_pp_rank_{rank}_" if stage == 3 else ""
        paths.append(step / f"{prefix}mp_rank_00_model_states.pt")
        module = {key: torch.empty(0) if stage == 3 else value.bfloat16() for key, value in state.items()}
        shapes = [{key: value.shape for key, value in state.items()}]
        torch.save({"module": module, "param_shapes": shapes, "buffer_names": [], "shared_params": {}}, paths[1])
    return paths


def save_rank(rank: int, folder: Path) -> None:
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=RANKS)
    state = load_file(folder / "hf/model.safetensors")
    mesh = init_device_mesh("cpu", (RANKS,))
    own = {key: distribute_tensor(value, mesh, [Shard(0)], src_data_rank=None) for key, value in state.items()}
    torch.save(own, folder / f"verl/model_world_size_{RANKS}_rank_{rank}.pt")
    dcp.save({"model": own}, checkpoint_id=folder / "dcp")
    dcp.save(own, storage_writer=dcp.HuggingFaceStorageWriter(str(folder / "sharded"), save_distributed=True))
    save_zero(
        folder / "zero3", 3, state, rank, RANKS, torch.cat([v.flatten().chunk(RANKS)[rank] for v in state.values()])
    )
    whole = torch.cat([value.flatten() for value in state.values()])
    save_zero(folder / "zero2", 2, state, rank, RANKS, whole.chunk(RANKS)[rank].clone())


def small(folder: Path) -> None:
    config, state = empty_state(CONFIG | {"num_hidden_layers": 2})
    config.save_pretrained(folder / "hf")
    save_file({key: torch.rand(value.shape) for key, value in state.items()}, folder / "hf/model.safetensors")
    (folder / "verl").mkdir()
    torch.multiprocessing.start_processes(save_rank, (folder,), RANKS, start_method="spawn")
    next((folder / "sharded").rglob("shard-*")).parent.rename(folder / "automodel")


def large(folder: Path) -> None:
    """Ranks whose shards have the same shapes have the same file, but for the coordinate."""
    config, state = empty_state(PRESETS["qwen3-235b"])
    for name in ("zero3", "verl/huggingface"):
        config.save_pretrained(folder / name)
    with torch.serialization.skip_data(materialize_fake_tensors=True), torch._subclasses.FakeTensorMode():
        share = torch.empty(sum(-(-value.numel() // MANY) for value in state.values()))
        firsts = save_zero(folder / "zero3", 3, state, 0, MANY, share)
    for rank in range(1, MANY):
        for path in firsts:
            os.link(path, path.with_name(path.name.replace("pp_rank_0", f"pp_rank_{rank}")))
    models: dict[tuple[int, ...], tuple[Path, int]] = {}
    for rank in range(MANY):
        rows = tuple(_rows_of_rank(len(value), rank) for value in state.values())
        if rows not in models:
            models[rows] = _model_rank(folder / f"model-{rank}.pt", state, rows)
        path = folder / f"verl/model_world_size_{MANY}_rank_{rank}.pt"
        subprocess.run(["cp", "--sparse=always", models[rows][0], path], check=True)
        with path.open("r+b") as file:
            file.seek(models[rows][1])
            file.write(struct.pack("<i", rank))


def _rows_of_rank(rows: int, rank: int) -> int:
    """As torch.chunk deals them out: the last ranks get fewer, or none."""
    each = -(-rows // MANY)
    return max(0, min(each, rows - rank * each))


def _model_rank(path: Path, state: dict, rows: tuple[int, ...]) -> tuple[Path, int]:
    """Its file, and where the coordinate is in that."""
    with as_rank(0, (MANY,)) as mesh:
        own = {
            key: DTensor.from_local(torch.empty(n, *v.shape[1:]), mesh, [Shard(0)], shape=v.shape, stride=v.stride())
            for (key, v), n in zip(state.items(), rows, strict=True)
        }
        for held in {id(value.device_mesh): value.device_mesh for value in own.values()}.values():
            held._coordinate_on_dim = (MARK,)
        torch.serialization.set_crc32_options(False)  # each rank's coordinate is patched into the pickle
        with torch.serialization.skip_data():
            torch.save(own, path)
    with path.open("rb") as file:
        return path, file.read(1 << 22).index(struct.pack("<i", MARK))


if __name__ == "__main__":
    {"small": small, "large": large}[sys.argv[1]](Path(sys.argv[2]))
