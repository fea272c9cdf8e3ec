"""Try --family auto on every causal language model of the installed transformers, tiny and with random weights.

Megatron-LM then starts from each that converts, with the flags of `reshard args`, and must give transformers' logits.

Usage: python -m tests.long.every_type [MODEL_TYPE ...]
"""

import collections
import contextlib
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import reshard
from reshard.api import _forward
from reshard.families.registry import BUILT_IN, MULTIMODAL
from tests.forward.installs import group_with, overlay
from tests.oracle import reference
from tests.oracle.judge import TOLERANCE, Judge
from tests.support import any_type

WRONG = "WRONG"
KNOWN = {*MULTIMODAL, *(family.model_type for family in BUILT_IN)}
# The words of a refusal, and its kind.
REFUSALS = {
    "No family accounts": "no family has its tensors",
    "cannot exercise": "a setting that the check cannot exercise",
    "cannot be accepted": "a setting that Megatron computes differently",
    "plain language models": "no plain language model",
}


def outcome(model_type, folder, judge):
    """What becomes of a type, and the details."""
    if model_type in KNOWN:
        return "has its own family", ""
    try:
        model = saved(model_type, folder / "hf")
    except Exception as error:  # each class refuses in its own way
        return "not tried: transformers builds it neither tiny nor from its defaults", repr(error)
    try:
        reshard.plan(folder / "hf", "megatron", family="auto", executor="local")
        if model is None:
            return "not tried: it fits, and no tiny model was built", ""
        done = reshard.convert(folder / "hf", folder / "out", "megatron", family="auto", executor="local")
    except reshard.MismatchError as error:
        return "failed the forward check", error.result.verify["first_mismatch"]["message"]
    except reshard.ReshardError as error:
        kind = next((kind for words, kind in REFUSALS.items() if words in str(error)), "another cause")
        return f"refused: {kind}", str(error)
    return judged(model, done.family, folder, judge)


def saved(model_type, folder):
    """The tiny model. Where the usual sizes do not make one, only headers are saved, which are enough for a plan."""
    with contextlib.suppress(Exception):
        model = any_type.build(model_type)
        model.save_pretrained(folder)
        return model
    any_type.save_hollow(folder, model_type)
    return None


def judged(model, family, folder, judge):
    with torch.no_grad():
        expected = {"logits": model(reference.IDS, use_cache=False).logits}
    original = reference.Reference(folder / "hf", model.config, expected)
    difference = judge.start(reshard.args(folder / "out").flags, original, {})
    reshard.convert(folder / "out", folder / "back", "hf", executor="local")
    reference.assert_same_bits(folder / "back", folder / "hf")
    return "converts" if difference < TOLERANCE else WRONG, f"as {family}, logits within {difference:.1g}"


def main(model_types):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    by_outcome = collections.defaultdict(list)
    with (
        tempfile.TemporaryDirectory() as scratch,
        group_with(overlay("megatron-newest")) as ranks,
        mock.patch.object(_forward, "LocalGroup", lambda device: contextlib.nullcontext(ranks)),
        Judge("starting", ["transformer-engine", "megatron-newest"], Path(scratch, "log")) as judge,
    ):
        for model_type in model_types:
            with tempfile.TemporaryDirectory(dir=scratch) as folder:
                try:
                    kind, details = outcome(model_type, Path(folder), judge)
                except Exception as error:  # one type's must not hide the others'
                    kind = WRONG
                    details = repr(error)
            by_outcome[kind].append(model_type)
            print(f"{model_type}: {kind}. {' '.join(details.split())[:300]}", flush=True)
    for kind, names in sorted(by_outcome.items()):
        print(f"{len(names):4} {kind}: {' '.join(names)}")
    return int(WRONG in by_outcome)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)))
