"""A family whose modules megatron-core lacks still runs where neither side is Megatron."""

import contextlib
import json

import pytest
import torch
import transformers

import reshard
from reshard.api import _forward
from reshard.errors import InputError
from reshard.forward.driver.data import Document
from reshard.forward.driver.evaluate import Settings, evaluate
from tests.forward.helpers import edit, located, open_side
from tests.support import peers

pytestmark = pytest.mark.slow
BY_LAYER = ["olmoe", "minimax_m2", "mimo_v2_flash", "beam", "gemma3_text", "ernie4_5_moe", "exaone_moe"]
WHOLE_ONLY = ["qwen4_exp", "minimax_m3_vl", "muse_spark", "gemma4"]
IDS = [5, 17, 3, 42, 8, 23, 11, 30, 9, 14, 27, 6]


@pytest.fixture(autouse=True)
def on_our_ranks(group, monkeypatch):
    monkeypatch.setattr(_forward, "LocalGroup", lambda device: contextlib.nullcontext(group))


def twin(family, folder):
    return peers.unpack(f"bridge_{family}", folder) / "hf"


def loss_of(model, folder):
    data = folder / "data.jsonl"
    data.write_text(json.dumps({"input_ids": IDS}))
    return reshard.eval(model, data, executor="local").loss


@pytest.mark.parametrize("family", BY_LAYER + WHOLE_ONLY)
@pytest.mark.sample("olmoe", "qwen4_exp")
def test_eval_gives_the_loss_of_transformers(family, tmp_path):
    source = twin(family, tmp_path)
    auto = transformers.AutoModelForImageTextToText if family in WHOLE_ONLY else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(source, dtype=torch.float32, experts_implementation="eager")
    ids = torch.tensor([IDS])
    with torch.no_grad():
        wanted = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
    assert loss_of(source, tmp_path) == pytest.approx(float(wanted), abs=1e-4)


@pytest.mark.parametrize("family", BY_LAYER)
@pytest.mark.sample("olmoe", "gemma3_text")
def test_a_conversion_to_hugging_face_passes(family, tmp_path):
    done = reshard.convert(twin(family, tmp_path), tmp_path / "out", "hf", verify="forward", executor="local")
    forward = done.verify["forward"]
    assert forward["ok"]
    assert forward["whole_model"]["all"]["max_error"] < 1e-4


@pytest.mark.parametrize(
    ("family", "tensor", "place"),
    [
        ("olmoe", "layers.1.mlp.experts.2.up_proj.weight", (1, "expert", 2)),
        ("gemma3_text", "layers.1.post_attention_layernorm.weight", (1, "attention_output_norm", None)),
        ("gemma3_text", "layers.1.pre_feedforward_layernorm.weight", (1, "mlp_norm", None)),
        ("beam", "layers.0.post_feedforward_layernorm.weight", (0, "mlp_output_norm", None)),
    ],
)
def test_a_planted_fault_is_located(family, tensor, place, run, tmp_path):
    def roll(tensors):
        tensors[f"model.{tensor}"] = tensors[f"model.{tensor}"].roll(1, 0)

    damaged = edit(twin(family, tmp_path / "b"), roll)
    assert located(run(twin(family, tmp_path / "a"), damaged)) == place


@pytest.mark.parametrize("family", WHOLE_ONLY)
def test_layers_that_the_check_cannot_take_apart_are_refused_with_nothing_written(family, tmp_path):
    with pytest.raises(InputError, match=f"does not know the layers of {family}"):
        reshard.convert(twin(family, tmp_path), tmp_path / "out", "hf", verify="forward", executor="local")
    assert not (tmp_path / "out").exists()


def test_eval_refuses_a_whole_model_that_lacks_a_tensor(group, tmp_path):
    source = twin("gemma4", tmp_path)
    side = open_side(source)
    edit(source, lambda tensors: tensors.pop("model.language_model.norm.weight"))
    with pytest.raises(InputError, match=r"does not load\. transformers reports missing keys"):
        evaluate(group, side, [Document("a test", ids=IDS)], Settings(side.layout), print)


@pytest.mark.parametrize(
    ("family", "tensor"),
    [("ernie4_5_moe", "model.mtp_emb_norm.0.weight"), ("mimo_v2_flash", "model.mtp.layers.0.enorm.weight")],
)
def test_an_mtp_layer_that_transformers_lacks_is_listed(family, tensor, run, tmp_path):
    source = edit(twin(family, tmp_path), lambda tensors: tensors.update({tensor: torch.ones(4)}))
    side = open_side(source, mtp="drop")
    result = run(side, side)
    assert result["ok"]
    assert "1 tensors of the MTP layers (reference)" in result["unexercised"]
