import json

import pytest
import transformers

import reshard
from reshard import InputError
from tests.edits.helpers import trained
from tests.formats.trainers import saves
from tests.support import peers, runs, tiny, tiny_vision, weights
from tests.support.tokenizer import save_tokenizer

COPIES = {
    "model.layers.2.embed_tokens.weight": "model.embed_tokens.weight",
    "model.layers.2.shared_head.head.weight": "lm_head.weight",
}


def refreshed(tensors):
    return tensors | {copy: tensors[main] for copy, main in COPIES.items()}


def test_stale_copies_are_refused_or_refreshed(tmp_path):
    source = saves.field("mtp_stale_copies", tmp_path) / "in"
    with pytest.raises(InputError, match="--mtp refresh"):
        reshard.convert(source, tmp_path / "out", "megatron")
    reshard.convert(source, tmp_path / "out", "hf", mtp="refresh")
    weights.assert_same(tmp_path / "out", refreshed(weights.load(source)))


@pytest.mark.parametrize("through", ["hf", "megatron", "megatron-legacy"])
def test_mtp_layers_come_back_with_the_trained_tables(through, tmp_path):
    base = saves.field("mtp_stale_copies", tmp_path) / "in"
    source, whole = trained(base, tmp_path / "hf", lambda key: ".layers.2." in key)
    reshard.convert(source, tmp_path / "run", through)
    run = tmp_path / "run" if through == "hf" else runs.edit_args(tmp_path / "run")
    (warning,) = [w for w in reshard.plan(run, "hf", like=base).warnings if "--fill-from" in w]
    assert "1 MTP layer" in warning and not reshard.plan(run, "hf", like=base, mtp="drop").warnings
    assert reshard.convert(run, tmp_path / "out", "hf", fill_from=base).filled == ["MTP layer 2"]
    weights.assert_same(tmp_path / "out", refreshed(whole))
    assert weights.config(tmp_path / "out")["num_nextn_predict_layers"] == 1
    reshard.convert(run, tmp_path / "mcore", "megatron", fill_from=base, tp=2)
    assert reshard.verify(tmp_path / "out", tmp_path / "mcore").ok


@pytest.mark.parametrize("family", [name for name in tiny_vision.FAMILIES if not name.endswith("_vision")])
def test_a_tower_comes_back(family, tmp_path):
    base = tiny_vision.save(tmp_path / "base", family)
    source, whole = trained(base, tmp_path / "hf", lambda key: "vis" in key or "projector" in key)
    with pytest.raises(InputError, match="give --fill-from"):
        reshard.inspect(source)
    assert reshard.convert(source, tmp_path / "out", "hf", fill_from=base).filled == ["vision tower"]
    weights.save(source, whole)
    assert reshard.diff(source, tmp_path / "out").ok


def language_model_alone(base, folder):
    source, whole = trained(base, folder, lambda key: ".visual." in key)
    weights.save(source, {key.replace("language_model.", ""): value for key, value in weights.load(source).items()})
    config = weights.config(base)["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"], "rms_norm_eps": 0.01}
    (source / "config.json").write_text(json.dumps(config))
    return source, whole


@pytest.mark.parametrize("through", ["hf", "megatron"])
def test_a_language_model_that_was_trained_alone_gets_its_bases_config(through, tmp_path):
    base = peers.unpack("bridge_qwen3_5", tmp_path) / "hf"
    source, whole = language_model_alone(base, tmp_path / "hf")
    reshard.convert(source, tmp_path / "run", through, loader="bridge" if through == "megatron" else None)
    reshard.convert(tmp_path / "run", tmp_path / "out", "hf", fill_from=base)
    peers.assert_same_values(tmp_path / "out", whole)
    assert peers.model(tmp_path / "out").config.text_config.rms_norm_eps == 0.01


@pytest.mark.parametrize(
    ("added", "said"),
    [(["<turn>", "<image>"], None), (["<turn>"], "lacks some"), (["<turn>", "<tool>"], "id 21 is '<tool>' in one")],
)
def test_the_bases_config_is_fitted_to_the_sources_tokenizer(added, said, tmp_path):
    base = peers.unpack("bridge_qwen3_5", tmp_path) / "hf"
    source, _ = language_model_alone(base, tmp_path / "hf")
    (source / "generation_config.json").unlink(missing_ok=True)
    (base / "generation_config.json").write_text('{"eos_token_id": 2}')
    save_tokenizer(base, "w2", None, ["<turn>", "<image>"], words=20)
    save_tokenizer(source, "<turn>", None, added, words=20)
    result = reshard.convert(source, tmp_path / "out", "hf", fill_from=base, executor="local")
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [20, 2]
    doubts = [warning for warning in result.warnings if "tokenizer was kept" in warning]
    if said:
        assert said in doubts[0]
    else:
        assert not doubts


def test_a_language_layer_is_never_filled_and_nor_is_another_model_taken(tmp_path):
    base = saves.field("mtp_stale_copies", tmp_path) / "in"
    source, _ = trained(base, tmp_path / "hf", lambda key: ".layers.1." in key or ".layers.2." in key)
    with pytest.raises(InputError, match=r"lacks 'model\.layers\.1\."):
        reshard.plan(source, "hf", fill_from=base)
    with pytest.raises(InputError, match="is another model"):
        reshard.plan(tiny.save(tmp_path / "other", "glm4_moe"), "hf", fill_from=base)


def test_a_base_that_gives_nothing_is_refused(tmp_path):
    base = saves.field("mtp_stale_copies", tmp_path) / "in"
    source, _ = trained(base, tmp_path / "hf", lambda key: ".layers.2." in key)
    whole, _ = trained(base, tmp_path / "whole", lambda key: False)
    for folder, options in ((whole, {}), (source, {"mtp": "drop"}), (source, {"layers": "0-1"})):
        with pytest.raises(InputError, match="--fill-from has no MTP layer"):
            reshard.plan(folder, "hf", fill_from=base, **options)
    assert reshard.average([whole, source], tmp_path / "out", "hf", fill_from=base).filled == ["MTP layer 2"]


def test_a_setting_that_the_base_was_saved_with_must_be_accepted(tmp_path):
    base = saves.field("mtp_stale_copies", tmp_path) / "in"
    source, _ = trained(base, tmp_path / "hf", lambda key: ".layers.2." in key)
    reshard.convert(base, tmp_path / "run", "megatron", mtp="refresh")
    with pytest.raises(InputError, match="--accept acme_gain"):
        reshard.convert(source, tmp_path / "out", "hf", fill_from=runs.edit_args(tmp_path / "run", acme_gain=2.0))
