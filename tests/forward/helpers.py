import dataclasses
import itertools

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import reshard
from reshard.api._sides import side_of
from reshard.api.options import parse
from tests.support import tiny

YARN = {"rope_type": "yarn", "rope_theta": 10000.0, "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def open_side(path, **options):
    return side_of(parse("inspect", path, options).source.open())


def convert(source, target, to="megatron", **options):
    reshard.convert(source, target, to=to, verify="none", executor="local", **options)
    return target


def two_ranks(family):
    """The smallest layout that cuts both the dense weights and the experts."""
    return {"tp": 2, "ep": 2, "etp": 1} if "num_experts_per_tok" in tiny.FAMILIES[family] else {"tp": 2}


def edit(folder, change):
    """Change a single-file Hugging Face checkpoint in place."""
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: value.contiguous().clone() for name, value in tensors.items()}, folder / "model.safetensors")
    return folder


def edit_rank(folder, rank, change):
    """Change the model in one rank file of a checkpoint that these tests wrote or unpacked."""
    (path,) = folder.glob(f"*/mp_rank_{rank}/model_optim_rng.pt")
    saved = torch.load(path, weights_only=False)
    change(saved["model"])
    torch.save(saved, path)


def without_flag(side, flag):
    """The side, had `reshard args` left this flag and its values out."""
    at = side.flags.index(flag)
    after = itertools.dropwhile(lambda word: not word.startswith("--"), side.flags[at + 1 :])
    return dataclasses.replace(side, flags=(*side.flags[:at], *after))


def located(result):
    mismatch = result["first_mismatch"]
    assert result["ok"] is (mismatch is None)
    return mismatch and (mismatch["layer"], mismatch["module"], mismatch["expert"])


class Limited:
    """A group that claims other hardware than it has."""

    def __init__(self, group, **capacity):
        self._group, self._capacity = group, capacity

    def capacity(self):
        return self._group.capacity()._replace(**self._capacity)

    def __getattr__(self, name):
        return getattr(self._group, name)


def add_tokenizer(folder, template=None):
    """A tokenizer with one token for each byte."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({char: number for number, char in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template)
    tokenizer.save_pretrained(folder)
    return tokenizer
