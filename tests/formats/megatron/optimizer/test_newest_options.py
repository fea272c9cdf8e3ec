"""Real Megatron-LM saves under the options that change how rows are stored, and each save exports its model."""

import pytest
import torch

import reshard
from reshard.formats.megatron.torch_dist import read as torch_dist
from tests.formats.megatron.optimizer import saved
from tests.support import tiny, weights

pytestmark = pytest.mark.slow
INTERLEAVE = ["--moe-mlp-glu-interleave-size", "4"]
NOT_IN_THIRDS = {"hidden_size": 32, "num_attention_heads": 4, "intermediate_size": 48, "moe_intermediate_size": 24}


def seeded(folder, family, **changes):
    """The flags that start a run from the model in `hf`."""
    saved.convert(tiny.save(folder / "hf", family, vocab_size=256, **changes), folder / "seed")
    return [*reshard.args(folder / "seed").flags, "--finetune"]


@pytest.fixture(scope="module")
def interleaved(te, tmp_path_factory):
    folder = tmp_path_factory.mktemp("interleaved")
    flags = [*seeded(folder, "qwen3_moe"), "--use-distributed-optimizer", *INTERLEAVE]
    te.run(1, flags, ("invent",), ("save", "fully_reshardable", folder / "run"))
    return folder


def test_interleaved_experts_export_and_take_any_layout(interleaved, tmp_path):
    saved.convert(interleaved / "run", tmp_path / "cut", tp=2, optimizer="drop")
    for number, source in enumerate((interleaved / "run", tmp_path / "cut")):
        saved.convert(source, tmp_path / str(number), "hf")
        weights.assert_same(tmp_path / str(number), interleaved / "hf")


def test_their_export_passes_the_forward_check(interleaved, tmp_path):
    assert saved.convert(interleaved / "run", tmp_path, "hf", verify="forward").verify["ok"]


def test_their_master_weights_are_not_the_models(interleaved, tmp_path):
    held = saved.tensors(interleaved / "run")
    key = next(key for key in held if key.startswith("decoder.") and key.endswith("experts.linear_fc1.weight"))
    assert not torch.equal(held[f"{saved.STATE}param.{key}"].bfloat16(), held[key])
    with pytest.raises(reshard.InputError, match=r"alternating blocks\. Leave out --from-master"):
        saved.convert(interleaved / "run", tmp_path, "hf", from_master=True)


def test_their_state_resumes_at_its_own_etp_alone(interleaved, te, tmp_path):
    with pytest.raises(reshard.InputError, match=r"Keep --etp 1.*--optimizer drop"):
        saved.convert(interleaved / "run", tmp_path / "refused", tp=2)
    assert "--no-load-optim" in reshard.args(interleaved / "run", tp=2).flags
    saved.convert(interleaved / "run", tmp_path / "kept", ep=2)
    te.run(2, reshard.args(tmp_path / "kept").flags, ("save", "fully_reshardable", tmp_path / "resumed"))
    saved.assert_same_state(tmp_path / "resumed", interleaved / "run")


def test_rows_that_pad_each_ranks_weight_shards_are_dropped(te, tmp_path):
    """Megatron starts a dense model on a CPU with the same values, however it shards them."""
    seeded(tmp_path, "llama", **NOT_IN_THIRDS)
    flags = reshard.args(tmp_path / "seed", tp=2).flags
    del flags[flags.index("--load") : flags.index("--load") + 2]
    flags.remove("--exit-on-missing-checkpoint")
    flags += ["--no-save-optim", "--global-batch-size", "6"]
    te.run(2, flags, ("save", "default", tmp_path / "whole"))
    te.run(6, [*flags, "--tensor-parallel-num-weight-shards", "6"], ("save", "default", tmp_path / "sharded"))
    assert len(saved.tensors(tmp_path / "sharded")["embedding.word_embeddings.weight"]) == 2 * 129
    for name in ("whole", "sharded"):
        saved.convert(tmp_path / name, tmp_path / f"{name}-hf", "hf", like=tmp_path / "hf")
    weights.assert_same(tmp_path / "sharded-hf", tmp_path / "whole-hf")
    assert "--load" not in reshard.args(tmp_path / "sharded").flags  # Megatron would take the padding for rows


def test_rows_that_may_pad_an_embedding_are_not_taken_for_tokens_in_a_save_without_args(te, tmp_path, monkeypatch):
    """Only the vocabulary is not in thirds here, so no other shape gives the padding away."""
    seeded(tmp_path, "llama", hidden_size=48, num_attention_heads=4, head_dim=12, intermediate_size=48)
    flags = reshard.args(tmp_path / "seed", tp=2).flags
    del flags[flags.index("--load") : flags.index("--load") + 2]
    flags.remove("--exit-on-missing-checkpoint")
    flags += ["--no-save-optim", "--global-batch-size", "6", "--tensor-parallel-num-weight-shards", "6"]
    te.run(6, flags, ("save", "default", tmp_path / "run"))
    saved.convert(tmp_path / "run", tmp_path / "with-args", "hf", like=tmp_path / "hf")
    read = torch_dist.read_saved_run
    monkeypatch.setattr(torch_dist, "read_saved_run", lambda store, files, common: read(store, {}, {}))
    with pytest.raises(reshard.InputError, match=r"258 rows for a vocabulary of 256, and nothing shows"):
        saved.convert(tmp_path / "run", tmp_path / "without", "hf", like=tmp_path / "hf")


def test_rows_that_pad_the_experts_shards_are_dropped(te, tmp_path):
    flags = [*seeded(tmp_path, "qwen3_moe", **NOT_IN_THIRDS), "--no-save-optim", "--global-batch-size", "6"]
    flags += ["--expert-tensor-parallel-num-weight-shards", "3"]
    te.run(3, flags, ("save", "default", tmp_path / "run"))
    held = saved.tensors(tmp_path / "run")
    assert {held[key].shape[-2] for key in held if key.endswith("experts.linear_fc2.weight")} == {33}
    saved.convert(tmp_path / "run", tmp_path / "out", "hf", like=tmp_path / "hf")
    weights.assert_same(tmp_path / "out", tmp_path / "hf")


def test_torch_dcp_exports(te, tmp_path):
    te.run(1, [*seeded(tmp_path, "qwen3_moe"), "--no-save-optim"], ("save", "torch_dcp", tmp_path / "run"))
    assert not list(tmp_path.glob("run/*/metadata.json"))
    saved.convert(tmp_path / "run", tmp_path / "out", "hf", like=tmp_path / "hf")
    weights.assert_same(tmp_path / "out", tmp_path / "hf")


def test_a_save_is_held_against_its_integrity_file(te, tmp_path):
    flags = [*seeded(tmp_path, "llama"), "--no-save-optim"]
    te.run(1, flags, ("save", "hashed", tmp_path / "run"))
    assert any(".distcp files are not checked" in warning for warning in reshard.inspect(tmp_path / "run").warnings)
    with (saved.folder(tmp_path / "run") / ".metadata").open("ab") as index:
        index.write(b"\0")  # which a pickle's reader would pass over
    with pytest.raises(reshard.InputError, match=r"\.metadata does not have the hash in integrity\.json"):
        reshard.inspect(tmp_path / "run")


def test_an_integrity_file_is_not_left_beside_other_weights(tmp_path):
    seeded(tmp_path, "llama")
    (saved.folder(tmp_path / "seed") / "integrity.json").write_text('{"files": {}}')
    assert saved.convert(tmp_path / "hf", tmp_path / "seed").write_bytes == 0
    with pytest.raises(reshard.InputError, match=r"integrity\.json"):
        saved.convert(tmp_path / "hf", tmp_path / "seed", tp=2, overwrite=True)
