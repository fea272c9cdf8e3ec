"""qwen3_5_text has no save of its own. It is Bridge's qwen3_5 without the tower, on both sides."""

import json

import pytest

import reshard
from tests.support import peers, weights


@pytest.fixture
def folder(tmp_path):
    def without_tower(tensors):
        text = {key.replace("language_model.", ""): tensors[key] for key in tensors if ".visual." not in key}
        tensors.clear()
        tensors.update(text)

    folder = peers.unpack("bridge_qwen3_5", tmp_path)
    config = weights.config(folder / "hf")["text_config"] | {"architectures": ["Qwen3_5ForCausalLM"]}
    (folder / "hf/config.json").write_text(json.dumps(config))
    weights.edit(folder / "hf", without_tower)
    return folder


def test_we_write_the_language_model_that_bridge_wrote_and_read_it_back(folder, tmp_path):
    reshard.convert(
        folder / "hf", tmp_path / "out", "megatron", loader="bridge", vocab_multiple=1, **peers.layout(folder)
    )
    ours, theirs = peers.tensors(tmp_path / "out"), peers.tensors(folder / "torch_dist")
    theirs = {key.removeprefix("language_model."): theirs[key] for key in theirs if key.startswith("language_model.")}
    peers.assert_same_values({key: ours[key] for key in theirs}, theirs)
    assert reshard.convert(tmp_path / "out", tmp_path / "back", "hf").family == "qwen3_5_text"
    peers.assert_same_values(tmp_path / "back", folder / "hf")
