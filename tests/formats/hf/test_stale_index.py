"""An index that does not belong to the shards is named as the cause, and the advice mends it."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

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


def an_old_single_file(folder, saves):
    weights.save(folder, {key: value * 2 for key, value in weights.load(folder).items()})


def a_single_file_and_no_index(folder, saves):
    an_old_single_file(folder, saves)
    (folder / INDEX).unlink()


def another_set_of_shards(folder, saves):
    for path in saves[1].glob("model-*"):
        shutil.copy(path, folder)


def a_save_that_was_renamed(folder, saves):
    safetensors.torch.save_file(weights.load(folder), folder / "model_old.safetensors")


def other_values_for_one_tensor(folder, saves):
    safetensors.torch.save_file({"lm_head.weight": weights.load(folder)["lm_head.weight"]}, folder / "head.safetensors")


def two_in_the_older_format(folder, saves):
    for name in ("pytorch_model.bin", "pytorch_model-00001-of-00001.bin"):
        torch.save(weights.load(saves[0]), folder / name)
    for path in folder.glob("model*"):
        path.unlink()


@pytest.mark.parametrize(
    "fault",
    [
        an_old_single_file,
        a_single_file_and_no_index,
        another_set_of_shards,
        a_save_that_was_renamed,
        other_values_for_one_tensor,
        two_in_the_older_format,
    ],
)
def test_two_saves_are_refused_or_read_as_transformers_reads_them(folder, saves, tmp_path, fault):
    fault(folder, saves)
    with pytest.raises(reshard.InputError, match=r"holds two saves.*Move one save away.*--accept two_saves"):
        reshard.convert(folder, tmp_path / "out", "hf")
    assert not (tmp_path / "out").exists()
    reshard.convert(folder, tmp_path / "out", "hf", accept="two_saves")
    weights.assert_same(tmp_path / "out", transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict())


def test_moving_the_old_file_away_gives_the_shards(folder, saves, tmp_path):
    an_old_single_file(folder, saves)
    (folder / "model.safetensors").unlink()
    assert not reshard.convert(folder, tmp_path / "out", "hf").warnings
    weights.assert_same(tmp_path / "out", saves[0])


def test_an_index_may_list_the_single_files_name(folder, saves, tmp_path):
    first = min(folder.glob("model-*"))
    first.rename(folder / "model.safetensors")
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(first.name, "model.safetensors"))
    reshard.convert(folder, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", saves[0])


def test_rank_files_beside_a_torch_dist_save(saves, tmp_path):
    reshard.convert(saves[0], tmp_path / "run", "megatron")
    reshard.convert(saves[0], tmp_path / "ranks", "megatron-legacy")
    shutil.copytree(tmp_path / "ranks/iter_0000001/mp_rank_00", tmp_path / "run/iter_0000001/mp_rank_00")
    with pytest.raises(reshard.InputError, match="holds two saves"):
        reshard.convert(tmp_path / "run", tmp_path / "out", "hf")
