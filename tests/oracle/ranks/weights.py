"""Make a load that skips a weight fail. Megatron itself lets several such loads pass."""

import zlib

import torch


def weights(chunk):
    """The chunk's tensors by name. They share its memory."""
    state = chunk.state_dict()
    return {name: value for name, value in state.items() if torch.is_tensor(value) and "_extra_state" not in name}


def poison(chunks):
    for chunk in chunks:
        for tensor in weights(chunk).values():
            tensor.fill_(torch.nan)


def assert_overwritten(chunks):
    left = [name for chunk in chunks for name, tensor in weights(chunk).items() if tensor.isnan().any()]
    assert not left, f"not overwritten: {left}"


@torch.no_grad()
def randomise(chunks):
    """Values that bf16 holds, alike wherever Megatron's sharded state dict says that ranks share a weight."""
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    for chunk in chunks:
        requests = chunk.sharded_state_dict(metadata={"dp_cp_group": group})
        for name, tensor in weights(chunk).items():
            request = requests.get(name)
            if hasattr(request, "build"):
                request = next(iter(request.build()))
            seed = zlib.crc32(repr(request and (request.key, request.global_offset)).encode())
            values = torch.randn(tensor.shape, generator=torch.Generator().manual_seed(seed))
            tensor.copy_((values * (0.2 if tensor.ndim > 1 else 0.5)).bfloat16())
