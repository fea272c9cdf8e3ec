"""What a refusal says of keys that the model has no place for, and the buffers that need none."""

import re

import pytest
import torch
import torch.distributed.checkpoint as dcp

import reshard
from tests.support import tiny, weights

UP = "model.layers.1.mlp.up_proj.weight"


def renamed(old, new):
    return lambda tensors: tensors.update({new: tensors.pop(old)})


def added(*keys):
    return lambda tensors: tensors.update({key: torch.ones(2, 3) for key in keys})


LOOKS = {
    f"is {UP!r}, which the model needs": renamed(UP, UP.replace("up_proj", "up_prj")),
    "Without the prefix 'actor.'": renamed(UP, f"actor.{UP}"),
    "a value head": added("v_head.other.weight"),
    "--adapter": added("model.layers.0.mlp.up_proj.lora_A.weight"),
    "All of them lie under 'audio_tower'": added("audio_tower.conv.weight", "audio_tower.fc.weight"),
    f"is {UP!r}.": added(UP.replace("weight", "weights")),
    "is 'model.layers.0.mlp.up_proj.weight'.": added(UP.replace("1", "9")),
}


@pytest.mark.parametrize("words", LOOKS)
def test_a_refusal_says_what_the_keys_look_like(words, tmp_path):
    source = weights.edit(tiny.save(tmp_path / "in", "llama"), LOOKS[words])
    with pytest.raises(reshard.InputError, match=re.escape(words)) as refusal:
        reshard.convert(source, tmp_path / "out", "megatron")
    assert not re.search("config|[Rr]emove", str(refusal.value))


def test_the_config_is_blamed_for_a_whole_layer_more(tmp_path):
    source = weights.edit_config(tiny.save(tmp_path / "in", "llama", num_hidden_layers=3), num_hidden_layers=2)
    with pytest.raises(reshard.InputError, match=r"'model\.layers\.2' is a whole layer.*Use the config"):
        reshard.convert(source, tmp_path / "out", "hf", mtp="drop")


def save_as(container, tensors, like, folder):
    folder.mkdir()
    (folder / "config.json").write_bytes((like / "config.json").read_bytes())
    if container == "safetensors":
        weights.save(folder, tensors)
    elif container == "bin":
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        dcp.save({"model": tensors}, checkpoint_id=folder, no_dist=True)
    return folder


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    ("container", "dtype"), [("safetensors", torch.complex64), ("bin", torch.complex128), ("dcp", torch.complex64)]
)
def test_a_recomputed_buffer_is_dropped_whatever_its_type_and_a_weight_is_not(container, dtype, tmp_path):
    like = tiny.save(tmp_path / "like", "llama")
    model = weights.load(like)
    buffers = {"model.freqs_cis": torch.ones(4, 2, dtype=dtype), "model.causal_mask": torch.ones(4, 4).bool()}
    result = reshard.convert(save_as(container, model | buffers, like, tmp_path / "in"), tmp_path / "out", "hf")
    assert sum(result.dropped.values()) == 2
    weights.assert_same(tmp_path / "out", model)
    source = save_as(container, model | {UP: model[UP].to(dtype)}, like, tmp_path / "complex")
    with pytest.raises(reshard.InputError, match=f"{UP}.*complex"):
        reshard.convert(source, tmp_path / "refused", "hf")
