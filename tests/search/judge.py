"""One draw: Megatron saves, reshard converts, and Megatron loads that strictly at the other layout.

It must then save the tensors that it saved at first, and with the local spec give the same logits.
"""

import re

import torch

from reshard.containers import dcp
from reshard.containers.unpickle import fields
from reshard.formats.megatron.torch_dist.read import common_state
from reshard.forward.driver.check import check
from reshard.storage import open_store
from tests.formats.megatron.optimizer import saved
from tests.forward.helpers import open_side
from tests.search import draws

IDS = torch.randint(100, (2, 16), generator=torch.Generator().manual_seed(0)).tolist()
# What a conversion may change in the arguments.
LAYOUT = re.compile(
    r"parallel|pipeline|world_size|rank$|ckpt|^(load|save)$|^no_save_|padded_vocab_size|hybrid_layer_pattern|grouped_gemm"
)


class IllegalError(Exception):
    """Megatron does not build, run or save this draw in the first place."""


def judge(draw, megatron, folder):
    """`megatron(draw, layout, source, outputs)` builds or loads the model, and writes the outputs."""
    first, second = ({name: folder / f"{name} {n}" for name in ("named", "logits")} for n in (1, 2))
    _from_scratch(megatron, draw, draw.before, first | {draw.saved_as: folder / "saved"})
    options = {"layer_spec": draw.spec, "optimizer": "keep" if draw.optimizer else "drop", **draw.after}
    options["experts"] = (
        "grouped" if draw.args.get("moe_grouped_gemm") or "hybrid_layer_pattern" in draw.args else "sequential"
    )
    if draws.FORMATS[draw.converted_to] == "megatron-legacy":
        options["mtp_module"] = megatron.mtp_module
    result = saved.convert(folder / "saved", folder / "out", draws.FORMATS[draw.converted_to], **options)
    assert not [warning for warning in result.warnings if "has these tensors under the same keys" in warning]
    try:
        megatron(draw, draw.after, folder / "out", second)
    except AssertionError:
        _from_scratch(megatron, draw, draw.after, {name: folder / f"{name} 3" for name in second})
        raise
    wanted, found = saved.tensors(first["named"]), saved.tensors(second["named"])
    assert wanted.keys() == found.keys()
    assert any(key.startswith(saved.STATE) for key in wanted) == draw.optimizer
    for key, tensor in wanted.items():
        rows = 100 if key.endswith(("word_embeddings.weight", "output_layer.weight")) else None
        assert torch.equal(found[key][:rows], tensor[:rows]), key
    if draw.spec == "local":
        a, b = (torch.load(next(side["logits"].iterdir()))["logits"][..., :100] for side in (first, second))
        assert (a - b).abs().max() < 1e-4 * a.abs().max()
    before, after = _args(first["named"]), _args(folder / "out")
    changed = {name: (value, after.get(name)) for name, value in before.items() if after.get(name) != value}
    if "hybrid_layer_pattern" in draw.args:  # which outranks these
        changed = {name: pair for name, pair in changed.items() if not re.search("_freq$|^mtp_|^is_hybrid", name)}
    changed = {name: pair for name, pair in changed.items() if not LAYOUT.search(name)}
    assert result.family or not changed, changed
    return result.family


def _from_scratch(megatron, draw, layout, outputs):
    try:
        megatron(draw, layout, None, outputs)
    except AssertionError as error:
        raise IllegalError(re.findall(r"\n(\w*(?:Error|Exit).*)", f"\nError: {error}")[:2][-1]) from error


def assert_forward_check_passes(group, folder):
    result = check(group, open_side(folder / "saved"), open_side(folder / "out"), "fp32", None, lambda text: None)
    assert not result["mismatches"], [found["message"] for found in result["mismatches"]]


def _args(run):
    if ranks := sorted(run.glob("*/mp_rank_*/model_optim_rng.pt")):
        args = vars(torch.load(ranks[0], weights_only=False)["args"])
    else:
        store = open_store(saved.folder(run))
        args = fields(common_state(store, store.files(), dcp.read_index(store, store.files()))["args"])
    return {name: value for name, value in args.items() if type(value) in (bool, int, float, str, list)}
