"""Make a load that skips a weight fail. Megatron itself lets several such loads pass."""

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
