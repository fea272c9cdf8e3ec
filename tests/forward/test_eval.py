"""eval equals the loss that transformers itself gives, one unpadded line at a time."""

import json
import math
import random
import subprocess
import sys

import pytest
import torch

import reshard
from reshard.errors import InputError
from reshard.forward.driver.data import parse
from reshard.forward.driver.evaluate import Settings, evaluate
from reshard.layout import Layout
from tests.forward.helpers import Limited, add_tokenizer, convert, edit_rank, open_side
from tests.support import tiny

pytestmark = pytest.mark.slow


def make_lines():
    """Thirteen, so that the last batch is partial, of uneven lengths, and some with a masked start."""
    generator, lines = random.Random(0), []
    for number in range(13):
        ids = [generator.randrange(301) for _ in range(generator.randrange(4, 40))]
        lines.append({"input_ids": ids} | ({"labels": [-100] * 3 + ids[3:]} if number % 2 else {}))
    return lines


LINES = make_lines()
DATA = "".join(json.dumps(line) + "\n" for line in LINES).encode()


@torch.no_grad()
def expected(model, lines):
    total = count = 0
    for line in lines:
        labels = torch.tensor([line.get("labels", line["input_ids"])])
        tokens = int((labels[0, 1:] != -100).sum())
        total, count = (
            total + float(model(torch.tensor([line["input_ids"]]), labels=labels).loss) * tokens,
            count + tokens,
        )
    return total / count, count


def score(group, path, layout=None, data=DATA, name="d.jsonl", **settings):
    settings = Settings(layout or Layout(), **{"batch_size": 3} | settings)
    return evaluate(group, open_side(path), parse(data, name), settings, lambda text: None)


@pytest.mark.parametrize(
    ("family", "to", "saved", "layout", "dp", "world_size"),
    [
        ("mixtral", "megatron", {}, Layout(tp=2, pp=2, ep=2), 1, 8),
        ("mixtral", "megatron-legacy", {"tp": 2, "pp": 2, "ep": 2}, Layout(tp=2, pp=2, ep=2), 1, 8),
        ("mixtral", "megatron", {}, Layout(), 2, 2),
        ("mixtral", "megatron-legacy", {"tp": 2, "pp": 2, "ep": 2}, Layout(tp=4, ep=4, etp=1), 1, 4),
        ("mixtral", "hf", {}, Layout(), 1, 0),
        ("mixtral", "hf", {}, Layout(), 2, 0),
        ("granitemoe", "megatron-legacy", {}, Layout(pp=2, vpp=2), 2, 4),
    ],
    ids=["torch_dist", "rank files", "dp", "rank files at another layout", "hf", "hf dp", "granite vpp"],
)
@pytest.mark.sample("torch_dist", "hf", "granite vpp")
def test_the_loss_is_that_of_transformers(family, to, saved, layout, dp, world_size, request, tmp_path):
    group = request.getfixturevalue("newest" if family == "granitemoe" else "group")
    source = tiny.save(tmp_path / "hf", family, num_hidden_layers=4)
    result = score(group, source if to == "hf" else convert(source, tmp_path / "out", to, **saved), layout, dp=dp)
    loss, tokens = expected(tiny.build(family, num_hidden_layers=4), LINES)
    assert abs(result.loss - loss) < 1e-4
    assert (result.tokens, result.world_size) == (tokens, world_size)
    assert result.perplexity == pytest.approx(math.exp(loss), 1e-4)


def test_padded_lines_have_the_loss_of_transformers_under_their_mask(group, tmp_path):
    mask = torch.tensor([[0, 0, 1, 1, 1, 0, 0, 1, 1, 1, 0]])
    ids, positions = torch.arange(20, 31)[None] * mask, (mask.cumsum(1) - 1).clamp(min=0)
    logits = tiny.build("llama")(ids, attention_mask=mask, position_ids=positions).logits[mask == 1]
    want = torch.nn.functional.cross_entropy(logits[:-1], ids[mask == 1][1:]).item()
    line = json.dumps({"input_ids": ids[0].tolist(), "attention_mask": mask[0].tolist()})
    result = score(group, tiny.save(tmp_path / "hf", "llama"), data=line.encode())
    assert (result.loss, result.tokens) == (pytest.approx(want, abs=1e-4), 5)


def test_text_is_tokenized_and_cut_into_windows(group, tmp_path):
    source, text = tiny.save(tmp_path / "hf", "llama"), "The tide comes in twice a day.\n" * 3
    with pytest.raises(InputError, match="no tokenizer"):
        score(group, source, data=text.encode(), name="a.txt")
    ids = add_tokenizer(source)(text)["input_ids"]
    loss, tokens = expected(tiny.build("llama"), [{"input_ids": ids[:51]}, {"input_ids": ids[50:]}])
    target = convert(source, tmp_path / "out")
    for name, data in (("a.txt", text), ("a.jsonl", json.dumps({"text": text}))):
        result = score(group, target, data=data.encode(), name=name, sequence_length=50)
        assert (result.loss, result.tokens) == (pytest.approx(loss, abs=1e-4), tokens)


def test_a_wrong_weight_moves_the_loss_and_a_missing_one_is_refused(group, tmp_path):
    target = convert(tiny.save(tmp_path / "hf", "mixtral"), tmp_path / "out", "megatron-legacy")
    side, name = open_side(target), "decoder.layers.1.mlp.router.weight"
    edit_rank(target, "00", lambda model: model[name].neg_())
    assert abs(score(group, target).loss - expected(tiny.build("mixtral"), LINES)[0]) > 1e-3
    edit_rank(target, "00", lambda model: model.pop(name))
    with pytest.raises(InputError, match=r"does not load.*router"):
        evaluate(group, side, parse(DATA, "d.jsonl"), Settings(Layout()), print)


def test_refusals(group, tmp_path):
    source = tiny.save(tmp_path / "hf", "llama")
    target = convert(source, tmp_path / "out")
    with pytest.raises(InputError, match="--to megatron"):
        score(group, source, Layout(tp=2))
    with pytest.raises(InputError, match="takes 4 ranks, and there are 2 GPUs"):
        score(Limited(group, gpus=2), target, Layout(tp=2), dp=2)
    with pytest.raises(InputError, match="no token to predict"):
        score(group, source, data=b'{"input_ids": [1, 2], "labels": [1, -100]}')
    with pytest.raises(InputError, match="no data file"):
        reshard.eval(source, tmp_path / "absent.jsonl")
    with pytest.raises(InputError, match="--dp is 0"):
        reshard.eval(source, tmp_path / "absent.jsonl", dp=0)
    with pytest.raises(InputError, match="nearest legal"):
        reshard.eval(target, tmp_path / "absent.jsonl", tp=5)


def test_the_command_prints_one_json_object(tmp_path):
    target = convert(tiny.save(tmp_path / "hf", "mixtral"), tmp_path / "out")
    (tmp_path / "d.jsonl").write_bytes(DATA)
    flags = ["--data", str(tmp_path / "d.jsonl"), "--dp", "2", "--executor", "local", "--json"]
    result = json.loads(subprocess.check_output([sys.executable, "-m", "reshard", "eval", str(target), *flags]))
    loss, tokens = expected(tiny.build("mixtral"), LINES)
    assert (result["loss"], result["tokens"], result["world_size"]) == (pytest.approx(loss, abs=1e-4), tokens, 2)
