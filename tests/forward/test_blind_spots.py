"""Lost rows of the vocabulary fail the check, and what it could not see is listed."""

import dataclasses
import json

import pytest

from tests.forward.elsewhere import Elsewhere
from tests.forward.helpers import convert, edit, located, open_side
from tests.support import tiny

pytestmark = pytest.mark.slow
TABLES = ("model.embed_tokens.weight", "lm_head.weight")
TOKENIZERS = {
    "added_tokens.json": {"<a>": 298, "<b>": 300},
    "vocab.json": {"a": 0, "b": 300},
    "tokenizer_config.json": {"added_tokens_decoder": {"300": {"content": "<b>"}}},
    "tokenizer.json": {"model": {"vocab": [["a", 0.0]] * 301}},
}


def misread(path, name=None, **changes):
    """The side as a converter sees it that takes the last 3 of the 301 rows for padding."""
    side = open_side(path)
    files = {name: json.dumps(TOKENIZERS[name]).encode()} if name else {}
    config = {**side.config, "vocab_size": 298}
    args = {**side.megatron_args, "vocab_size": 298}
    sizes = side.sizes._replace(vocabulary=298)
    return dataclasses.replace(side, config=config, megatron_args=args, sizes=sizes, side_files=files, **changes)


def cut(folder):
    source = edit(tiny.save(folder, "llama"), lambda tensors: tensors.update({n: tensors[n][:298] for n in TABLES}))
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"vocab_size": 298}))
    return source


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    return convert(tiny.save(folder / "hf", "llama"), folder / "out", tp=2)


@pytest.mark.parametrize(
    ("name", "to"), list(zip(TOKENIZERS, ("hf", "megatron", "megatron-legacy", "hf"), strict=True))
)
def test_a_row_that_a_tokenizer_names_must_be_kept(name, to, trained, run, tmp_path):
    short = cut(tmp_path / "cut")
    result = run(misread(trained, name), short if to == "hf" else convert(short, tmp_path / "out", to))
    assert [mismatch["module"] for mismatch in result["mismatches"]] == ["embedding", "output"]
    assert "the target has lost it" in result["first_mismatch"]["message"]


def test_the_runs_own_tokenizer_counts_whatever_like_says(run, tmp_path):
    target = convert(tiny.save(tmp_path / "hf", "llama"), tmp_path / "run", "megatron-legacy")
    side = misread(target)
    side.store.put("tokenizer/added_tokens.json", b'{"<b>": 300}')
    assert located(run(side, cut(tmp_path / "cut"))) == (None, "embedding", None)


def test_nanotrons_padding_rows_count_too(run, tmp_path):
    sizes = {"hidden_size": 96}
    source = convert(tiny.save(tmp_path / "hf", "llama", **sizes), tmp_path / "nanotron", "nanotron")
    short = edit(tiny.save(tmp_path / "cut", "llama", **sizes), lambda t: t.update({n: t[n][:298] for n in TABLES}))
    config = json.loads((short / "config.json").read_text())
    (short / "config.json").write_text(json.dumps(config | {"vocab_size": 298}))
    assert located(run(misread(source), short)) is None
    assert located(run(misread(source, "vocab.json"), short)) == (None, "embedding", None)


def test_rows_that_are_kept_or_were_never_trained_are_no_loss(trained, run, tmp_path):
    assert located(run(misread(trained, "vocab.json"), misread(trained))) is None
    short = cut(tmp_path / "cut")
    result = run(misread(convert(short, tmp_path / "padded"), "vocab.json"), short)
    assert (located(result), result["unexercised"]) == (None, [])


def test_rows_that_no_tokenizer_names_are_listed(trained, run, tmp_path):
    result = run(misread(trained), cut(tmp_path / "cut"))
    spare = "the vocabulary's rows from 298 on, which are not zero, but which no tokenizer is known to use (reference)"
    assert (located(result), result["unexercised"]) == (None, [spare])


@pytest.mark.parametrize(
    ("family", "changes", "words"),
    [
        ("llama", {"rope_parameters": {"llama_4_scaling_beta": 0.1}}, "queries by position, which neither"),
        ("llama", {"max_position_embeddings": 128}, "context length, which is 128 in the reference and 4096"),
        ("llama", {"attention_dropout": 0.1}, "attention_dropout, which only training uses"),
        ("mistral", {"sliding_window": 8192, "max_position_embeddings": 9000}, "sliding window of 8192 tokens"),
        ("mistral", {"sliding_window": 1000}, None),
        ("mistral", {"sliding_window": 6}, None),
        ("qwen2", {"sliding_window": 1000, "use_sliding_window": False}, None),
    ],
)
def test_what_the_prompt_cannot_reach_is_listed(family, changes, words, run, tmp_path):
    """The setting is in the reference's config alone, as when a converter drops it."""
    side = open_side(tiny.save(tmp_path / "hf", family, max_position_embeddings=4096))
    rope = side.config["rope_parameters"] | changes.get("rope_parameters", {})
    changed = dataclasses.replace(side, config={**side.config, **changes, "rope_parameters": rope})
    notes = run(changed, side)["unexercised"]
    assert any(words in note for note in notes) if words else notes == []


@pytest.mark.parametrize("to", ["hf", "megatron", "megatron-legacy", "nanotron"])
def test_a_side_is_read_through_its_store_alone(to, run, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama", hidden_size=96)
    side = open_side(convert(source, tmp_path / "out", to))
    result = run(source, dataclasses.replace(side, store=Elsewhere(side.store)))
    assert (located(result), result["whole_model"]["all"]["max_error"] < 1e-4) == (None, True)
    assert result["seconds"] > 0
