"""Ask verl to train, save and resume."""

import json

from tests.oracle.process import MegatronProcess


class Verl(MegatronProcess):
    def __init__(self, folder):
        super().__init__("verl_engine", ["verl"], folder / "log")
        self._result = folder / "result.json"

    def run(self, world, model, *actions, engine=None, **settings):
        """What rank 0 saw. `model` is the Hugging Face folder that the job starts from. See ranks/verl_engine.py."""
        job = {"world": world, "model": model, "actions": actions, "result": self._result, "engine": engine or {}}
        self.ask(job | settings, patience=240)
        return json.loads(self._result.read_text())
