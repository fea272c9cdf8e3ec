"""Stand-ins for the kernels that keep a batch's books. No speculative tokens, and greedy sampling only."""

import torch
from vllm import _cpu_ops as ops

from tests.engines.inside.patching import replaces


def _spans(requests: torch.Tensor, starts: torch.Tensor) -> list[tuple[int, int, int, int]]:
    """Each request's row in the batch, its slot in the state, and where its tokens start and end."""
    bounds = starts.tolist()
    return [(row, slot, bounds[row], bounds[row + 1]) for row, slot in enumerate(requests.tolist())]


@replaces(ops)
def gather_block_table_cpu(table, out, requests, counts, rows):
    for row, slot in enumerate(requests.tolist()):
        out[row, : counts[slot]] = table[slot, : counts[slot]]


@replaces(ops)
def compute_slot_mapping_cpu(table, out, requests, starts, positions, block, enabled, pad):
    out.fill_(pad)
    if not enabled:
        return
    for _, slot, start, end in _spans(requests, starts):
        at = positions[start:end]
        out[start:end] = table[slot, at // block] * block + at % block


@replaces(ops)
def prepare_prefill_inputs_cpu(ids, following, requests, starts, tokens, prompt, done):
    for _, slot, start, end in _spans(requests, starts):
        if done[slot] < prompt[slot]:
            ids[start:end] = tokens[slot, done[slot] : done[slot] + end - start]


@replaces(ops)
def prepare_pos_seq_lens_cpu(requests, starts, done, positions, lengths):
    lengths.zero_()
    for row, slot, start, end in _spans(requests, starts):
        positions[start:end] = done[slot] + torch.arange(end - start)
        lengths[row] = done[slot] + end - start


@replaces(ops)
def prepare_mrope_positions_cpu(positions, prompt_positions, delta, requests, starts, prompt, done):
    for _, slot, start, end in _spans(requests, starts):
        positions[:, start:end] = done[slot] + torch.arange(end - start)  # in text, every axis is the position


@replaces(ops)
def combine_sampled_and_draft_tokens_cpu(ids, requests, sampled, starts, lengths, prompt, *_):
    for row, slot, _, end in _spans(requests, starts):
        if lengths[row] > prompt[slot]:
            ids[end - 1] = sampled[slot].item()
    return starts[1 : len(requests) + 1].long() - 1


@replaces(ops)
def post_update_cpu(requests, done, last, counts, sampled, new, rejected, starts, tokens, total):
    for row, slot, start, end in _spans(requests, starts):
        done[slot] += end - start
        if new[row]:
            last[slot] = sampled[row, 0]
            tokens[slot, total[slot]] = sampled[row, 0]
            total[slot] += 1


@replaces(ops)
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)
