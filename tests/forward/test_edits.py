"""The check makes the same edit of its reference, by itself."""

import pytest

from reshard.api._sides import side_of
from reshard.api.options import parse
from reshard.errors import InputError
from tests.edits.helpers import trained
from tests.formats.trainers import saves
from tests.forward.helpers import convert, edit, located
from tests.support import tiny

pytestmark = pytest.mark.slow


def edited(source, **edits):
    return side_of(parse("convert", source, edits).source.open())


def test_a_cut(run, tmp_path):
    source = tiny.save(tmp_path / "hf", "deepseek_v3", num_hidden_layers=4)
    target = convert(source, tmp_path / "out", layers="0,3")
    assert located(run(edited(source, layers="0,3"), target)) is None
    assert located(run(edited(source, layers="0,2"), target))[0] == 1
    with pytest.raises(InputError, match="applies --layers only to a model that transformers runs"):
        edited(target, layers="0")


@pytest.mark.parametrize("rows", [280, 400])
def test_another_vocabulary_and_a_setting(run, rows, tmp_path):
    source, edits = tiny.save(tmp_path / "hf", "llama"), {"vocab_size": rows, "set": {"rope_theta": 100}}
    assert located(run(edited(source, **edits), convert(source, tmp_path / "out", **edits))) is None
    assert located(run(edited(source, vocab_size=rows), tmp_path / "out")) is not None
    wrong = edit(convert(source, tmp_path / "wrong", "hf", **edits), lambda t: t["lm_head.weight"][-1].add_(0.5))
    assert located(run(edited(source, **edits), wrong)) is not None


def test_an_mtp_layer_that_is_put_back(run, tmp_path):
    base = saves.field("mtp_stale_copies", tmp_path) / "in"
    source, _ = trained(base, tmp_path / "hf", lambda key: ".layers.2." in key)
    target = convert(source, tmp_path / "out", fill_from=base)
    assert located(run(edited(source, fill_from=base), target)) is None
    edit(base, lambda tensors: tensors["model.layers.2.eh_proj.weight"].mul_(1.1))
    assert located(run(edited(source, fill_from=base), target))[0] == 2
