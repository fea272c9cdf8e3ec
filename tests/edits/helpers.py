import torch

from tests.frontier import peers

IDS = torch.arange(3, 15)[None]


def logits(folder):
    with torch.no_grad():
        return peers.model(folder)(IDS).logits


def cut(tensors, kept):
    """What --layers should give, by the keys alone."""
    found = {}
    for key, value in tensors.items():
        before, _, rest = key.partition("layers.")
        number, _, rest = rest.partition(".")
        if not rest or "vis" in before or "audio" in before:
            found |= {} if key.startswith("mtp.") else {key: value}
        elif int(number) in kept and "mtp" not in before:
            found[f"{before}layers.{kept.index(int(number))}.{rest}"] = value
    return found
