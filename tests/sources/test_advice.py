"""What a refusal to open a folder advises, followed."""

import re

import pytest

import reshard
from tests.support import golden


def refusal(*args, **options):
    with pytest.raises(reshard.InputError) as raised:
        reshard.inspect(*args, **options)
    return str(raised.value)


@pytest.fixture
def llama(tmp_path):
    return golden.unpack("llama_tp2pp2", tmp_path)


@pytest.mark.parametrize("name", ["release", "iter_0000000", "iter_0000010"])
@pytest.mark.parametrize("tracker", ["latest_checkpointed_iteration.txt", "notes.txt"])
def test_the_folder_that_it_names_opens(llama, name, tracker):
    run = llama / "torch_dist"
    (run / "iter_0000010").rename(run / name)
    (run / "latest_checkpointed_iteration.txt").unlink()
    (run / tracker).write_text("20")
    # With no tracker there is no choice, and so nothing to name.
    assert reshard.inspect(run if tracker == "notes.txt" else run / re.search(r"'(\w+)'", refusal(run))[1]).complete


@pytest.mark.parametrize("path", ["hf", "torch_dist/iter_0000010"])
def test_an_iteration_of_what_has_none(llama, path):
    assert "leave --iteration out" in refusal(llama / path, iteration=10)
    assert reshard.inspect(llama / path).complete


@pytest.mark.parametrize("name", ["peft", "adapter"])
def test_an_adapter_given_as_the_model(tmp_path, name):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    assert "Give the base model, and this folder as --adapter" in refusal(folder / name, like=folder / "hf")
    assert reshard.inspect(folder / "hf", adapter=folder / name).complete


def test_a_model_given_as_the_adapter(tmp_path):
    folder = golden.unpack("peer_swift_qwen3_lora_tp2", tmp_path)
    assert "without --adapter" in refusal(folder / "hf", adapter=folder / "torch_dist")
    assert reshard.inspect(folder / "torch_dist", like=folder / "hf").complete
