"""A real Megatron in a process of its own, which runs many jobs for the price of one import."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.offline import ROOT


class RefusedError(AssertionError):
    """A rank failed: Megatron could not load, run or save the checkpoint."""


class MegatronProcess:
    """`worker` names the module of ranks/ that each rank runs, and `overlays` the folders of .tools/ that it sees."""

    def __init__(self, worker, overlays, log):
        folders = [ROOT / ".tools" / name for name in overlays]
        for folder in folders:
            if not (folder / ".installed").exists():
                stop = pytest.fail if os.environ.get("CI") else pytest.skip
                stop(f"No {folder.name}: run scripts/install-oracles.")
        settings = {
            "PYTHONPATH": os.pathsep.join(map(str, [*folders, ROOT])),
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            "CUDA_VISIBLE_DEVICES": "",
        }
        self.log = log
        with open(log, "w") as output:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "tests.oracle.ranks.server", worker],
                env=os.environ | settings,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.communicate()

    def ask(self, job, patience=600):
        """Run the job on job["world"] ranks. They are given up when none has ended for `patience` seconds."""
        print(json.dumps(job | {"patience": patience}, default=str), file=self._server.stdin, flush=True)
        reply = self._server.stdout.readline()
        assert reply, f"Megatron died:\n{self.log.read_text()[-4000:]}"
        if error := json.loads(reply):
            raise RefusedError(error)
