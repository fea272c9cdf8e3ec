"""Ask a real Megatron, in a process of its own, to load a checkpoint and run it."""

import json
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

from tests.oracle import megatron_config
from tests.oracle.reference import IDS

ROOT = Path(__file__).parents[2]
TOLERANCE = 1e-4


def as_version_0_16(model, to):
    """The options of a conversion for megatron-core 0.16, where the defaults are for the newest."""
    options = {}
    if getattr(model.config, "q_lora_rank", 0) is None:
        options["accept"] = "q_lora_rank"
    if "mtp0" in model.expected and to == "megatron-legacy":
        options["mtp_module"] = "transformer_layer"
    return options


class RefusedError(AssertionError):
    """Megatron could not load or run the checkpoint."""


class Judge:
    def __init__(self, worker, overlays, log):
        folders = [ROOT / ".tools" / name for name in overlays]
        if absent := [folder.name for folder in folders if not (folder / ".installed").exists()]:
            (pytest.fail if os.environ.get("CI") else pytest.skip)(f"No {absent[0]}: run scripts/install-oracles.")
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        path = os.pathsep.join(map(str, [*folders, ROOT]))
        self.log = log
        with open(log, "w") as output:
            self._server = subprocess.Popen(
                [sys.executable, "-m", "tests.oracle.ranks.server", worker],
                env={**os.environ, "PYTHONPATH": path, "GLOO_SOCKET_IFNAME": loopback, "CUDA_VISIBLE_DEVICES": ""},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=output,
                text=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.stdin.close()
        self._server.wait()
        self._server.stdout.close()

    def load(self, checkpoint, model, layout, spec, config=None, save=(), strictness="assume_ok_unexpected"):
        """The largest difference from transformers, after megatron-core's strict load."""
        fields = megatron_config.transformer_config(model.config) | megatron_config.parallel_config(**layout)
        fields["transformer_impl"] = "transformer_engine" if spec == "te" else "local"
        options = megatron_config.model_options(model.config, layout.get("tp", 1))
        job = {"checkpoint": str(checkpoint), "spec": spec, "strictness": strictness, "save": save, "model": options}
        return self._run(job | {"config": fields | (config or {})}, model, layout)

    def start(self, flags, model, layout, save=None):
        """The same, after Megatron-LM has started from this command line."""
        return self._run({"flags": flags, "save": save or {}}, model, layout)

    def ask(self, job):
        print(json.dumps(job, default=str), file=self._server.stdin, flush=True)
        reply = self._server.stdout.readline()
        assert reply, f"The oracle died:\n{self.log.read_text()[-4000:]}"
        if error := json.loads(reply):
            raise RefusedError(error)

    def _run(self, job, model, layout):
        tp = layout.get("tp", 1)
        job |= {
            "world": layout.get("pp", 1) * math.lcm(tp, layout.get("ep", 1) * layout.get("etp", tp)),
            "ids": IDS.tolist(),
        }
        with tempfile.TemporaryDirectory() as folder:
            self.ask(job | {"results": folder})
            results = [torch.load(file) for file in Path(folder).iterdir()]
        assert len(results) == job["world"] // layout.get("pp", 1), "every rank of the last stage gives a result"
        differences = [
            (result[name][..., : wanted.shape[-1]] - wanted).abs().max()
            for result in results
            for name, wanted in model.expected.items()
        ]
        return torch.stack(differences).max().nan_to_num(math.inf).item()
