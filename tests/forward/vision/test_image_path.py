"""The image's way into the language model, within the one pass."""

import dataclasses
import json

import pytest
import torch
import transformers

from reshard.forward.rank.prompts import make_prompt
from reshard.forward.rank.vision.image import BEFORE
from reshard.forward.rank.vision.native import qwen_image
from tests.forward.helpers import add_tokenizer, convert, edit, located, open_side
from tests.forward.installs import pretend_gpus
from tests.support import peers, tiny_vision, weights
from tests.support.round_trips import described, round_trips

pytestmark = pytest.mark.slow


def forward_with_the_image(model, ids):
    """transformers' own forward pass, from the pixels on."""
    image = qwen_image(model.config.vision_config).to("cpu", torch.float32)
    ids = torch.tensor([ids[:BEFORE] + [-1] * image.tokens + ids[BEFORE:]])
    is_image = ids < 0
    model.config.image_token_id = max(set(range(256)) - set(ids[0].tolist()))
    ids[is_image] = model.config.image_token_id
    with torch.no_grad():
        output = model(ids, pixel_values=image.pixels, image_grid_thw=image.grid, mm_token_type_ids=is_image.int())
    return output.logits[0].double()


def test_the_figures_are_those_of_the_two_models_own_logits(run, tmp_path):
    text = {"max_position_embeddings": 1024}
    source, other = (tiny_vision.save(tmp_path / name, "qwen3_vl", text_config=text) for name in "ab")
    add_tokenizer(source)
    edit(other, lambda tensors: tensors["model.visual.deepstack_merger_list.1.linear_fc2.weight"].mul_(1.5))
    result = run(source, convert(other, tmp_path / "out", pp=2))
    assert [(row["layer"], row["module"]) for row in result["mismatches"]] == [
        (1, "vision_deepstack"),
        (None, "logits"),
    ]

    prompt = make_prompt([open_side(source)], None)
    want, got = (forward_with_the_image(peers.model(folder), prompt.ids) for folder in (source, other))
    gaps = (got - want).abs()
    answer_tokens = len(prompt.ids) - prompt.answer
    for part, rows in (("all", gaps), ("answer", gaps[-answer_tokens - 1 : -1])):
        figures = result["whole_model"][part]
        assert figures["tokens"] == len(rows)
        assert figures["mean_error"] == pytest.approx(float(rows.mean()), rel=1e-4)


def test_deepstack_features_of_another_block_are_located(run, tmp_path):
    source = tiny_vision.save(tmp_path / "hf", "qwen3_vl")
    target = open_side(convert(source, tmp_path / "out"))
    config = json.loads(json.dumps(target.config))
    config["vision_config"]["deepstack_visual_indexes"] = [0, 2]
    assert located(run(source, dataclasses.replace(target, config=config))) == (1, "vision_deepstack", None)


def test_on_gpus_deepstack_features_in_another_layer_are_located(run, tmp_path):
    source = tiny_vision.save(tmp_path / "hf", "qwen3_vl")
    target = convert(source, tmp_path / "out")
    with pretend_gpus(1) as gpus:
        assert located(run(source, target, on=gpus)) is None
        gpus.run(dict.fromkeys(range(gpus.start(2, 1)), ("plant", ("deepstack_a_layer_late",))))
        assert located(run(source, target, on=gpus)) == (0, "residual", None)


def test_the_rotary_sections_that_bridge_saved_are_the_ones_that_run(run, newest, tmp_path):
    root = peers.unpack("bridge_qwen3_5", tmp_path)
    target = open_side(root / "torch_dist", like=root / "hf")
    text = weights.config(root / "hf")["text_config"]
    text["rope_parameters"]["mrope_section"] = [3, 0, 1]
    weights.edit_config(root / "hf", text_config=text)
    result = run(root / "hf", dataclasses.replace(target, config=weights.config(root / "hf")), on=newest)
    assert located(result) == (text["layer_types"].index("full_attention"), "attention", None)


def test_a_classifier_scores_the_prompt_with_the_image(run, newest, tmp_path):
    twin = peers.model(peers.unpack("bridge_qwen3_5", tmp_path) / "hf")
    twin.config.num_labels = 3
    twin.config.text_config.mtp_num_hidden_layers = 0
    model = transformers.AutoModelForSequenceClassification.from_config(twin.config)
    model.model = twin.model
    source = tmp_path / "classifier"
    model.bfloat16().save_pretrained(source)
    add_tokenizer(source)  # whose prompt is longer than the context
    result = run(source, convert(source, tmp_path / "out", loader="megatron", accept=["num_labels"]), on=newest)
    assert located(result) is None
    assert result["whole_model"]["all"]["tokens"] == twin.config.text_config.max_position_embeddings
    ids = make_prompt([open_side(source)], None).ids[: result["prompt"]["tokens"]]
    loaded = type(model).from_pretrained(source, dtype=torch.float32)
    want = forward_with_the_image(loaded, ids)
    assert result["whole_model"]["last_token"]["target"] == pytest.approx(want.tolist(), abs=1e-4)


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
def test_a_towers_weights_are_fetched_ahead_and_once(to, run, bucket, proxy, tmp_path):
    tower = {"depth": 24, "hidden_size": 128, "intermediate_size": 512}
    source = tiny_vision.save(tmp_path / "hf", "qwen3_vl", vision_config=tower)
    folders = {"hf": source, "out": convert(source, tmp_path / "out", to)}
    sides = [open_side(bucket.upload(folder, name), src_options=proxy.options) for name, folder in folders.items()]
    proxy.reset()
    with round_trips(proxy) as trips:
        assert run(*sides, "bf16")["ok"]
    assert len(trips) < tower["depth"], described(trips)
    size = (source / "model.safetensors").stat().st_size
    for name in folders:
        reads = [request for request in proxy.requests if request.key.startswith(f"{name}/")]
        ranges = [request.headers["Range"][6:].split("-") for request in reads if "Range" in request.headers]
        assert 1 <= sum(int(last) + 1 - int(first) for first, last in ranges) / size < 1.15
