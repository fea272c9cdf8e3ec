"""An index that does not belong to the shards is named as the cause, and the advice mends it."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

import reshard
from tests.support import tiny, weights

INDEX = "model.safetensors.index.json"
DOCS = Path(__file__).parents[3] / "docs/formats.md"


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saves")
    return [tiny.save(folder / size, "llama", save_options={"max_shard_size": size}) for size in ("30KB", "45KB")]


@pytest.fixture
def folder(saves, tmp_path):
    return shutil.copytree(saves[0], tmp_path / "hf")


def follow_the_docs(folder):
    with contextlib.chdir(folder):
        exec(re.search(r"### A stale index.*?```python(.*?)```", DOCS.read_text(), re.DOTALL)[1], {})


def another_saves(folder, saves):
    shutil.copy(saves[1] / INDEX, folder)


def a_tensor_since_removed(folder, saves):
    weight_map = weights.config(folder, INDEX)["weight_map"]
    weights.edit_config(folder, INDEX, weight_map=weight_map | {"score.weight": weight_map["lm_head.weight"]})


def shards_since_renamed(folder, saves):
    for path in folder.glob("model-*"):
        path.rename(folder / path.name.replace("model-", "model.safetensors-"))


def of_the_older_format(folder, saves):
    (folder / INDEX).unlink()
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "pytorch_model-1-of-1.bin"}}))


@pytest.mark.parametrize("fault", [another_saves, a_tensor_since_removed, shards_since_renamed, of_the_older_format])
def test_the_docs_write_a_new_one(folder, saves, tmp_path, fault):
    fault(folder, saves)
    with pytest.raises(reshard.InputError, match=r"index\.json is stale.*docs/formats\.md") as refusal:
        reshard.inspect(folder)
    assert not re.search("missing|download", str(refusal.value))
    follow_the_docs(folder)
    reshard.convert(folder, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", saves[0])


def test_weights_under_another_name_need_one_too(folder):
    (folder / INDEX).unlink()
    for path in folder.glob("model-*"):
        path.rename(folder / path.name.replace("model-", "weights-"))
    with pytest.raises(reshard.InputError, match=r"If the weights are 'weights-00001.*docs/formats\.md"):
        reshard.inspect(folder)
    follow_the_docs(folder)
    assert reshard.inspect(folder).complete


def test_one_that_hides_the_older_format(folder):
    torch.save(weights.load(folder), folder / "pytorch_model.bin")
    for path in folder.glob("model-*"):
        path.unlink()
    with pytest.raises(reshard.InputError, match=r"is stale.*remove the index"):
        reshard.inspect(folder)
    (folder / INDEX).unlink()
    assert reshard.inspect(folder).complete


def test_a_missing_shard_is_not_blamed_on_the_index(folder):
    next(folder.glob("model-00001-*")).unlink()
    with pytest.raises(reshard.InputError, match=r"missing from the folder\. Finish the download\.$"):
        reshard.inspect(folder)


def test_a_single_file_beside_shards_is_warned_of(folder):
    weights.save(folder, weights.load(folder))
    assert "If it is left from an older save" in reshard.inspect(folder).warnings[-1]
    (folder / "model.safetensors").unlink()
    assert not any("older save" in warning for warning in reshard.inspect(folder).warnings)
