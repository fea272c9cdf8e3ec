"""The folders and key prefixes that post-training frameworks save."""

import pytest
import torch

import reshard
from tests.formats.trainers import saves
from tests.support import weights
from tests.support.post_training import assert_expected, logits


@pytest.mark.parametrize(
    ("name", "source", "options"),
    [
        ("nested_run_folder", "actor", {}),
        ("nested_run_folder", "actor/dist_ckpt", {}),
        ("nemo2_prefix", "weights", {"like": "like"}),
        ("nemo2_prefix", ".", {"like": "like"}),
        ("lora_fused_experts", "base", {"adapter": "adapter"}),
        ("lora_resized_vocab", "base", {"adapter": "adapter"}),
    ],
)
def test_each_computes_what_its_trainer_did(name, source, options, tmp_path):
    case = saves.field(name, tmp_path)
    reshard.convert(case / source, tmp_path / "out", "hf", **{key: case / path for key, path in options.items()})
    assert assert_expected(tmp_path / "out", case).shape[-1] == (128 if "resized" in name else 120)


def test_verls_newer_megatron_folders(tmp_path):
    case, run = saves.field("nested_run_folder", tmp_path), tmp_path / "run"
    (run / "global_step_3/actor").mkdir(parents=True)
    (case / "actor").rename(run / "global_step_3/actor/model")
    (run / "latest_checkpointed_iteration.txt").write_text("3")
    reshard.convert(run, tmp_path / "out", "hf")
    assert_expected(tmp_path / "out", case)


def test_a_bare_decoders_keys(tmp_path):
    source = saves.field("bare_model_keys", tmp_path) / "in"
    reshard.convert(source, tmp_path / "mcore", "megatron")
    reshard.convert(tmp_path / "mcore", tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", {f"model.{key}": value for key, value in weights.load(source).items()})
    assert torch.equal(logits(tmp_path / "out"), logits(source))
