"""Ask the newest Megatron-LM, in a process of its own, to train, save and resume."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[4]


class Trainer:
    def __init__(self, spec, folder):
        self.spec, overlays = spec, ["megatron-newest", *["transformer-engine"] * (spec == "te")]
        folders = [ROOT / ".tools" / name for name in overlays]
        if absent := [path.name for path in folders if not (path / ".installed").exists()]:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No {absent[0]}: run scripts/install-oracles.")
        self._log, self._result = folder / "log", folder / "result.json"
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, [*folders, ROOT])),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "CUDA_VISIBLE_DEVICES": "",
        }
        with open(self._log, "w") as log:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "tests.formats.megatron.optimizer.server"],
                env=os.environ | settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.communicate()

    def run(self, world, flags, *actions):
        """What the last rank saw. ranks.run lists the actions."""
        flags = [*flags, "--transformer-impl", "transformer_engine" if self.spec == "te" else "local"]
        job = {"world": world, "flags": flags, "actions": actions, "result": self._result}
        print(json.dumps(job, default=str), file=self._server.stdin, flush=True)
        reply = self._server.stdout.readline()
        assert reply, f"Megatron-LM died:\n{self._log.read_text()[-4000:]}"
        assert json.loads(reply) is None, json.loads(reply)
        return json.loads(self._result.read_text())
