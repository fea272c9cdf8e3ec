"""The judges. Each loads a Hugging Face folder strictly, and compares its logits with transformers' on another."""

import math
import re
import traceback
from pathlib import Path

import torch

from reshard import engines
from tests.engines import reference
from tests.engines.process import EngineProcess
from tests.engines.verdict import Verdict
from tests.support import weights

# A right model gives about 1e-6 in fp32.
TOLERANCES = {"float32": 1e-3, "float16": 4e-2, "bfloat16": 4e-2}
LORA_OPTIONS = {"enable_lora": True, "max_lora_rank": 16}
_TOWER = re.compile(r"(^|\.)(visual|vision_\w+|multi_modal_projector|mm_projector|patch_merge_mlp|embed_vision|mlp1)\.")
_MTP = re.compile(r"(^|\.)mtp\.")
_LAYER = re.compile(r"layers\.(\d+)\.")


def _is_mtp(key: str, text: dict) -> bool:
    if _MTP.search(key):
        return True
    layer = _LAYER.search(key)
    if not layer or not text.get("num_nextn_predict_layers"):
        return False
    return int(layer[1]) >= text.get("num_hidden_layers", math.inf)  # Nemotron-H lists its layers


def has_mtp(folder: Path) -> bool:
    config = reference.read_config(folder)
    text = config.get("text_config", config)
    return any(_is_mtp(key, text) for key in weights.load(folder))


def _served(keys: list[str], folder: Path) -> tuple[str, ...]:
    """Leave out what an engine that serves text without speculation skips: towers, MTP layers and a tied head."""
    config = reference.read_config(folder)
    text = config.get("text_config", config)
    if text.get("tie_word_embeddings", config.get("tie_word_embeddings")):
        keys = [key for key in keys if not key.endswith("lm_head.weight")]
    return tuple(key for key in keys if not _TOWER.search(key) and not _is_mtp(key, text))


def _verdict(answer: dict, unread: tuple[str, ...], error: float | None = None, tolerance: float = 0.0) -> Verdict:
    return Verdict(
        loaded=answer["loaded"],
        model=answer["model"],
        unread=unread,
        unfilled=tuple(answer["unfilled"]),
        error=error,
        tolerance=tolerance,
        failure=answer["failure"],
        trace=answer["trace"],
    )


class EngineError(Exception):
    """The engine did not start, or a script failed. Its log has what the workers said."""


class Engine:
    """vLLM or SGLang. `name` is its value of --loader."""

    def __init__(self, name: str, process: EngineProcess) -> None:
        self.name = name
        self._process = process

    def load(self, folder: Path, **options: object) -> Verdict:
        answer = self._process.run("serve", folder=folder, prompt=None, options=options)
        return _verdict(answer, _served(answer["unread"], folder))

    def judge(
        self,
        folder: Path,
        against: Path | torch.Tensor | None = None,
        lora: Path | None = None,
        tolerance: float | None = None,
        **options: object,
    ) -> Verdict:
        """`against` is a folder, by default this one, or the logits that are right for `reference.PROMPT`."""
        adapter = {}
        if lora:
            adapter = {"lora": lora}
            options = LORA_OPTIONS | options
        answer = self._process.run("serve", folder=folder, prompt=reference.PROMPT, options=options, **adapter)
        unread = _served(answer["unread"], folder)
        if answer["logits"] is None:
            return _verdict(answer, unread)
        error = reference.error(torch.tensor(answer["logits"]), _wanted(against, folder))
        return _verdict(answer, unread, error, tolerance or TOLERANCES[options.get("dtype", "float32")])

    def session(self, folder: Path, steps: list[list], environment: dict | None = None, **options: object) -> list:
        """The result of each step, after a start that must succeed. See inside/vllm/sessions.py."""
        return self.steps_of("session", folder=folder, options=options, steps=steps, environment=environment or {})

    def steps_of(self, job: str, **arguments: object) -> list:
        """The results of a job that must not fail."""
        answer = self._process.run(job, **arguments)
        if answer["failure"]:
            raise EngineError(f"{answer['failure']}\n{answer['trace']}")
        return answer["steps"]

    def load_parts(self, folder: Path, **options: object) -> Verdict:
        """Every key must be read, by the model with its tower or by the MTP draft model."""
        answer = self._process.run("load_parts", folder=folder, mtp=has_mtp(folder), options=options)
        return _verdict(answer, tuple(answer["unread"]))

    def draft_error(self, folder: Path, recorded: dict[str, torch.Tensor]) -> float:
        """How far the draft model's outputs are from those that Megatron's MTP layer gave for the same rows."""
        rows = {name: tensor.tolist() for name, tensor in recorded.items()}
        answer = self._process.run("load_parts", folder=folder, mtp=True, options={}, rows=rows)
        assert not answer["failure"], answer["trace"]
        return max(reference.error(torch.tensor(found), recorded[name]) for name, found in answer["drafted"].items())


class Transformers:
    """transformers, in this process, with the methods of an Engine."""

    name = engines.TRANSFORMERS

    def load(self, folder: Path) -> Verdict:
        return _verdict(*self._load(folder)[1:])

    def judge(
        self, folder: Path, against: Path | torch.Tensor | None = None, tolerance: float | None = None
    ) -> Verdict:
        model, answer, unread = self._load(folder)
        if model is None:
            return _verdict(answer, unread)
        dtype = "float32"
        try:
            if reference.read_config(folder).get("quantization_config", {}).get("quant_method") == "compressed-tensors":
                reference.decompress(model)
                dtype = "bfloat16"
            torch.nn.Module.float(model)  # decoded weights are bf16, and transformers refuses to cast a quantised model
            logits = reference.forward(model)
        except Exception as failure:  # transformers needs no stand-in, so the fault is the checkpoint's
            return _verdict(answer | _described(failure) | {"loaded": False}, unread)
        error = reference.error(logits, _wanted(against, folder))
        return _verdict(answer, unread, error, tolerance or TOLERANCES[dtype])

    def _load(self, folder: Path) -> tuple[torch.nn.Module | None, dict, tuple[str, ...]]:
        answer = {"loaded": False, "model": "", "unfilled": [], "failure": "", "trace": ""}
        try:
            model, report = reference.load(folder)
        except Exception as failure:
            return None, answer | _described(failure), ()
        answer.update(loaded=True, model=type(model).__name__, unfilled=sorted(report["missing_keys"]))
        return model, answer, _served(sorted(report["unexpected_keys"]), folder)


def _described(failure: Exception) -> dict:
    return {"failure": f"{type(failure).__name__}: {failure}"[:600], "trace": traceback.format_exc()}


def _wanted(against: Path | torch.Tensor | None, folder: Path) -> torch.Tensor:
    if isinstance(against, torch.Tensor):
        return against
    return reference.logits(against or folder)
