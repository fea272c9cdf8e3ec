"""One rank of real nanotron 0.4 on a CPU. Give it checkpoints as arguments, and set RANK, WORLD_SIZE and MEET.

Its loader, sharding and model are its own. flash-attn's three kernels are stood in for. In each checkpoint it
reads ids.pt, and leaves each TP rank's logits.
"""

import dataclasses
import functools
import importlib.machinery
import json
import os
import sys
import types
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.functional import rms_norm, scaled_dot_product_attention


class Rotary(torch.nn.Module):
    def __init__(self, dim, base=10000.0, interleaved=False):
        super().__init__()
        assert interleaved
        self.dim, self.base = dim, base

    def forward(self, q, kv):
        return self.turn(q), torch.stack([self.turn(kv[:, :, 0]), kv[:, :, 1]], dim=2)

    def turn(self, x):
        """[batch, position, head, dim]. Each two neighbours are one complex number."""
        angles = torch.outer(torch.arange(x.shape[1]), self.base ** (-torch.arange(0, self.dim, 2) / self.dim))
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)).contiguous())
        return torch.view_as_real(pairs * torch.exp(1j * angles)[:, None]).flatten(-2)


def attention(q, k, v, max_seqlen_q, causal, softmax_scale, **_):
    q, k, v = (x.unflatten(0, (-1, max_seqlen_q)).transpose(1, 2) for x in (q, k, v))
    out = scaled_dot_product_attention(q, k, v, is_causal=causal, scale=softmax_scale, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)


def norm(x, weight, bias, eps, **_):
    return rms_norm(x, weight.shape, weight, eps)


class OnCpu(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname):
        source = self.get_source(fullname).replace('"cuda"', '"cpu"')
        if fullname == "nanotron.logging":  # this import serves one annotation, and closes a cycle
            source = source.replace("from nanotron.config.config import LoggingArgs", "LoggingArgs = None")
        return compile(source, self.path, "exec")

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        if name.partition(".")[0] != "nanotron":
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = cls(name, spec.origin)
        return spec


def stand_in():
    for name, members in {
        "flash_attn": {"bert_padding": None},
        "flash_attn.flash_attn_interface": {"flash_attn_varlen_func": attention, "flash_attn_with_kvcache": None},
        "flash_attn.layers.rotary": {"RotaryEmbedding": Rotary},
        "flash_attn.ops.triton.layer_norm": {"layer_norm_fn": norm},
    }.items():
        sys.modules[name] = types.ModuleType(name)
        vars(sys.modules[name]).update(members)
    sys.meta_path.insert(0, OnCpu)


def main():
    stand_in()
    from nanotron.config import LlamaConfig, ParallelismArgs
    from nanotron.models import build_model
    from nanotron.models.llama import LlamaForTraining
    from nanotron.parallel import ParallelContext
    from nanotron.serialize import load_weights
    from nanotron.trainer import mark_tied_parameters

    rank, tp = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{os.environ['MEET']}", rank=rank, world_size=tp)
    ParallelContext.set_device = lambda self: None
    context = ParallelContext(tensor_parallel_size=tp, pipeline_parallel_size=1, data_parallel_size=1)
    parallel = ParallelismArgs(dp=1, pp=1, tp=tp, tp_mode="ALL_REDUCE", tp_linear_async_communication=False)
    known = {field.name for field in dataclasses.fields(LlamaConfig)}
    for folder in map(Path, sys.argv[1:]):
        saved = json.loads((folder / "model_config.json").read_text())
        assert saved.keys() - known == {"rope_theta", "rope_interleaved"}  # 0.4 has one value of each
        config = LlamaConfig(**{key: saved[key] for key in known & saved.keys()})
        builder = functools.partial(LlamaForTraining, config, context, parallel)
        model = build_model(builder, context, torch.float32, device=torch.device("cpu"))
        mark_tied_parameters(model, context, parallel)
        load_weights(model, context, folder)
        ids = torch.load(folder / "ids.pt")
        with torch.no_grad():
            logits = model.model(input_ids=ids, input_mask=torch.ones_like(ids, dtype=torch.bool))
        torch.save(logits.transpose(0, 1), folder / f"logits{rank}.pt")
    context.destroy()


if __name__ == "__main__":
    main()
