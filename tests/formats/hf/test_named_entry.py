"""A config's transformers_weights has transformers open that file, whatever else the folder holds."""

import shutil

import pytest
import transformers

import reshard
from reshard.errors import InputError
from tests.support import tiny, weights

pytestmark = pytest.mark.slow


def test_an_export_does_not_name_the_sources_file(tmp_path):
    source = weights.edit_config(tiny.save(tmp_path / "hf", "llama"), transformers_weights="model.safetensors")
    reshard.convert(source, tmp_path / "out", to="hf", max_shard_size="20KB", executor="local")
    _, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())


def test_a_source_whose_config_names_other_weights_is_refused(tmp_path):
    source = weights.edit_config(tiny.save(tmp_path / "hf", "llama"), transformers_weights="tuned.safetensors")
    shutil.copy(source / "model.safetensors", source / "tuned.safetensors")
    with pytest.raises(InputError, match=r"sets transformers_weights to 'tuned\.safetensors'"):
        reshard.convert(source, tmp_path / "out", to="megatron", executor="local")
