"""With dropout on and a padded vocabulary, Megatron-LM resumes from a copy exactly as the unbroken run goes on."""

import functools
import io
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

import reshard
from tests.formats.megatron.optimizer import precise, saved
from tests.support import tiny

pytestmark = pytest.mark.slow

VOCAB = 301  # padded to 384 at TP 1, and to 512 at TP 2 and 4
DROPOUT = ["--hidden-dropout", "0.1", "--attention-dropout", "0.1"]
DISTRIBUTED = "--use-distributed-optimizer"
ROWS = ["--padded-vocab-size", "640"]
FORMS = ("default", "fully_reshardable", "ranks")
# Name: family, its settings, ranks, layout, flags.
JOBS = {
    "TP2": ("llama", {}, 2, {"tp": 2}, [DISTRIBUTED]),
    "TP2 x DP2": ("llama", {}, 4, {"tp": 2}, [DISTRIBUTED, "--data-parallel-random-init"]),
    "tied PP2": ("llama", {"tie_word_embeddings": True}, 2, {"pp": 2}, [DISTRIBUTED]),
    "EP2": ("qwen3_moe", {}, 2, {"ep": 2}, [DISTRIBUTED]),
    "unusual rows": ("llama", {}, 2, {"tp": 2}, [DISTRIBUTED, *ROWS]),
    "padding alone": (
        "llama",
        {},
        4,
        {"tp": 4},
        [DISTRIBUTED, *ROWS, "--make-vocab-size-divisible-by", "160"],
    ),
    "not distributed": ("llama", {}, 2, {"tp": 2}, []),
}


class Unbroken(NamedTuple):
    losses: list  # of the ten steps after the saves
    folder: Path


@pytest.fixture(scope="module")
def unbroken(local, tmp_path_factory):
    @functools.cache
    def run(job):
        family, settings, world, layout, extra = JOBS[job]
        folder = tmp_path_factory.mktemp("unbroken")
        saved.convert(tiny.save(folder / "hf", family, vocab_size=VOCAB, **settings), folder / "seed", **layout)
        flags = [*reshard.args(folder / "seed").flags, "--finetune", *DROPOUT, *extra]
        saves = [("save", form, folder / form) for form in FORMS]
        result = local.run(world, flags, ("draw",), ("train", 3), *saves, ("train", 10))
        return Unbroken(result["losses"][3:], folder)

    return run


def resumed(trainer, checkpoint, world, steps=10, more=()):
    flags = [*reshard.args(checkpoint).flags, *DROPOUT, *more]
    return trainer.run(world, flags, ("draw",), ("train", steps))["losses"]


def generators(run):
    """Each object of RNG state, as torch loads it."""
    states = {}
    for item, place in saved.index(run).storage_data.items():
        if item.fqn.startswith("rng_state/"):
            data = (saved.folder(run) / place.relative_path).read_bytes()[place.offset : place.offset + place.length]
            loaded = torch.load(io.BytesIO(data), weights_only=False)
            states[item.fqn] = json.loads(json.dumps(loaded, default=lambda array: array.tolist()))
    return states


def padding(run):
    tables = ("word_embeddings.weight", "output_layer.weight")
    return {key: tensor[VOCAB:] for key, tensor in saved.tensors(run).items() if key.endswith(tables)}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("job", JOBS)
@pytest.mark.sample("TP2-default", "TP2-ranks")
def test_a_copy_resumes_bit_for_bit(job, form, local, unbroken, tmp_path):
    _, _, world, layout, _ = JOBS[job]
    whole = unbroken(job)
    result = saved.convert(whole.folder / form, tmp_path / "copy", **layout)
    assert not [warning for warning in result.warnings if "afresh" in warning or "from zero" in warning]
    assert "--no-load-rng" not in reshard.args(tmp_path / "copy").flags
    assert resumed(local, tmp_path / "copy", world) == whole.losses
    assert reshard.verify(tmp_path / "copy").ok
    assert reshard.verify(whole.folder / form, tmp_path / "copy").ok
    assert generators(whole.folder / "default").items() <= generators(tmp_path / "copy").items()


def test_a_planted_loss_shows(local, unbroken, tmp_path):
    whole = unbroken("TP2")
    saved.convert(whole.folder / "default", tmp_path / "copy", tp=2)
    assert resumed(local, tmp_path / "copy", 2, steps=2, more=["--no-load-rng"]) != whole.losses[:2]

    def without_padding(rows):
        return rows.index_fill(0, torch.arange(VOCAB - 256, 256), 0)

    before = saved.edit_chunk(tmp_path / "copy", ("output_layer", "weight"), (256, 0), without_padding)
    assert before[VOCAB - 256 :].any()
    assert resumed(local, tmp_path / "copy", 2, steps=2) != whole.losses[:2]
    assert [finding["tensor"] for finding in reshard.verify(tmp_path / "copy").findings] == ["head#padding"]
    assert not reshard.verify(whole.folder / "default", tmp_path / "copy").ok


@pytest.mark.parametrize(
    ("options", "has_rng", "has_padding"),
    [
        ({"tp": 2, "pp": 2}, False, True),
        ({"tp": 2, "dtype": "fp32"}, True, True),
        ({"tp": 2, "from_master": True, "optimizer": "keep"}, True, True),
        ({"tp": 2, "vocab_multiple": 64}, True, False),
        ({"tp": 2, "layers": "0"}, True, False),
        ({"tp": 1}, False, False),
    ],
    ids=str,
)
def test_what_another_target_keeps(options, has_rng, has_padding, unbroken, tmp_path):
    folder = unbroken("TP2").folder
    warnings = " ".join(saved.convert(folder / "default", tmp_path / "out", **options).warnings)
    assert bool(generators(tmp_path / "out")) == has_rng
    assert ("RNG state" in warnings) != has_rng
    assert ("--no-load-rng" in reshard.args(tmp_path / "out").flags) != has_rng
    assert ("restart from zero" in warnings) != has_padding
    ours, theirs = padding(tmp_path / "out"), padding(folder / "fully_reshardable")
    assert theirs["optimizer.state.exp_avg.output_layer.weight"].any()
    for key in (key for key in theirs if key.startswith(saved.STATE)):
        assert torch.equal(ours[key], theirs[key]) if has_padding else not ours[key].any()
    assert bool(ours["output_layer.weight"].any()) == has_padding
    assert reshard.verify(tmp_path / "out", optimizer="drop").ok


def test_the_weights_alone_have_neither(unbroken, tmp_path):
    saved.convert(unbroken("TP2").folder / "default", tmp_path / "out", tp=2, optimizer="drop")
    assert not generators(tmp_path / "out") and not padding(tmp_path / "out")["output_layer.weight"].any()


def test_a_copy_is_replaced_and_checked_again_like_any_target(unbroken, tmp_path):
    source = unbroken("TP2").folder / "default"
    saved.convert(source, tmp_path / "copy", tp=2)
    shutil.copytree(tmp_path / "copy", tmp_path / "touched")  # so only the digests can vouch for its weights
    saved.convert(source, tmp_path / "touched", tp=1, overwrite=True)
    saved.convert(tmp_path / "copy", tmp_path / "second", tp=2)
    assert generators(tmp_path / "second") == generators(tmp_path / "copy")


def test_a_copy_resumes_at_another_dp_with_fresh_generators(local, unbroken, tmp_path):
    whole = unbroken("TP2")
    saved.convert(whole.folder / "default", tmp_path / "copy", tp=2)
    assert resumed(local, tmp_path / "copy", 4, steps=1) == pytest.approx(whole.losses[:1], rel=0.1)


def test_the_loaders_files_lie_where_megatron_puts_them_and_a_pending_rerun_is_refused(local, unbroken, tmp_path):
    start = unbroken("TP2").folder / "default"
    run, faulty = tmp_path / "run", tmp_path / "faulty"
    idle = [("rerun state", "NOT_RUNNING_YET"), ("save", "default", run), ("save loader", run)]
    pending = [("rerun state", "WILL_RERUN_FROM_CHECKPOINT"), ("save", "default", faulty)]
    local.run(2, reshard.args(start).flags, *idle, *pending)
    with pytest.raises(reshard.InputError, match="--accept rerun_state"):
        saved.convert(faulty, tmp_path / "out", tp=2)

    saved.convert(run, tmp_path / "out", pp=2)
    local.run(2, reshard.args(tmp_path / "out").flags, ("save loader", tmp_path / "megatrons"))
    [theirs] = (tmp_path / "megatrons").rglob("*.pt")
    assert torch.load(tmp_path / "out" / theirs.relative_to(tmp_path / "megatrons")) == torch.load(theirs)


@pytest.mark.parametrize("form", ["default", "ranks"])
@pytest.mark.sample("default")
def test_a_copy_of_remainders_resumes_bit_for_bit(form, te, tmp_path):
    """Its state is written by position, so the padding has a place in the buckets."""
    saved.convert(tiny.save(tmp_path / "hf", "llama", vocab_size=VOCAB), tmp_path / "seed")
    flags = [*reshard.args(tmp_path / "seed").flags, "--finetune", *DROPOUT, *precise.KINDS["remainders"].split()]
    actions = [("draw",), ("train", 3), ("save", form, tmp_path / "run"), ("train", 10)]
    whole = te.run(1, flags, *actions, layers="local")["losses"]
    saved.convert(tmp_path / "run", tmp_path / "copy")
    flags = [*reshard.args(tmp_path / "copy").flags, *DROPOUT]
    assert te.run(1, flags, ("draw",), ("train", 10), layers="local")["losses"] == whole[3:]
