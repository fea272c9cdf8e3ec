"""No row that a tokenizer names is dropped, and an export knows its special tokens."""

import base64
import json
import shutil

import pytest
import tokenizers
import torch
import transformers

import reshard
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tokenizer import Tokenizer
from tests.support import golden, runs, tiny, weights

EMBEDDING = "model.embed_tokens.weight"
TARGETS = ["megatron", "megatron-legacy", "nanotron"]


def case(name, tmp_path):
    return golden.unpack(f"settings/{name}", tmp_path)


def convert(source, target, to, **options):
    return "\n".join(reshard.convert(source, target, to, executor="local", **options).warnings)


def assert_whole(export, folder):
    """The export has the run's tokenizer, and Megatron's logits for every token of it."""
    expected = weights.load(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(export, dtype=torch.float32)
    assert len(transformers.AutoTokenizer.from_pretrained(export)) == model.config.vocab_size == 105
    assert (model(expected["input_ids"]).logits - expected["logits"][..., :105]).abs().max() < 1e-4


def name_tokens(folder, *ids):
    (folder / "added_tokens.json").write_text(json.dumps({f"<{number}>": number for number in ids}))
    return folder


@pytest.mark.parametrize("via", ["hf", *TARGETS])
def test_the_runs_tokenizer_outranks_its_vocab_size_flag(via, tmp_path):
    folder = case("vocab_flag_drops_tokens", tmp_path)
    convert(folder / "ckpt", tmp_path / "via", via)
    convert(tmp_path / "via", tmp_path / "out", "hf")
    assert_whole(tmp_path / "out", folder)


@pytest.mark.parametrize("left", [None, b"[]"])
def test_without_that_tokenizer_every_row_is_kept(left, tmp_path):
    run = case("vocab_flag_drops_tokens", tmp_path) / "ckpt"
    path = runs.iteration(run) / "tokenizer/tokenizer.json"
    path.write_bytes(left) if left else shutil.rmtree(path.parent)
    assert reshard.inspect(run).vocab_size == 128


def test_a_like_that_cuts_added_tokens_is_refused_and_the_advice_works(tmp_path):
    folder = case("like_drops_added_tokens", tmp_path)
    with pytest.raises(reshard.InputError, match=r"105 tokens.*vocab_size 100.*Set vocab_size to 105"):
        convert(folder / "ckpt", tmp_path / "out", "hf", like=folder / "like")
    like = weights.edit_config(folder / "like", vocab_size=105)
    (like / "special_tokens_map.json").write_text('{"eos_token": "w2"}')
    (like / "generation_config.json").write_text('{"eos_token_id": 2}')
    (like / "tokenizer_config.json").write_text('{"eos_token": "w2"}')
    assert "its own was kept" in convert(folder / "ckpt", tmp_path / "out", "hf", like=like)
    assert_whole(tmp_path / "out", folder)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token_id == 104
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [104, 2]


@pytest.fixture
def source(tmp_path):
    return tiny.save(tmp_path / "hf", "llama", head_dim=2, vocab_size=300)


@pytest.mark.parametrize("via", TARGETS)
def test_rows_in_the_padding_that_a_carried_tokenizer_names(via, source, tmp_path):
    run = tmp_path / "run"
    convert(source, run, via, tp=4)
    if via != "nanotron":
        runs.edit_args(run, carried=True, vocab_size=None)
    carried = name_tokens(weights.edit_config(next(run.rglob("huggingface")), vocab_size=297), 297, 298)
    wanted = weights.load(source)[EMBEDDING][:299]
    assert "raised from 297 to 299" in convert(run, tmp_path / "grown", "hf")
    assert weights.same_bits(weights.load(tmp_path / "grown")[EMBEDDING], wanted)
    like = shutil.copytree(carried, tmp_path / "like")
    for name in ("carried", "alone"):
        with pytest.raises(reshard.InputError, match=r"299 tokens.*vocab_size 297"):
            convert(run, tmp_path / name, "hf", like=weights.edit_config(like, vocab_size=297))
        convert(run, tmp_path / name, "hf", like=weights.edit_config(like, vocab_size=299))
        assert weights.same_bits(weights.load(tmp_path / name)[EMBEDDING], wanted)
        shutil.rmtree(carried, ignore_errors=True)


@pytest.mark.parametrize("flag", ["special_tokens", "new_special_tokens"])
def test_tokens_that_a_flag_added_count_too(flag, source, tmp_path):
    convert(source, run := tmp_path / "run", "megatron")
    runs.edit_args(run, vocab_size=None, **{flag: ["<297>", "<a>", "<b>"]})
    like = name_tokens(weights.edit_config(shutil.copytree(source, tmp_path / "like"), vocab_size=298), 297)
    with pytest.raises(reshard.InputError, match=r"300 tokens, but the config has vocab_size 298.*vocab_size 300"):
        convert(run, tmp_path / "out", "hf", like=like)
    weights.edit_config(like, vocab_size=300)
    with pytest.raises(reshard.InputError, match=f"added '<a>', '<b>' to.*--accept {flag}"):
        convert(run, tmp_path / "out", "hf", like=like)
    assert reshard.plan(run, "megatron", like=like).differences == []  # which keeps the flag
    convert(run, tmp_path / "accepted", "hf", like=like, accept=[flag])
    (like / "added_tokens.json").write_text(json.dumps({"<297>": 297, "<a>": 298, "<b>": 299}))
    convert(run, tmp_path / "out", "hf", like=like)
    weights.assert_same(tmp_path / "out", source)


def test_more_rows_than_padding_explains_are_kept_unless_they_are_zeros(source, tmp_path):
    convert(source, run := tmp_path / "run", "megatron")
    runs.edit_args(run, vocab_size=None, make_vocab_size_divisible_by=1)
    assert convert(run, tmp_path / "whole", "hf", like=source) == ""
    weights.assert_same(tmp_path / "whole", source)
    like = weights.edit_config(source, vocab_size=256)
    assert "raised from 256 to 384" in convert(run, tmp_path / "kept", "hf", like=like)
    kept = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "kept").get_input_embeddings().weight
    assert torch.equal(kept[:300], weights.load(source)[EMBEDDING])
    convert(run, tmp_path / "cut", "hf", like=like, vocab_size=256)
    assert weights.config(tmp_path / "cut")["vocab_size"] == 256


@pytest.mark.parametrize("via", TARGETS)
def test_a_release_with_more_tokens_than_rows_comes_back_as_it_was(via, tmp_path):
    source = name_tokens(tiny.save(tmp_path / "hf", "llama", head_dim=2), 301, 302)
    convert(source, tmp_path / "via", via, tp=4)
    for name, like in (("alone", None), ("like", source)):
        assert "303 tokens, but the model has only 301" in convert(tmp_path / "via", tmp_path / name, "hf", like=like)
        weights.assert_same(tmp_path / name, source)


@pytest.mark.parametrize("with_like", [False, True])
def test_an_export_stops_at_its_tokenizers_last_token(with_like, tmp_path):
    run = case("export_lacks_eos", tmp_path) / "ckpt"
    weights.edit_config(runs.iteration(run) / "tokenizer", "tokenizer_config.json", pad_token={"content": "<|tool|>"})
    convert(run, out := tmp_path / "out", "hf")
    if with_like:
        like = weights.edit_config(out, bos_token_id=..., eos_token_id=..., pad_token_id=...) / "config.json"
        convert(run, out := tmp_path / "again", "hf", like=like)
    generation = transformers.AutoModelForCausalLM.from_pretrained(out).generation_config
    assert (generation.bos_token_id, generation.eos_token_id, generation.pad_token_id) == (None, 104, 101)


def test_so_does_one_whose_like_is_only_the_config_of_the_base(tmp_path):
    folder = case("like_drops_added_tokens", tmp_path)
    like = weights.edit_config(folder / "like", vocab_size=105, eos_token_id=2) / "config.json"
    assert "token 104" in convert(folder / "ckpt", out := tmp_path / "out", "hf", like=like)
    assert transformers.AutoModelForCausalLM.from_pretrained(out).generation_config.eos_token_id == [104, 2]


def test_without_a_tokenizer_the_ids_are_the_runs_or_are_said_to_be_missing(source, tmp_path):
    convert(source, tmp_path / "run", "megatron")
    assert "generation will not stop" in convert(runs.edit_args(tmp_path / "run"), tmp_path / "none", "hf")
    runs.edit_args(tmp_path / "run", tokenizer_type="NullTokenizer", null_tokenizer_eod_id=7, null_tokenizer_pad_id=-1)
    assert "generation" not in convert(tmp_path / "run", tmp_path / "out", "hf")
    config = weights.config(tmp_path / "out")
    assert config["eos_token_id"] == 7 and "pad_token_id" not in config


@pytest.mark.parametrize(
    "model",
    [
        tokenizers.models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]),
        tokenizers.models.Unigram([("<unk>", 0.0), ("a", -1.0), ("b", -2.0)], 0),
        tokenizers.models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2}),
    ],
)
def test_tokens_are_counted_as_the_tokenizers_library_counts_them(model, tmp_path):
    tokenizer = tokenizers.Tokenizer(model)
    assert (
        Tokenizer(SideFiles({"tokenizer.json": tokenizer.to_str().encode()})).count == tokenizer.get_vocab_size() == 3
    )
    tokenizer.add_special_tokens(["<end>"])
    assert Tokenizer(SideFiles({"tokenizer.json": tokenizer.to_str().encode()})).count == 4
    model.save(str(tmp_path))
    assert Tokenizer(SideFiles(weights.contents(tmp_path))).count == (
        0 if isinstance(model, tokenizers.models.Unigram) else 3
    )


def test_a_sentencepiece_model():
    from transformers.utils.sentencepiece_model_pb2_new import ModelProto

    model = ModelProto()
    for piece in ("<unk>", "<s>", "</s>", "é" * 100, *map(str, range(300))):
        model.pieces.add(piece=piece, score=-1.0)
    model.trainer_spec.vocab_size = 304
    files = {"tokenizer.model": model.SerializeToString()}
    assert Tokenizer(SideFiles(files)).count == 304
    assert Tokenizer(SideFiles(files)).special_ids(304) == {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}


def ranked(count):
    return [base64.b64encode(bytes([rank]) if rank < 256 else b"%d" % rank).decode() for rank in range(count)]


@pytest.mark.parametrize("name", ["tokenizer.model", "tiktoken.model", "qwen.tiktoken"])
def test_a_like_that_cuts_a_tiktoken_vocabulary_is_refused(name, source, tmp_path):
    convert(source, run := tmp_path / "run", "megatron")
    runs.edit_args(run, vocab_size=None)
    (source / name).write_text("".join(f"{token} {rank}\n" for rank, token in enumerate(ranked(300))))
    assert reshard.inspect(run, like=source).warnings == []
    with pytest.raises(reshard.InputError, match=r"300 tokens.*vocab_size 297"):
        reshard.inspect(run, like=weights.edit_config(source, vocab_size=297))


@pytest.mark.parametrize("size", [290, None])
def test_a_tekken_file_is_counted_as_transformers_counts_it(size, tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    special = [{"rank": rank, "token_str": text} for rank, text in enumerate(["<unk>", "<pad>", "<s>", "</s>"])]
    document = {
        "config": {"pattern": ".", "default_num_special_tokens": 10, "default_vocab_size": size},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(ranked(300))],
        "special_tokens": special,
    }
    (tmp_path / "tekken.json").write_text(json.dumps(document))
    real, files = MistralConverter(str(tmp_path / "tekken.json")).converted(), weights.contents(tmp_path)
    assert Tokenizer(SideFiles(files)).count == real.get_vocab_size() == (size or 310)
    assert Tokenizer(SideFiles(files)).special_ids(310)["eos_token_id"] == real.token_to_id("</s>")


@pytest.mark.parametrize("junk", [b"", b"\n\xff\xff", b"[]", b'{"model": 1, "added_tokens_decoder": [1], "a": "b"}'])
def test_a_file_that_is_no_tokenizer_names_no_token(junk):
    files = dict.fromkeys(("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "tekken.json"), junk)
    assert (Tokenizer(SideFiles(files)).count, Tokenizer(SideFiles(files)).special_ids(10)) == (0, {})
