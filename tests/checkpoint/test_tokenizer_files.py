"""Where two folders have a tokenizer, transformers loads one of them whole, and a loss is told of."""

import base64
import json
import shutil

import pytest
import transformers

import reshard
from reshard.checkpoint.side_files import SideFiles
from reshard.checkpoint.tokenizer import Tokenizer, vocabularies
from reshard.checkpoint.tokenizer.choice import choose_tokenizer
from tests.support import runs, tiny, weights
from tests.support.tokenizer import save_tokenizer


@pytest.fixture
def source(tmp_path):
    return tiny.save(tmp_path / "hf", "llama", head_dim=2)


@pytest.fixture
def like(source, tmp_path):
    return shutil.copytree(source, tmp_path / "like")


@pytest.fixture
def export(tmp_path):
    def run(source, via="hf", **options):
        if via != "hf":
            reshard.convert(source, source := tmp_path / "via", via, executor="local")
        result = reshard.convert(source, tmp_path / "out", "hf", executor="local", **options)
        return transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), "\n".join(result.warnings)

    return run


@pytest.mark.parametrize("via", ["hf", "megatron", "nanotron"])
def test_no_template_of_the_checkpoint_outranks_that_of_like(via, source, like, export):
    save_tokenizer(source, "w9", "old")
    save_tokenizer(like, "w9", "new", embedded=True)
    tokenizer, warning = export(source, via, like=like)
    assert tokenizer.chat_template == "new" and "chat template of --like replaces" in warning


def test_nor_does_its_vocabulary(source, like, export):
    save_tokenizer(source, "w9", None, words=10)
    words = [f"w{number}" for number in range(10)]
    (like / "vocab.json").write_text(json.dumps({token: i for i, token in enumerate([*words, "a", "b", "c"])}))
    (like / "merges.txt").write_text("#version: 0.2\n")
    (like / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert export(source, like=like)[0].encode("cab") == [12, 10, 11]


def test_the_same_tokenizer_saved_another_way_is_no_loss(source, like, export):
    save_tokenizer(source, "<end>", "same", ["<end>"])
    save_tokenizer(like, "<end>", "same\n", ["<end>"], embedded=True)
    assert export(source, like=like)[1] == ""


@pytest.mark.parametrize("via", ["hf", "megatron", "nanotron"])
@pytest.mark.parametrize("added", [["<tool>", "<turn>"], ["<reserved>"], ["<turn>", "<reserved>", "<tool>"]])
def test_a_like_with_other_tokens_is_refused_and_the_advice_works(via, added, source, like, export, tmp_path):
    save_tokenizer(source, "<turn>", None, ["<turn>", "<tool>"])
    save_tokenizer(like, "w9", None, added)
    with pytest.raises(reshard.InputError, match=r"id 10[01] is '<\w+>' in one.*only the config\.json"):
        export(source, via, like=like)
    assert not (tmp_path / "out").exists()
    tokenizer, warning = export(source, via, like=like / "config.json")
    assert (tokenizer.encode("<turn> <tool>"), warning) == ([100, 101], "")


def test_generation_still_stops_at_the_checkpoints_end_of_text(source, like, export, tmp_path):
    save_tokenizer(source, "<turn>", None, ["<turn>"])
    save_tokenizer(like, "w2", None, ["<turn>"])
    assert "token 100" in export(source, like=like)[1]
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "out").eos_token_id == [100, 2]


@pytest.mark.parametrize("via", ["hf", "megatron", "nanotron"])
def test_the_base_as_like_does_not_cost_a_fine_tune_its_tokens(via, source, like, export, tmp_path):
    save_tokenizer(source, "<end>", "new", ["<end>"], embedded=True)
    save_tokenizer(like, "w2", "old")
    tokenizer, warning = export(source, via, like=like)
    assert (len(tokenizer), tokenizer.chat_template) == (101, "new") and "its own was kept" in warning
    assert 100 in transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").generation_config.eos_token_id


def test_like_is_held_to_the_same_rules_for_a_model_with_no_family(source, like, tmp_path):
    for folder in (source, like):
        weights.edit_config(folder, model_type="acme", architectures=["AcmeForCausalLM"])
    save_tokenizer(source, "w2", None, ["<turn>"])
    save_tokenizer(like, "w2", None, ["<tool>"])
    with pytest.raises(reshard.InputError, match="id 100 is '<turn>' in one"):
        reshard.plan(source, "hf", like=like)

    save_tokenizer(like, "w2", None)
    result = reshard.convert(source, tmp_path / "out", "hf", like=like, executor="local")
    assert result.family is None
    assert (tmp_path / "out/tokenizer.json").read_bytes() == (source / "tokenizer.json").read_bytes()
    assert "its own was kept" in result.warnings[0]


def test_a_runs_larger_tokenizer_wins_over_the_one_that_it_carries(source, export, tmp_path):
    save_tokenizer(source, "w2", "old")
    reshard.convert(source, run := tmp_path / "run", "megatron", executor="local")
    save_tokenizer(runs.iteration(run) / "tokenizer", "<end>", "new", ["<end>"], embedded=True)
    tokenizer, warning = export(run)
    assert (len(tokenizer), tokenizer.chat_template) == (101, "new") and "token 100" in warning
    weights.assert_same(tmp_path / "out", source)


def test_so_does_one_that_renamed_a_token(source, export, tmp_path):
    save_tokenizer(source, "w2", None, ["<reserved>"])
    reshard.convert(source, run := tmp_path / "run", "megatron", executor="local")
    save_tokenizer(runs.iteration(run) / "tokenizer", "w2", None, ["<tool>"])
    assert export(run)[0].encode("<tool>") == [100]


def named(**ids):
    return SideFiles(made={"vocab.json": json.dumps(ids).encode()})


@pytest.mark.parametrize(
    ("other", "phrase"),
    [
        ({"a": 0, "b": 1, "c": 2}, None),
        ({"a": 0}, None),
        ({}, None),
        ({"b": 0, "a": 1}, "id 0 is 'a' in one and 'b' in the other"),
        ({"a": 0, "c": 1, "d": 2}, "id 1 is 'b' in one and 'c' in the other"),
        ({"a": 0, "b": 2}, "'b' is id 1 in one and id 2 in the other"),
    ],
)
def test_tokenizers_disagree_only_where_they_use_an_id_differently(other, phrase):
    assert Tokenizer(named(a=0, b=1)).first_disagreement(Tokenizer(named(**other))) == phrase


def test_a_tekken_or_tiktoken_file_agrees_with_what_transformers_makes_of_it(tmp_path):
    from transformers.integrations.mistral.tokenizer import MistralConverter

    ranked = [base64.b64encode(token).decode() for token in (*(bytes([byte]) for byte in range(256)), b" \n")]
    document = {
        "config": {"pattern": ".", "default_num_special_tokens": 1},
        "vocab": [{"rank": rank, "token_bytes": token} for rank, token in enumerate(ranked)],
        "special_tokens": [{"rank": 0, "token_str": "<unk>"}],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(document))
    converted = MistralConverter(str(tmp_path / "tekken.json")).converted()
    real = SideFiles(made={"tokenizer.json": converted.to_str().encode()})

    def tiktoken(tokens):
        lines = "".join(f"{token} {rank}\n" for rank, token in enumerate(tokens, 1))
        return SideFiles(made={"tiktoken.model": lines.encode()})

    assert Tokenizer(SideFiles(made=weights.contents(tmp_path))).first_disagreement(Tokenizer(real)) is None
    assert Tokenizer(tiktoken(ranked)).first_disagreement(Tokenizer(real)) is None
    assert "id 1 is" in Tokenizer(tiktoken(ranked[::-1])).first_disagreement(Tokenizer(real))


def test_choosing_between_two_tokenizers_parses_each_vocabulary_once(monkeypatch):
    carried = named(a=0, b=1)
    run = named(a=0, b=1, c=2)
    parsed = []
    parse = vocabularies._VocabularyKind.parse

    def counted(kind, data):
        parsed.append(data)
        return parse(kind, data)

    monkeypatch.setattr(vocabularies._VocabularyKind, "parse", counted)
    chosen = choose_tokenizer(carried, run=run).files
    assert Tokenizer(chosen).ids == {"a": 0, "b": 1, "c": 2}
    assert Tokenizer(chosen).first_disagreement(Tokenizer(carried)) is None
    assert sorted(parsed) == sorted([carried["vocab.json"], run["vocab.json"]])
