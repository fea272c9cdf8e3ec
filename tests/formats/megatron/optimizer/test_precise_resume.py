"""Megatron-LM trains with an offloaded or precision-aware optimizer, and resumes from our output at another layout."""

import functools
from typing import NamedTuple

import pytest
import torch

import reshard
from tests.formats.megatron.optimizer import precise, saved
from tests.support import tiny

pytestmark = pytest.mark.slow

BEFORE, AFTER = 3, 10  # steps
BUCKETS = "--overlap-grad-reduce --ddp-bucket-size 3000"
# Name: family, ranks, layout. The vocabulary has no padding at any of them.
JOBS = {
    "TP2": ("llama", 2, {"tp": 2}),
    "PP2": ("llama", 2, {"pp": 2}),
    "DP2": ("llama", 2, {}),
    "EP2": ("qwen3_moe", 2, {"ep": 2}),
    "EP1": ("qwen3_moe", 1, {}),
}


class Run(NamedTuple):
    losses: list
    masters: torch.Tensor

    def distance(self, other):
        """The RMS differences of the last losses, and of the final master weights."""
        losses = torch.tensor(self.losses[-AFTER:]) - torch.tensor(other.losses[-AFTER:])
        return tuple(gaps.square().mean().sqrt().item() for gaps in (losses, self.masters - other.masters))


def train(trainer, job, kind, flags, folder, *first):
    """Each job has the run's own flags for its optimizer, as a user's script would."""
    actions = [*first, ("train", AFTER), ("save", "fully_reshardable", folder / "final")]
    result = trainer.run(
        JOBS[job][1], [*flags, *precise.KINDS[kind].split(), *BUCKETS.split()], *actions, layers="local"
    )
    masters = precise.masters(folder / "final", kind)
    return Run(result["losses"], torch.cat([masters[key].flatten() for key in sorted(masters)]))


@pytest.fixture(scope="module")
def unbroken(te, tmp_path_factory):
    @functools.cache
    def run(job, kind):
        family, _, layout = JOBS[job]
        folder = tmp_path_factory.mktemp("run")
        saved.convert(tiny.save(folder / "hf", family, vocab_size=256), folder / "seed", **layout)
        flags = [*reshard.args(folder / "seed").flags, "--finetune"]
        return train(te, job, kind, flags, folder, ("train", BEFORE), *precise.saves(folder)), folder

    return run


@pytest.mark.parametrize(("before", "after"), [("TP2", "PP2"), ("DP2", "TP2"), ("EP2", "EP1")])
@pytest.mark.parametrize("kind", precise.KINDS)
@pytest.mark.sample("remainders-EP2-EP1")
def test_training_goes_on_as_if_unbroken(kind, before, after, te, unbroken, tmp_path):
    whole, folder = unbroken(before, kind)
    resumed = []
    for optimizer, first in (("keep", []), ("drop", [("advance", BEFORE)])):
        start = tmp_path / optimizer / "start"
        saved.convert(folder / "default", start, optimizer=optimizer, **JOBS[after][2])
        resumed.append(train(te, after, kind, reshard.args(start).flags, start.parent, *first))

    noise, kept, dropped = (run.distance(whole) for run in (unbroken(after, kind)[0], *resumed))
    print(f"{kind}, {before} to {after}: (loss, weights) noise {noise}, kept {kept}, dropped {dropped}")
    assert kept[0] < 2 * noise[0] < dropped[0]  # ten losses measure the noise only roughly
    assert kept[1] < 1.5 * noise[1] < dropped[1] / 2


@pytest.mark.parametrize("form", precise.FORMS)
@pytest.mark.parametrize("kind", precise.KINDS)
@pytest.mark.sample("remainders-fully_reshardable", "half offload-ranks")
def test_at_its_own_layout_our_flags_alone_resume_it_exactly(kind, form, te, unbroken, tmp_path):
    whole, folder = unbroken("EP2", kind)
    saved.convert(folder / form, tmp_path / "out", ep=2)
    flags = [*reshard.args(tmp_path / "out").flags, *BUCKETS.split()]
    assert te.run(2, flags, ("train", AFTER), layers="local")["losses"] == whole.losses[-AFTER:]
