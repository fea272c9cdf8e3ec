"""The forward check on a trained MoE: a clean conversion, and one with two rarely used experts swapped.

Usage: python -m tests.long.forward_granite SCRATCH_FOLDER     (needs 8 GB there, and scripts/install-oracles)
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from huggingface_hub import snapshot_download

import reshard
from benchmarks.forward_measure import forward_check, show, watched
from benchmarks.harness import NEWEST_MEGATRON
from reshard.api._sides import side_of
from reshard.forward.rank.prompts import make_prompt
from reshard.sources.open import SourceSpec

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
LAYER = 12
LAYOUT = {"tp": 2, "pp": 2, "ep": 2}


def rarest_experts(source: Path) -> list[int]:
    """The two experts of the layer that the built-in prompt uses least."""
    ids = make_prompt([side_of(SourceSpec(source).open())], None).ids
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    chosen = []
    model.model.layers[LAYER].block_sparse_moe.router.register_forward_hook(lambda *hooked: chosen.append(hooked[2][2]))
    with torch.no_grad():
        model(torch.tensor([ids]))
    visits = np.bincount(chosen[0].flatten(), minlength=model.config.num_local_experts)
    rarest = sorted(int(expert) for expert in np.argsort(visits)[:2])
    print(f"Swapping experts {rarest} of layer {LAYER}, which get {visits[rarest]} of {len(ids)} tokens")
    return rarest


def swap(folder: Path, first: int, second: int) -> None:
    for path in folder.glob("*.safetensors"):
        data = np.memmap(path, np.uint8, "r+")
        start = 8 + int.from_bytes(data[:8], "little")
        for name, entry in json.loads(bytes(data[8:start])).items():
            if f".layers.{LAYER}." in name and name.endswith("put_linear.weight"):
                experts = data[start:][slice(*entry["data_offsets"])].reshape(entry["shape"][0], -1)
                experts[[first, second]] = experts[[second, first]]
        data.flush()


def checked(source: Path, target: Path, dtype: str) -> dict:
    run = watched(forward_check(source, target, "--verify-dtype", dtype), PYTHONPATH=str(NEWEST_MEGATRON))
    show(run)
    return run["printed"]["forward"]


def main(scratch: Path) -> None:
    source = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.txt", "*.safetensors"]))
    reshard.convert(source, scratch / "clean", to="megatron", verify="none", **LAYOUT)
    for dtype in ("fp32", "bf16"):
        print(f"Clean, {dtype}:")
        result = checked(source, scratch / "clean", dtype)
        assert result["ok"] and result["experts"]["exercised"] == 768
    shutil.rmtree(scratch / "clean")
    experts = rarest_experts(source)
    swap(shutil.copytree(source, scratch / "wrong"), *experts)
    reshard.convert(scratch / "wrong", scratch / "swapped", to="megatron", verify="none", **LAYOUT)
    print("Swapped, bf16:")
    result = checked(source, scratch / "swapped", "bf16")
    assert (result["first_mismatch"]["layer"], result["first_mismatch"]["expert"]) == (LAYER, experts[0])


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        main(Path(folder))
