import shutil

import torch

from tests.support import peers, tiny, tiny_vision, weights

IDS = torch.arange(3, 15)[None]

# A tiny model of each family that has a language model.
MODELS = [*tiny.FAMILIES, *(name for name in tiny_vision.FAMILIES if not name.endswith("_vision")), *peers.TWINS]
NEVER_CUT = (
    "bridge_inkling2",
    "bridge_gemma4_e2b",
    "bridge_gemma4_e4b",
)  # their layers share keys and values, and a table


def save(name, folder):
    """One of MODELS, as a Hugging Face checkpoint below the folder."""
    if name in tiny.FAMILIES:
        return tiny.save(folder / "hf", name, num_hidden_layers=3)
    if name in tiny_vision.FAMILIES:
        return tiny_vision.save(folder / "hf", name)
    return peers.unpack(name, folder) / "hf"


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


def trained(base, folder, leave):
    """The base without some keys, and with every other value changed. Also what an export should then hold."""
    whole = {key: value if leave(key) else value * 2 for key, value in weights.load(base).items()}
    weights.save(shutil.copytree(base, folder), {key: value for key, value in whole.items() if not leave(key)})
    return folder, whole
