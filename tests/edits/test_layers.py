import json

import pytest
import torch

import reshard
from reshard import InputError
from tests.edits.helpers import IDS, NEVER_CUT, cut, logits
from tests.formats.trainers import saves
from tests.support import peers, presets, tiny, weights

PATTERNS = {
    "llama": {},
    "deepseek_v3": {"first_k_dense_replace": 3},
    "gpt_oss": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 3},
    "qwen3_moe": {"decoder_sparse_step": 2},
}


@pytest.mark.parametrize("through", ["hf", "megatron", "megatron-legacy"])
@pytest.mark.parametrize("family", PATTERNS)
def test_a_cut_computes_what_those_layers_of_the_model_do(family, through, tmp_path):
    source, kept = tiny.save(tmp_path / "hf", family, num_hidden_layers=6, **PATTERNS[family]), [0, 1, 3, 5]
    reshard.convert(source, tmp_path / "in", through)
    result = reshard.convert(tmp_path / "in", tmp_path / "cut", "megatron", layers="0-1,3,5", pp=2)
    reshard.convert(tmp_path / "cut", tmp_path / "out", "hf", loader="transformers")
    weights.assert_same(tmp_path / "out", cut(weights.load(source), kept))
    assert result.dropped["layers that --layers leaves out"] == 2
    model = peers.model(source)
    for number in (2, 4):
        model.model.layers[number].forward = lambda hidden, *args, **kwargs: hidden
    torch.testing.assert_close(logits(tmp_path / "out"), model(IDS, use_cache=False).logits)
    assert reshard.verify(source, tmp_path / "cut", layers=kept).ok


@pytest.mark.parametrize("name", peers.TWINS)
def test_every_newer_family_is_cut_or_refused(name, tmp_path):
    source, done = peers.unpack(name, tmp_path) / "hf", 0
    count = reshard.inspect(source).layers
    for number, kept in enumerate([[0, count - 1], [count - 1], list(range(count))]):
        try:
            reshard.convert(source, tmp_path / str(number), "hf", layers=kept, loader="transformers")
        except InputError as error:
            assert "--layers" in str(error)
            continue
        peers.assert_same_values(tmp_path / str(number), cut(weights.load(source), kept))
        loaded = peers.model(tmp_path / str(number)).state_dict()
        weights.assert_same(loaded, cut(peers.model(source).state_dict(), kept))
        done += 1
    only_whole = (*NEVER_CUT, "bridge_glm_moe_dsa")  # the last layer of that one needs the one before it
    assert done >= (1 if name in only_whole else 2)


@pytest.mark.parametrize(
    ("family", "layers"), [("deepseek_v3", [0]), ("deepseek_v3", [1]), ("gpt_oss", [0]), ("gpt_oss", [1])]
)
def test_a_cut_with_one_kind_of_layer(family, layers, tmp_path):
    reshard.convert(source := tiny.save(tmp_path / "hf", family), tmp_path / "cut", "megatron", layers=layers)
    reshard.convert(tmp_path / "cut", tmp_path / "out", "hf", loader="transformers")
    weights.assert_same(peers.model(tmp_path / "out").state_dict(), cut(peers.model(source).state_dict(), layers))


def test_only_their_bytes_are_read(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(presets.PRESETS["kimi-k2"]))
    plan = reshard.plan(tmp_path / "config.json", "hf", layers="0-3,60")
    assert plan.read_bytes < 1.01 * plan.write_bytes < 80e9


def test_mtp_layers_go_unless_they_are_named(tmp_path):
    source = saves.field("mtp_stale_copies", tmp_path) / "in"
    for layers, mtp in (("1", 0), ("1-2", 1)):
        reshard.convert(source, tmp_path / layers, "hf", layers=layers, mtp="refresh")
        assert (
            reshard.inspect(tmp_path / layers).mtp_layers,
            weights.config(tmp_path / layers)["num_nextn_predict_layers"],
        ) == (mtp, mtp)


def test_a_quantised_model_keeps_its_bytes_and_its_lists_follow(tmp_path):
    source = tmp_path / "fp8"
    reshard.convert(
        tiny.save(tmp_path / "hf", "llama", hidden_size=96, intermediate_size=128), source, "hf", dtype="mxfp8"
    )
    settings = weights.config(source)["quantization_config"] | {
        "ignored_layers": ["lm_head", "model.layers.0.x", "re:.*layers\\.1\\.y"]
    }
    reshard.convert(weights.edit_config(source, quantization_config=settings), tmp_path / "out", "hf", layers=[1])
    weights.assert_same(tmp_path / "out", cut(weights.load(source), [1]))
    assert weights.config(tmp_path / "out")["quantization_config"]["ignored_layers"] == [
        "lm_head",
        "re:.*layers\\.0\\.y",
    ]


def test_an_adapter_is_merged_into_the_layers_that_are_kept(tmp_path):
    case = saves.field("lora_fused_experts", tmp_path)
    for name, layers in (("all", None), ("cut", "1")):
        reshard.convert(case / "base", tmp_path / name, "hf", adapter=case / "adapter", layers=layers)
    weights.assert_same(tmp_path / "cut", cut(weights.load(tmp_path / "all"), [1]))


@pytest.mark.parametrize("layers", ["", "1,0", "0,0", "1-0", "-1", "x", "2", "0-9"])
def test_other_numbers_are_refused(layers, tmp_path):
    with pytest.raises(InputError, match="--layers"):
        reshard.plan(tiny.save(tmp_path, "llama"), "hf", layers=layers)


def test_other_layers_are_another_conversion(tmp_path):
    reshard.convert(source := tiny.save(tmp_path / "hf", "llama"), tmp_path / "out", "hf")
    with pytest.raises(InputError, match=r"--layers has changed from None to \[1\]"):
        reshard.convert(source, tmp_path / "out", "hf", layers="1")


def test_a_list_that_is_only_as_long_as_the_layers_is_kept_or_named(tmp_path):
    model = tiny.save(tmp_path / "model", "llama", num_hidden_layers=4)
    weights.edit_config(model, acme_gains=[1, 2, 3, 4], suppress_tokens=[5, 6, 7, 8])
    [warning] = reshard.convert(model, tmp_path / "out", "hf", layers="0,2").warnings
    config = weights.config(tmp_path / "out")
    assert (config["acme_gains"], config["suppress_tokens"]) == ([1, 3], [5, 6, 7, 8])
    assert "acme_gains" in warning and "suppress_tokens" not in warning
