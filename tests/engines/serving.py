"""What the tests of serving with no export share."""

import shutil

import torch

from tests.support import weights

TRANSFER = {"weight_transfer_config": {"backend": "reshard"}}


def starting_from(source, **options):
    return {"load_format": "reshard", "model_loader_extra_config": {"source": source, **options}, **TRANSFER}


def trained(model, folder, seed):
    """A copy of the model in which every weight has moved."""

    def move(tensors):
        torch.manual_seed(seed)
        for tensor in tensors.values():
            tensor.mul_(1 + 0.3 * torch.randn_like(tensor))

    return weights.edit(shutil.copytree(model, folder), move)
