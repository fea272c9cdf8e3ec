"""Master weights from each kind of precision-aware save, and what is refused or caught."""

import functools
import shutil

import numpy as np
import pytest
import torch

import reshard
from reshard.run.checks.remainders import dependence
from tests.formats.megatron.optimizer import precise, saved
from tests.support import golden, tiny, weights

# Each of an MLP's matrices is then large enough for its remainders to show whose they are.
WIDE = {"vocab_size": 256, "hidden_size": 384, "intermediate_size": 768, "num_attention_heads": 4}
BUCKET = ("optimizer.distributed.dp_group_idx_0.", "bucket_idx_0.param")
EMBEDDING = "embedding.word_embeddings.weight"


@pytest.fixture(scope="module")
def saves(te, tmp_path_factory):
    @functools.cache
    def run(flags=precise.AWARE, dtype="bf16"):
        folder = tmp_path_factory.mktemp("saves")
        saved.convert(tiny.save(folder / "hf", "llama", **WIDE), folder / "seed", dtype=dtype)
        flags = [*reshard.args(folder / "seed").flags, "--finetune", *flags.split()]
        te.run(1, flags, ("train", 2), *precise.saves(folder), layers="local")
        return folder

    return run


def refused(source, tmp_path, words, **options):
    with pytest.raises(reshard.InputError, match=f"{words}.*--optimizer drop"):
        saved.convert(source, tmp_path / "out", verify="none", **options)
    assert not list((tmp_path / "out").rglob("*.distcp"))
    assert saved.convert(source, tmp_path / "weights", optimizer="drop").dropped["optimizer state"]


def edit_settings(run, before, after):
    config = saved.folder(run) / "run_config.yaml"
    assert before in config.read_text()
    config.write_text(config.read_text().replace(before, after))


def swap_equal_matrices(run):
    """Give one layer's last matrix the other layer's `param`, as a job with another order would."""
    size = WIDE["hidden_size"] * WIDE["intermediate_size"]
    entries = saved.index(run).state_dict_metadata
    [key] = (key for key in entries if key.endswith(BUCKET[1]))
    first, second = (tuple(chunk.offsets) for chunk in entries[key].chunks if chunk.sizes[0] == size)
    one = saved.edit_chunk(run, BUCKET, first, lambda tensor: tensor)
    other = saved.edit_chunk(run, BUCKET, second, lambda _: one)
    saved.edit_chunk(run, BUCKET, first, lambda _: other)


def test_an_offloaded_optimizer_has_whole_masters_whatever_it_says_of_remainders(tmp_path):
    run = golden.unpack("field/optimizer_cpu_offload", tmp_path) / "ckpt"
    edit_settings(run, "store_param_remainders: false", "store_param_remainders: true")
    assert saved.convert(run, tmp_path / "out").verify["ok"]
    held = saved.tensors(tmp_path / "out")
    master = held[precise.MASTERS + EMBEDDING]
    assert torch.equal(master.bfloat16(), held[EMBEDDING]) and not torch.equal(master, held[EMBEDDING].float())
    flags = reshard.args(tmp_path / "out").command
    assert "--use-precision-aware-optimizer --optimizer-cpu-offload --optimizer-offload-fraction 1.0" in flags
    for number, source in enumerate((run, tmp_path / "out")):
        saved.convert(source, tmp_path / str(number), "hf", from_master=True)
        exported = weights.load(tmp_path / str(number))["model.embed_tokens.weight"]
        assert torch.equal(exported, master[: len(exported)])


@pytest.mark.slow
@pytest.mark.parametrize("form", precise.FORMS)
def test_remainders_and_their_weights_give_the_masters(form, saves, tmp_path):
    folder = saves()
    expected = precise.masters(folder / "fully_reshardable", "remainders")
    assert saved.convert(folder / form, tmp_path / "out", from_master=True).verify["ok"]
    found = saved.tensors(tmp_path / "out")
    for key, master in expected.items():
        assert torch.equal(found[key], master) and not torch.equal(master, master.bfloat16().float()), key


@pytest.mark.slow
def test_weights_of_another_type_get_whole_masters(saves, tmp_path):
    folder = saves()
    saved.convert(folder / "default", tmp_path / "out", dtype="fp16")
    found = precise.masters(tmp_path / "out", "whole")
    for key, master in precise.masters(folder / "fully_reshardable", "remainders").items():
        assert torch.equal(found[key], master), key
    for pair in ((folder / "default", tmp_path / "out"), (folder / "ranks", folder / "fully_reshardable")):
        checked = reshard.verify(*pair, executor="local")
        assert checked.ok and not checked.warnings


@pytest.mark.slow
def test_another_trainer_gets_whole_masters(saves, tmp_path):
    folder = saves()
    saved.convert(folder / "default", tmp_path / "verl", "verl", optimizer="keep", world_size=1, like=folder / "hf")
    saved.convert(tmp_path / "verl", tmp_path / "hf", "hf")
    expected = precise.masters(folder / "fully_reshardable", "remainders")[EMBEDDING]
    assert torch.equal(weights.load(tmp_path / "hf")["model.embed_tokens.weight"], expected)


@pytest.mark.slow
def test_remainders_follow_a_cut_of_layers_in_chunks_smaller_than_a_share(saves, te, tmp_path):
    folder = saves()
    saved.convert(folder / "default", tmp_path / "out", layers="1", tp=2, max_shard_size="1MiB")
    assert max(path.stat().st_size for path in tmp_path.glob("out/*/*.distcp")) <= 1 << 20
    te.run(2, reshard.args(tmp_path / "out").flags, ("save", "fully_reshardable", tmp_path / "again"), layers="local")
    whole = saved.tensors(folder / "fully_reshardable")
    for key, tensor in saved.tensors(tmp_path / "again").items():
        assert torch.equal(tensor, whole[key][1:] if ".layers." in key else whole[key]), key


@pytest.mark.slow
def test_remainders_that_are_another_matrixs_are_refused(saves, tmp_path):
    run = shutil.copytree(saves() / "default", tmp_path / "run")
    assert saved.convert(run, tmp_path / "sound", tp=2).verify["ok"]
    swap_equal_matrices(run)
    refused(run, tmp_path, r"remainders at the place of '.*linear_fc2\.weight' are not its weights'")
    assert not reshard.verify(run, tmp_path / "sound", executor="local").ok


@pytest.mark.slow
def test_fp16_masters_that_are_another_matrixs_are_refused(saves, tmp_path):
    run = shutil.copytree(saves(precise.KINDS["fp16 masters"]) / "default", tmp_path / "run")
    assert saved.convert(run, tmp_path / "sound", tp=2).verify["ok"]
    swap_equal_matrices(run)
    refused(run, tmp_path, "does not round to it")


@pytest.mark.slow
def test_widened_remainders_must_be_whole_numbers(saves, tmp_path):
    run = shutil.copytree(saves() / "fully_reshardable", tmp_path / "run")
    saved.edit_chunk(run, (precise.MASTERS, "final_layernorm.weight"), (0,), lambda tensor: tensor + 0.5)
    with pytest.raises(reshard.InputError, match=r"norm#master should hold remainders.*--optimizer drop"):
        saved.convert(run, tmp_path / "out")
    assert not list((tmp_path / "out").rglob(".metadata"))


@pytest.mark.slow
def test_remainders_are_known_by_their_values_where_no_setting_says(saves, tmp_path):
    run = shutil.copytree(saves() / "fully_reshardable", tmp_path / "run")
    edit_settings(run, "use_precision_aware_optimizer: true", "use_precision_aware_optimizer: null")
    saved.convert(run, tmp_path / "out")
    assert reshard.inspect(tmp_path / "out").optimizer["kind"] == "dp_reshardable"
    assert "--use-precision-aware-optimizer" in reshard.args(tmp_path / "out").flags


@pytest.mark.slow
def test_args_do_not_promise_a_load_that_megatron_cannot_do(saves, tmp_path):
    folder = saves()
    assert "--no-load-optim" not in reshard.args(folder / "default").flags
    for form in ("fully_reshardable", "ranks"):
        found = reshard.args(folder / form)
        assert "--no-load-optim" in found.flags and any("cannot load the remainders" in note for note in found.warnings)
    saved.convert(folder / "default", tmp_path / "out", tp=2)
    assert "--no-load-optim" in reshard.args(tmp_path / "out", tp=1).flags


@pytest.mark.slow
def test_buffers_that_are_not_known_are_not_written(saves, tmp_path):
    setting = "moe_single_grouped_weight"
    run = shutil.copytree(saves() / "fully_reshardable", tmp_path / "run")
    edit_settings(run, f"{setting}: false", f"{setting}: true")
    refused(run, tmp_path, f"does not know those of a job with {setting}")


@pytest.mark.slow
@pytest.mark.parametrize("form", precise.FORMS)
@pytest.mark.sample("fully_reshardable")
def test_moments_that_were_saved_without_their_scales_are_refused(form, saves, tmp_path):
    folder = saves(f"{precise.AWARE} --fp8-recipe blockwise --exp-avg-dtype fp16")
    refused(folder / form, tmp_path, "(without their scales|with no scale)")


@pytest.mark.slow
def test_the_stale_masters_of_a_model_in_fp32_are_not_taken(saves, tmp_path):
    folder = saves(dtype="fp32")
    held = saved.tensors(folder / "fully_reshardable")
    assert not torch.equal(held[precise.MASTERS + EMBEDDING], held[EMBEDDING])
    saved.convert(folder / "fully_reshardable", tmp_path / "kept")
    assert torch.equal(saved.tensors(tmp_path / "kept")[precise.MASTERS + EMBEDDING], held[EMBEDDING])
    refused(folder / "default", tmp_path, "nothing can prove their order")


def _halves(masters):
    bits = masters.astype(np.float32).view(np.uint32)
    return ((bits + 0x8000) >> 16).astype(np.uint16), bits.astype(np.uint16)


@pytest.mark.parametrize(("moved", "decayed"), [(1e-6, 0), (1e-5, 0), (6e-5, 0), (2e-4, 0), (3e-2, 0), (0, 0.2)])
def test_remainders_show_their_weights_however_far_training_has_moved_them(moved, decayed):
    random = np.random.default_rng(0)

    def trained():
        start = torch.tensor(random.normal(0, 0.02, 1 << 18)).bfloat16().float().numpy()
        return _halves(start * (1 - decayed) + random.normal(0, moved, start.shape))

    (ours, remainders), (others, _) = trained(), trained()
    assert not dependence(ours, remainders).is_absent
    assert dependence(others, remainders).is_absent
    assert not dependence(others[:4096], remainders[:4096]).is_absent  # too few to tell
