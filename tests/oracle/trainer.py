"""Ask the newest Megatron-LM to train, save and resume."""

import json

from tests.oracle.process import MegatronProcess


class Trainer(MegatronProcess):
    def __init__(self, spec, folder):
        overlays = ["megatron-newest", "emerging-optimizers"]
        if spec == "te":
            overlays.append("transformer-engine")
        super().__init__("training", overlays, folder / "log")
        self.spec = spec
        self._result = folder / "result.json"

    def run(self, world, flags, *actions, layers=None):
        """What the last rank saw. ranks/training.py lists the actions.

        With `layers="local"`, a trainer that has Transformer Engine takes only the optimizer from it, and so can train.
        """
        flags = [*flags, "--transformer-impl", "transformer_engine" if (layers or self.spec) == "te" else "local"]
        job = {"world": world, "flags": flags, "actions": actions, "result": self._result}
        self.ask(job, patience=None)  # a real model trains for long
        return json.loads(self._result.read_text())
