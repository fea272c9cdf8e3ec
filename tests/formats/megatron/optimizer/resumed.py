"""Train, save, convert and train on, beside runs that are never broken."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch

import reshard
from tests.formats.megatron.optimizer import saved
from tests.support import tiny, tiny_vision

BEFORE, AFTER = 3, 10  # steps
# Name: ranks, layout. The vocabulary has no padding at any of them.
LAYOUTS = {
    "alone": (1, {}),
    "DP2": (2, {}),
    "TP2": (2, {"tp": 2}),
    "TP2 x DP2": (4, {"tp": 2}),
    "PP2": (2, {"pp": 2}),
    "VPP2": (2, {"pp": 2, "vpp": 2}),
    "EP2": (2, {"ep": 2}),
    "EP2 x PP2": (4, {"ep": 2, "pp": 2}),
}


class Job(NamedTuple):
    """All of a user's script but its layout."""

    family: str
    flags: str
    frozen: str = ""  # a pattern of parameters' names
    layers: int = 2
    dtype: str = "bf16"

    @property
    def by_name(self):
        """Megatron saves by name no stacked array of which some layers are frozen."""
        return "by layer" if "layers" in self.frozen else "fully_reshardable"


class Run(NamedTuple):
    losses: list
    folder: Path

    def masters(self):
        held = saved.tensors(self.folder / "final")
        return {key: tensor for key, tensor in held.items() if key.startswith(f"{saved.STATE}param.")} or {
            key: tensor for key, tensor in held.items() if not key.startswith(saved.STATE)
        }

    def distance(self, other):
        """The RMS differences of the last losses, and of the final master weights."""
        losses = torch.tensor(self.losses[-AFTER:]) - torch.tensor(other.losses[-AFTER:])
        ours, theirs = self.masters(), other.masters()
        gaps = torch.cat([(ours[key] - theirs[key]).flatten() for key in ours])
        return tuple(values.square().mean().sqrt().item() for values in (losses, gaps))


class Judge:
    def __init__(self, trainer, new_folder):
        self.trainer = trainer
        self._new_folder = new_folder
        self.unbroken = functools.cache(self._unbroken)

    def _unbroken(self, job, layout):
        """It saves as "default" and "by name" on its way."""
        folder = self._new_folder()
        options = LAYOUTS[layout][1] | {"dtype": job.dtype}
        if job.family in tiny.FAMILIES:
            tiny.save(folder / "hf", job.family, vocab_size=256, num_hidden_layers=job.layers)
        else:
            tiny_vision.save(folder / "hf", job.family, text_config={"vocab_size": 512})
        saved.convert(folder / "hf", folder / "seed", **options)
        flags = [*reshard.args(folder / "seed").flags, "--finetune", *job.flags.split()]
        saves = [("save", "default", folder / "default"), ("save", job.by_name, folder / "by name")]
        return self._train(job, layout, flags, folder, folder, ("train", BEFORE), *saves)

    def _train(self, job, layout, flags, origin, folder, *first):
        script = []
        if job.family not in tiny.FAMILIES:
            script.append(("tower", "whole", origin / "hf"))
        if job.frozen:
            script.append(("freeze", job.frozen))
        actions = [*script, *first, ("train", AFTER), ("save", job.by_name, folder / "final")]
        return Run(self.trainer.run(LAYOUTS[layout][0], flags, *actions, layers="local")["losses"], folder)

    def convert(self, job, before, after, form="default", **options):
        folder = self._new_folder()
        origin = self.unbroken(job, before).folder
        if job.family not in tiny.FAMILIES:
            options["like"] = origin / "hf"
        saved.convert(origin / form, folder / "start", **LAYOUTS[after][1], **options)
        return folder / "start"

    def resume(self, job, before, after, start, *first, flags=""):
        """With no flag for the optimizer but those that reshard gives, and `flags`."""
        flags = [*reshard.args(start, **LAYOUTS[after][1]).flags, *flags.split()]
        return self._train(job, after, flags, self.unbroken(job, before).folder, self._new_folder(), *first)

    def assert_goes_on(self, job, before, after):
        """The control is told where it was, so it has the same data and rates, and lacks only the optimizer's state."""
        whole = self.unbroken(job, before)
        start = self.convert(job, before, after)
        saved.assert_same_keyed_state(start, whole.folder / "by name")
        kept = self.resume(job, before, after, start)
        start = self.convert(job, before, after, optimizer="drop")
        dropped = self.resume(job, before, after, start, ("advance", BEFORE), flags=job.flags)

        noise, kept, dropped = (run.distance(whole) for run in (self.unbroken(job, after), kept, dropped))
        print(f"{job}, {before} to {after}: (loss, weights) noise {noise}, kept {kept}, dropped {dropped}")
        assert kept[0] <= 2 * noise[0] < dropped[0]  # ten losses measure the noise only roughly
        assert kept[1] <= 1.5 * noise[1] < dropped[1]
