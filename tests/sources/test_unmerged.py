"""A source that holds an adapter is refused, and each choice that the refusal gives works."""

import re
import shlex
import shutil

import pytest

import reshard
from tests.support import golden, weights


@pytest.fixture
def folder(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    reshard.convert(folder / "hf", folder / "merged", "hf", adapter=folder / "peft")
    return folder


@pytest.mark.parametrize(
    ("source", "adapter", "place"),
    [
        ("hf", "peft", "hf"),
        ("hf", "peft", "hf/lora_adapter"),
        ("hf", "peft", "hf/my adapters/maths"),
        ("hf", "adapter", "hf/swift"),
        ("run", "peft", "run/iter_0000001/huggingface/adapter"),
        ("outer", "peft", "outer/lora"),
    ],
)
def test_it_is_merged_or_knowingly_left(folder, source, adapter, place):
    reshard.convert(folder / "hf", folder / "run", "megatron")
    shutil.copytree(folder / "hf", folder / "outer/base")
    base = weights.load(folder / "hf")
    reshard.convert(folder / "hf", folder / "wanted", "hf", adapter=folder / adapter)
    shutil.copytree(folder / adapter, folder / place, dirs_exist_ok=True)
    with pytest.raises(reshard.InputError, match="also holds an adapter") as refusal:
        reshard.convert(folder / source, folder / "out", "hf")
    assert not (folder / "out").exists()

    flag = re.search(r"give (--adapter .*)\. Give --accept unmerged_adapter", str(refusal.value))[1]
    assert not reshard.convert(folder / source, folder / "out", "hf", adapter=shlex.split(flag)[1]).accepted
    weights.assert_same(folder / "out", folder / "wanted")
    reshard.convert(folder / source, folder / "alone", "hf", accept="unmerged_adapter")
    weights.assert_same(folder / "alone", base)
    assert not [*(folder / "out").rglob("adapter_*"), *(folder / "alone").rglob("adapter_*")]


def test_another_adapter_does_not_settle_it(folder):
    shutil.copytree(folder / "peft", folder / "hf", dirs_exist_ok=True)
    with pytest.raises(reshard.InputError, match="also holds an adapter"):
        reshard.convert(folder / "hf", folder / "out", "hf", adapter=folder / "adapter")


def test_half_an_adapter_is_not_offered_for_merging(folder):
    shutil.copy(folder / "peft/adapter_model.safetensors", folder / "hf")
    with pytest.raises(reshard.InputError, match=r"put both adapter_config\.json and"):
        reshard.convert(folder / "hf", folder / "out", "hf")


def test_a_runs_earlier_steps_do_not_count(folder):
    shutil.copytree(folder / "peft", folder / "merged/checkpoint-500")
    assert not reshard.convert(folder / "merged", folder / "out", "hf").warnings
