"""Hugging Face sources as they come, and Hugging Face output."""

import json
import os
import re

import pytest
import torch
import transformers

import reshard
from tests.support import golden, tiny, weights


@pytest.fixture
def llama(tmp_path):
    return golden.unpack("llama_tp2pp2", tmp_path) / "hf"


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "granitemoe", "deepseek_v3", "glm4_moe", "qwen2_moe"])
def test_fused_experts_give_the_same_output_as_separate_ones(tmp_path, family):
    usual = tiny.save(tmp_path / "usual", family)
    fused = tiny.save(tmp_path / "fused", family, save_options={"save_original_format": False})
    assert weights.load(fused).keys() != weights.load(usual).keys()
    reshard.convert(fused, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", usual)


def test_shards_keep_to_their_size_and_load_in_transformers(tmp_path):
    source = tiny.save(tmp_path / "hf", "qwen3_moe", save_options={"max_shard_size": "30KB"})
    reshard.convert(source, tmp_path / "out", "hf", max_shard_size="20kb")
    shards = list((tmp_path / "out").glob("*.safetensors"))
    assert len(shards) > 3
    assert all(s.stat().st_size - 8 - int.from_bytes(s.read_bytes()[:8], "little") <= 20_000 for s in shards)
    loaded = [
        transformers.AutoModelForCausalLM.from_pretrained(path).state_dict() for path in (tmp_path / "out", source)
    ]
    weights.assert_same(*loaded)


def test_a_folder_as_people_have_it(llama, tmp_path):
    wanted = {key: value.clone() for key, value in weights.load(llama).items()}
    weights.edit(llama, lambda t: t.update({"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}))
    (llama / "config.json").write_bytes(b"\xef\xbb\xbf" + (llama / "config.json").read_bytes().replace(b"\n", b"\r\n"))
    snapshot = tmp_path / "snap é [x]*"
    (snapshot / "original").mkdir(parents=True)
    for path in llama.iterdir():
        (snapshot / path.name).symlink_to(path)
    for stray in ("consolidated.safetensors", ".DS_Store", "original/consolidated.00.pth", "original/params.json"):
        (snapshot / stray).write_text("stray")
    result = reshard.convert(f"file://{snapshot}/", tmp_path / "out", "HF")
    weights.assert_same(tmp_path / "out", wanted)
    assert weights.contents(tmp_path / "out").keys() == weights.contents(llama).keys() | {"reshard.json"}
    assert sorted(result.dropped.values()) == [1, 3]


def test_sharded_pytorch_model_bin(llama, tmp_path):
    tensors, weight_map = {key: value.clone() for key, value in weights.load(llama).items()}, {}
    for number in (0, 1):
        held = dict(list(tensors.items())[number::2])
        torch.save(held, llama / f"pytorch_model-0000{number + 1}-of-00002.bin")
        weight_map |= dict.fromkeys(held, f"pytorch_model-0000{number + 1}-of-00002.bin")
    (llama / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
    (llama / "model.safetensors").unlink()
    reshard.convert(llama, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", tensors)


def test_an_index_cannot_lead_outside_the_folder(llama, tmp_path):
    (llama / "model.safetensors").rename(llama.parent / "model.safetensors")
    (llama / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"a": "../model.safetensors"}}))
    with pytest.raises(reshard.InputError, match="outside the checkpoint"):
        reshard.inspect(llama)


def test_pytorch_model_bin_with_a_shared_head(tmp_path):
    source = tiny.save(tmp_path / "hf", "qwen2")
    tensors = {key: value.clone() for key, value in weights.load(source).items()}
    torch.save(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, source / "pytorch_model.bin")
    (source / "model.safetensors").unlink()
    reshard.convert(source, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", tensors)


def shard(folder):
    (folder / "model.safetensors").unlink()
    tiny.save(folder, "llama", save_options={"max_shard_size": "30KB"})
    return sorted(folder.glob("*.safetensors"))


FAULTS = {
    "holds 'model.extra.weight'": lambda f: weights.edit(f, lambda t: t.update({"model.extra.weight": torch.ones(1)})),
    "lacks 'model.layers.2.mlp.up_proj.weight'": lambda f: weights.edit(
        f, lambda t: t.pop("model.layers.2.mlp.up_proj.weight")
    ),
    "lacks 'model.layers.4.": lambda f: weights.edit_config(f, num_hidden_layers=5),
    "holds 'model.layers.3.": lambda f: weights.edit_config(f, num_hidden_layers=3),
    "has the shape [88, 24], but the architecture needs [80, 24]": lambda f: weights.edit_config(
        f, intermediate_size=80
    ),
    "model.safetensors is cut short": lambda f: os.truncate(f / "model.safetensors", 20_000),
    "Git LFS pointer": lambda f: (f / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n"),
    "model_type 'bert'": lambda f: weights.edit_config(f, model_type="bert"),
    "audio tower": lambda f: weights.edit_config(f, model_type="qwen2_5_omni", thinker_config={"audio_config": {}}),
    "lacks hidden_size": lambda f: weights.edit_config(f, hidden_size=...),
    "sets num_hidden_layers to 'four'": lambda f: weights.edit_config(f, num_hidden_layers="four"),
    "quantised with 'gptq'": lambda f: weights.edit_config(f, quantization_config={"quant_method": "gptq"}),
    "sets num_attention_heads to '1000000'": lambda f: weights.edit_config(f, num_attention_heads=10**6),
    "experts in all its layers": lambda f: weights.edit_config(
        f, model_type="mixtral", num_hidden_layers=4000, num_local_experts=60000, num_experts_per_tok=2
    ),
    "unfinished download": lambda f: (f / "model.safetensors").rename(f / "model.safetensors.incomplete"),
    "quantised with 'awq'": lambda f: weights.edit_config(f, quantization_config={"quant_method": "awq"}),
    "is not valid JSON": lambda f: (f / "config.json").write_text("{"),
    "config.json is missing": lambda f: (f / "config.json").unlink(),
    "names 'model-00002-": lambda f: shard(f)[1].unlink(),
    "GGUF": lambda f: (f / "model.safetensors").rename(f / "model.gguf"),
    "tie_word_embeddings false": lambda f: weights.edit_config(f, tie_word_embeddings=True),
}


@pytest.mark.parametrize("message", FAULTS)
def test_bad_input_is_refused_before_any_write(llama, tmp_path, message):
    FAULTS[message](llama)
    with pytest.raises(reshard.InputError, match=re.escape(message)):
        reshard.convert(llama, tmp_path / "out", "megatron")
    assert not (tmp_path / "out").exists()


def with_mtp(folder, count):
    """A DeepSeek-V3 with this many MTP layers, named as its release names them."""
    tiny.save(folder, "deepseek_v3", num_nextn_predict_layers=1)

    def add(tensors):
        for at in (f"model.layers.{2 + k}." for k in range(count)):
            like = {key[15:]: value for key, value in tensors.items() if key.startswith("model.layers.1.")}
            like |= dict.fromkeys(
                ["enorm.weight", "hnorm.weight", "shared_head.norm.weight"], tensors["model.norm.weight"]
            )
            like["eh_proj.weight"] = torch.empty(24, 48, dtype=torch.bfloat16)
            tensors.update({at + key: torch.randn_like(value) for key, value in like.items()})
            tensors[at + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
            tensors[at + "shared_head.head.weight"] = tensors["lm_head.weight"]

    return weights.edit(folder, add)


@pytest.mark.parametrize("via", ["hf", "megatron", "megatron-legacy"])
@pytest.mark.parametrize(
    ("count", "first", "second"),
    [(0, "keep", "keep"), (1, "keep", "keep"), (3, "keep", "keep"), (3, "drop", "keep"), (1, "keep", "drop")],
)
def test_mtp_layers_are_kept_or_dropped_and_the_config_agrees(tmp_path, via, count, first, second):
    source = with_mtp(tmp_path / "hf", count)
    reshard.convert(source, tmp_path / "via", via, mtp=first, **({} if via == "hf" else {"tp": 2, "pp": 2, "ep": 2}))
    reshard.convert(tmp_path / "via", tmp_path / "out", "hf", mtp=second)
    kept = 0 if "drop" in (first, second) else count
    wanted = {k: v for k, v in weights.load(source).items() if kept or not re.match(r"model\.layers\.[2-9]", k)}
    weights.assert_same(tmp_path / "out", wanted)
    assert weights.config(tmp_path / "out")["num_nextn_predict_layers"] == kept


@pytest.mark.parametrize("to", ["megatron", "megatron-legacy"])
@pytest.mark.parametrize(("labels", "family"), [(1, "qwen2"), (3, "llama")])
def test_a_classifier_head_is_whole_on_every_rank(tmp_path, to, labels, family):
    config = tiny.build(family).config
    config.num_labels = labels
    transformers.AutoModelForSequenceClassification.from_config(config).bfloat16().save_pretrained(tmp_path / "hf")
    reshard.convert(tmp_path / "hf", tmp_path / "out", to, tp=4, pp=2, loader="slime")
    for name, path in weights.rank_files(tmp_path / "out").items():
        head = torch.load(path, weights_only=False)["model"].get("output_layer.weight")
        assert (
            head is None if name.endswith("000") else torch.equal(head, weights.load(tmp_path / "hf")["score.weight"])
        )
    reshard.convert(tmp_path / "out", tmp_path / "back", "hf")
    weights.assert_same(tmp_path / "back", tmp_path / "hf")


def test_a_swift_classifier_needs_only_its_causal_base(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_seq_cls_tp2", tmp_path)
    weights.edit_config(folder / "hf", architectures=["Qwen3ForCausalLM"], id2label=..., label2id=...)
    reshard.convert(folder / "torch_dist", tmp_path / "out", "hf", like=folder / "hf")
    expected = weights.load(folder)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out", dtype=torch.float32)
    assert torch.allclose(model(expected["input_ids"]).logits, expected["logits"], atol=1e-5)
