"""Have the peers export reshard's torch_dist, and compare that with the original bit for bit.

scripts/offline python -m tests.long.peers [--jobs swift-export ...] [--models qwen3_moe ...]
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

import reshard
from benchmarks.peers.peer import ROOT
from benchmarks.peers.tokenizer import write_tokenizer
from tests.oracle import reference
from tests.support import peers

JOBS = ["swift-export", "bridge-export", "bridge-resume"]
DEEPSEEK_V3 = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}  # ms-swift drops the score bias without these
# Name: family, changes to its config, and the layout that reshard cuts for.
MODELS = {
    "llama": ("llama", {}, {"tp": 2, "pp": 2}),
    "mistral": ("mistral", {}, {}),
    "qwen2": ("qwen2", {}, {"tp": 2, "pp": 2}),
    "qwen3": ("qwen3", {}, {"pp": 2, "pipeline_layout": "Et|tL"}),
    "qwen2_moe": ("qwen2_moe", {}, {"ep": 2}),
    "qwen3_moe": ("qwen3_moe", {}, {"tp": 2, "pp": 2, "ep": 2}),
    "deepseek_v2": ("deepseek_v2", {}, {"ep": 2}),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK_V3, {"pp": 2, "ep": 2}),
    "deepseek_v3_mtp": ("deepseek_v3", DEEPSEEK_V3 | {"mtp": 1}, {"ep": 2}),
    "glm4_moe": ("glm4_moe", {"n_shared_experts": 1}, {"ep": 2}),  # as released, and as Bridge assumes
    "gpt_oss": ("gpt_oss", {}, {"ep": 2}),
}
TWINS = ("glm4_moe_lite", "hy_v3")  # of tests/golden/frontier, which lacks ms-swift's saves of them
UNSUPPORTED = {"swift": {"mistral"}, "bridge": {"qwen2_moe", "deepseek_v2"}}  # by the peer itself
# ms-swift exports the twins' MTP layer as DeepSeek-V3 has it: with two copies, and with that name for its last norm.
OWN_NAMES = {
    "model.layers.3.embed_tokens.weight": "model.embed_tokens.weight",
    "model.layers.3.shared_head.head.weight": "lm_head.weight",
    "model.layers.3.shared_head.norm.weight": "model.layers.3.final_layernorm.weight",
}
WIDENED = {"swift": ("self_attn.sinks",)}  # the peer writes these in fp32, so they are compared by value


def make(folder: Path) -> None:
    if folder.name in MODELS:
        family, changes, _ = MODELS[folder.name]
        write_tokenizer(reference.make(folder / "hf", family, **changes).path)
        return
    (peers.unpack(f"bridge_{folder.name}", folder) / "hf").rename(folder / "hf")
    if folder.name == "hy_v3":
        peers.add_hunyuan_mtp(folder / "hf")


def different(original: Path, back: Path, widened: tuple[str, ...]) -> list[str]:
    wanted = reference.stored(original)
    got = reference.stored(back)
    for theirs, ours in OWN_NAMES.items():
        if theirs in got.keys() - wanted.keys():
            wanted[theirs] = wanted[ours] if ours in got else wanted.pop(ours)
    wanted |= {name: tensor.float() for name, tensor in wanted.items() if name.endswith(widened)}
    return [
        name
        for name in sorted(wanted.keys() | got.keys())
        if name not in wanted
        or name not in got
        or wanted[name].dtype != got[name].dtype
        or not torch.equal(wanted[name].view(torch.uint8), got[name].view(torch.uint8))
    ]


def run(job: str, folders: list[Path]) -> bool:
    """Print a line of JSON for each model, and say whether all came back."""
    peer, direction = job.split("-")
    folders = [folder for folder in folders if folder.name not in UNSUPPORTED[peer]]
    if not folders:
        return True
    paths = [folder / name for folder in folders for name in ("hf", "dist", job)]
    command = [sys.executable, "-m", "benchmarks.peers.peer", peer, direction, *paths]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    if len(done.stdout.splitlines()) != len(folders):
        sys.exit(done.stderr)
    passed = True
    for folder, line in zip(folders, done.stdout.splitlines(), strict=True):
        error = json.loads(line)["error"]
        faults = [error] if error else different(folder / "hf", folder / job, WIDENED.get(peer, ()))
        print(json.dumps({"job": job, "model": folder.name, "ok": not faults, "faults": faults}), flush=True)
        passed &= not faults
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--models", nargs="+", choices=[*MODELS, *TWINS], default=[*MODELS, *TWINS])
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        folders = [Path(temporary, name) for name in options.models]
        for folder in folders:
            layout = MODELS.get(folder.name, (None, None, {"ep": 2}))[2]
            make(folder)
            reshard.convert(str(folder / "hf"), str(folder / "dist"), to="megatron", executor="local", **layout)
        passed = [run(job, folders) for job in options.jobs]
    sys.exit(not all(passed))


if __name__ == "__main__":
    main()
