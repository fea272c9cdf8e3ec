"""The checkpoints that Megatron Bridge and ms-swift wrote, and how to read them with torch."""

import json
import warnings

import torch
import torch.distributed.checkpoint as dcp
import transformers

import reshard
from tests.support import golden, weights

NAMES = sorted(path.name.removesuffix(".tar.xz") for path in (golden.ARCHIVES / "frontier").glob("*.tar.xz"))
BRIDGE = [name for name in NAMES if name.startswith("bridge_")]
TWINS = list({name.partition("_")[2]: name for name in reversed(NAMES)}.values())  # one of each model type
TWINS = [name for name in TWINS if "bailing" not in name]  # transformers lacks those, so test_bailing.py has them
# Saves with MTP layers, of the families whose saves in NAMES have none.
WITH_MTP = ["mtp/bridge_exaone_moe", "mtp/bridge_mimo_v2_flash", "mtp/swift_qwen4_exp", "mtp/swift_qwen4_moe"]
_AROUND_MTP = ("enorm", "hnorm", "final_layernorm")
# The differences that a conversion must accept: from a twin to Megatron, and from a peer's save to Hugging Face.
TO_MEGATRON = {
    "bridge_glm4v_moe": ["mrope_section"],
    "bridge_glm5_next": ["untrained_tensors"],
    "bridge_mimo_v2_flash": ["window"],
    "bridge_minimax_m3_vl": ["lightning"],
    "bridge_step3p7": ["swiglu_limits"],
    "mtp/bridge_mimo_v2_flash": ["window"],
}
TO_HF = {
    "bridge_glm5_next": ["lost_tensors"],
    "bridge_minimax_m3_vl": ["lightning"],
    "bridge_step3p7": ["swiglu_limits"],
}
_SIZES = {"tp": "tensor_model", "pp": "pipeline_model", "ep": "expert_model", "etp": "expert_tensor"}


def unpack(name, folder):
    return golden.unpack(name if name.startswith("mtp/") else f"frontier/{name}", folder)


def convert_accepting(source, target, to, **options):
    """For a test of where the tensors go, whatever a loader then computes."""
    accept = [row["name"] for row in reshard.plan(source, to=to, **options).differences]
    return reshard.convert(source, target, to, accept=accept, **options)


def layout(folder):
    saved = json.loads((folder / "about.json").read_text())["layout"]
    return {ours: saved[f"{theirs}_parallel_size"] for ours, theirs in _SIZES.items()}


def index(run):
    return dcp.FileSystemReader(next(run.glob("iter_*"))).read_metadata().state_dict_metadata


def tensors(run):
    entries = {key: entry for key, entry in index(run).items() if hasattr(entry, "size")}
    state = {key: torch.full(entry.size, 77, dtype=entry.properties.dtype) for key, entry in entries.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(state, checkpoint_id=next(run.glob("iter_*")), no_dist=True)
    return state


def assert_same_values(found, wanted):
    """The peers hold some tensors wider or narrower than the twin does."""
    found, wanted = (side if isinstance(side, dict) else weights.load(side) for side in (found, wanted))
    assert found.keys() == wanted.keys()
    differing = [key for key, value in wanted.items() if not torch.equal(found[key].double(), value.double())]
    assert not differing, differing


def loader(name):
    return name.removeprefix("mtp/").partition("_")[0]


def model(folder):
    """transformers' model of a Hugging Face checkpoint, in fp32."""
    config = weights.config(folder)
    if config["model_type"] in ("bailing_moe", "bailing_moe_v2"):  # transformers has Ling 2 only under another name
        same = transformers.SarvamMoEConfig(**{key: config[key] for key in config if key != "model_type"})
        return transformers.Glm4MoeForCausalLM.from_pretrained(
            folder, config=same, dtype=torch.float32, attn_implementation="eager"
        )
    towered = "vision_config" in config
    kind = transformers.AutoModelForImageTextToText if towered else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def unexpected(result, *words):
    """Bridge fixes some models' context at more than the twin's."""
    words = (*words, "to 4096, which the checkpoint was made for")
    return [warning for warning in result.warnings if not any(word in warning for word in words)]


def add_hunyuan_mtp(twin):
    """The twin has no MTP layer. This one has the last layer's tensors, shuffled, under the release's names."""

    def add(tensors):
        last = {key.replace(".2.", ".3.", 1): tensors[key] for key in tensors if key.startswith("model.layers.2.")}
        norm, square = tensors["model.norm.weight"], tensors["lm_head.weight"]
        last |= {f"model.layers.3.{name}.weight": norm.roll(n) for n, name in enumerate(_AROUND_MTP)}
        last["model.layers.3.eh_proj.weight"] = square[: 2 * len(norm)].T
        tensors |= {key: tensor.flip(0).contiguous() for key, tensor in last.items()}

    weights.edit(twin, add)
    return weights.edit_config(twin, num_nextn_predict_layers=1)
