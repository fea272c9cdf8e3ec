"""Ask a real Megatron to load a checkpoint and run it."""

import math
import tempfile
from pathlib import Path

import torch

from tests.oracle import megatron_config
from tests.oracle.process import MegatronProcess
from tests.oracle.reference import IDS

TOLERANCE = 1e-4


def as_version_0_16(model, to):
    """The options of a conversion for megatron-core 0.16, where the defaults are for the newest."""
    options = {}
    if getattr(model.config, "q_lora_rank", 0) is None:
        options["accept"] = "q_lora_rank"
    if "mtp0" in model.expected and to == "megatron-legacy":
        options["mtp_module"] = "transformer_layer"
    return options


class Judge(MegatronProcess):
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
