"""Stand-ins for the attention kernels, over vLLM's paged cache."""

import torch
from vllm import _cpu_ops as ops
from vllm.platforms.cpu import CpuPlatform
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl, MLACommonBackend

from tests.engines.inside.attention import attend
from tests.engines.inside.patching import replaces

for backend in (CPUAttentionBackend, CPUMLABackend, MLACommonBackend):
    backend.get_supported_head_sizes = classmethod(lambda cls: [])  # any
ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_choose_backend = CpuPlatform.get_attn_backend_cls


@replaces(CpuPlatform)
@classmethod
def get_attn_backend_cls(cls, selected_backend, attn_selector_config, **options):
    """Let a model with sparse attention be built and loaded. Its forward fails, for want of the indexer's kernels."""
    CPUMLAImpl.is_sparse = attn_selector_config.use_sparse
    return _choose_backend(selected_backend, attn_selector_config._replace(use_sparse=False), **options)


@replaces(CPUAttentionBackendImpl)
def do_kv_cache_update(self, layer, key, value, cache, slots):
    block = cache.shape[2]
    cache[slots // block, :, slots % block] = torch.cat([key, value], -1)[: len(slots)].to(cache.dtype)


@replaces(CPUAttentionBackendImpl)
def forward(self, layer, query, key, value, cache, batch, output, **_):
    if not batch:  # a warm-up
        return output
    block = cache.shape[2]
    for row, length in enumerate(batch.seq_lens.tolist()):
        start, end = batch.query_start_loc[row : row + 2].tolist()
        at = torch.arange(length)
        both = cache[batch.block_table[row, at // block].long(), :, at % block].nan_to_num()
        k = both[..., : self.head_size]
        v = both[..., self.head_size :]
        q = query[start:end]
        output[start:end] = attend(q, k, v, self.scale, self.sliding_window, self.logits_soft_cap, self.sinks)
    return output


@replaces(ops)
def mla_decode_kvcache_cpu(out, q, cache, scale, table, lengths):
    for row, length in enumerate(lengths.tolist()):
        latent = cache.view(len(cache), -1, q.shape[-1])[table[row].long()].flatten(0, 1)[:length, None]
        out[row] = attend(q[row : row + 1], latent, latent[..., : out.shape[-1]], scale)[0]
