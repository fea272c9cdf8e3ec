"""State that a trainer saves apart from the weights is never lost in silence."""

import shutil

import pytest

import reshard
from tests.formats.megatron.optimizer import saved
from tests.formats.megatron.optimizer.test_goldens import refused
from tests.formats.megatron.optimizer.test_run_files import put
from tests.support import golden, tiny


def assert_refused_until_dropped(source, tmp_path, words, files):
    refused(source, tmp_path, words)
    assert reshard.inspect(source).optimizer["bytes"] == 100 * files
    assert saved.convert(source, tmp_path / "weights", optimizer="drop").dropped["optimizer state"] == files
    assert saved.convert(source, tmp_path / "export", "hf").dropped["optimizer state"] == files
    assert reshard.verify(source, tmp_path / "weights", executor="local").ok
    assert reshard.verify(source, executor="local").ok
    flags = reshard.args(source)
    assert "--no-load-optim" in flags.flags
    assert any(words in warning for warning in flags.warnings)


@pytest.mark.parametrize("weights", ["dist_ckpt", "huggingface"])
def test_verls_megatron_backend(weights, tmp_path):
    actor = tmp_path / "run/global_step_3/actor"
    if weights == "dist_ckpt":
        shutil.copytree(golden.unpack("field/nested_run_folder", tmp_path) / "actor", actor / "model")
    else:
        tiny.save(actor / "model/huggingface", "llama")
    assert reshard.inspect(tmp_path / "run").optimizer is None
    put(actor / "optimizer/dist_ckpt", ".metadata", "metadata.json", "__0_0.distcp")
    assert_refused_until_dropped(tmp_path / "run", tmp_path, "actor/optimizer/dist_ckpt", 3)
    refused(actor / "model" / weights, tmp_path, "actor/optimizer/dist_ckpt")


@pytest.mark.parametrize("folder", ["", "iter_0000001", "iter_0000001/mp_rank_00"])
def test_a_layer_wise_optimizer_beside_rank_files(folder, tmp_path):
    run = tmp_path / "run"
    saved.convert(tiny.save(tmp_path / "hf", "llama"), run, "megatron-legacy")
    (run / "reshard.json").unlink()
    put(run / folder, "layer_wise_optimizer_0.pt", "layer_wise_optimizer_1.pt")
    assert_refused_until_dropped(run, tmp_path, "layer_wise_optimizer_0.pt", 2)


@pytest.mark.slow
def test_both_are_noticed_in_a_bucket(bucket, tmp_path):
    hf = tiny.save(tmp_path / "all/actor/model/huggingface", "llama")
    saved.convert(hf, tmp_path / "all/run", "megatron-legacy")
    put(tmp_path / "all", "actor/optimizer/dist_ckpt/__0_0.distcp", "run/layer_wise_optimizer_0.pt")
    url = bucket.upload(tmp_path / "all", "all")
    for source in ("actor", "run"):
        refused(f"{url}/{source}", tmp_path, "apart from the", src_options=bucket.options)
