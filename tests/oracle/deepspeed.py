"""Ask DeepSpeed to train, save and resume."""

import json

from tests.oracle.process import MegatronProcess

OVERLAY = "deepspeed-newest"


class DeepSpeed(MegatronProcess):
    def __init__(self, folder, overlay=OVERLAY):
        super().__init__("zero", [overlay], folder / "log")
        self._result = folder / "result.json"

    def run(self, world, model, *actions, stage=2, dtype="bf16", **settings):
        """What the first rank saw. ranks/zero.py lists the actions and the settings."""
        job = {"world": world, "model": model, "stage": stage, "dtype": dtype, "actions": actions}
        self.ask(job | settings | {"result": self._result})
        return json.loads(self._result.read_text())


def distance(one, other, steps=10):
    """The RMS difference of two runs' last losses."""
    pairs = zip(one["losses"][-steps:], other["losses"][-steps:], strict=True)
    return (sum((a - b) ** 2 for a, b in pairs) / steps) ** 0.5
