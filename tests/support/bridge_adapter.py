"""Write an adapter's folder as Megatron Bridge does, or as ms-swift does if the keys are its own."""

import argparse
import json

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import default_planner, metadata, planner


class InChunks(default_planner.DefaultSavePlanner):
    """Saves each B in this many chunks of rows, as if several ranks had."""

    def __init__(self, chunks):
        super().__init__(flatten_state_dict=False)
        self.chunks = chunks

    def create_local_plan(self):
        items = []
        for key, value in self.state_dict.items():
            count = self.chunks if "linear_out" in key else 1
            size = torch.Size([len(value) // count, *value.shape[1:]])
            for number in range(count):
                offsets = torch.Size([number * size[0]] + [0] * (value.ndim - 1))
                chunk = metadata.ChunkStorageMetadata(offsets, size)
                data = planner.TensorWriteData(chunk, metadata.TensorProperties(value.dtype), value.shape)
                index = metadata.MetadataIndex(key, offsets)
                items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        return planner.SavePlan(items)

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        return self.state_dict[item.index.fqn].narrow(0, chunk.offsets[0], chunk.sizes[0]).clone()


def save(folder, state, alpha, chunks=1, **model):
    dcp.save(state, checkpoint_id=folder, no_dist=True, planner=InChunks(chunks))
    args = argparse.Namespace()
    if any(".lora_A." in key for key in state):
        args = argparse.Namespace(lora_alpha=alpha, tensor_model_parallel_size=1)
    else:
        (folder / "run_config.yaml").write_text(json.dumps({"peft": {"alpha": alpha}, "model": model}))
    torch.save({"args": args}, folder / "common.pt")
    return folder
