"""Quantised sources and cast targets pass, and a fault in them still shows."""

import json
import shutil

import pytest
import torch

from reshard.errors import InputError
from tests.forward import faults
from tests.forward.helpers import convert, edit, located, open_side
from tests.support import tiny

pytestmark = pytest.mark.slow
BLOCK = 16  # no side of the tiny model is a multiple of it


def configure(folder, quantization):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder


def to_fp8(tensors):
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if "_proj" in name and name.endswith(".weight")]:
        rows, columns = tensors[name].shape
        scales = 0.002 + 0.004 * torch.rand(-(-rows // BLOCK), -(-columns // BLOCK), generator=generator)
        spread = torch.kron(scales, torch.ones(BLOCK, BLOCK))[:rows, :columns]
        tensors[name] = (tensors[name] / spread).clamp(-448, 448).to(torch.float8_e4m3fn)
        tensors[f"{name}_scale_inv"] = scales


def to_mxfp4(tensors):
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        shape = (experts, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator, dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, shape, generator=generator, dtype=torch.uint8)


def fp8_model(folder):
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "weight_block_size": [BLOCK, BLOCK],
        "activation_scheme": "dynamic",
    }
    return configure(edit(tiny.save(folder, "deepseek_v3"), to_fp8), settings)


def mxfp4_model(folder):
    model = tiny.save(folder, "gpt_oss", hidden_size=64, intermediate_size=96)
    return configure(edit(model, to_mxfp4), {"quant_method": "mxfp4"})


@pytest.mark.parametrize(
    ("make", "scale", "where"),
    [
        (
            fp8_model,
            lambda t: t["model.layers.1.mlp.experts.5.down_proj.weight_scale_inv"].mul_(1.03),
            (1, "expert", 5),
        ),
        (mxfp4_model, lambda t: t["model.layers.1.mlp.experts.down_proj_scales"][2, :, 1].add_(1), (1, "expert", 2)),
    ],
)
def test_a_dequantised_target(make, scale, where, run, tmp_path):
    source = make(tmp_path / "hf")
    target = convert(source, tmp_path / "out", ep=2)
    assert located(run(source, target)) is None
    assert located(run(source, target, "bf16")) is None
    assert located(run(edit(source, scale), target)) == where


def test_fp8_without_its_scales_is_refused(run, tmp_path):
    side = open_side(fp8_model(tmp_path / "hf"))
    edit(tmp_path / "hf", lambda tensors: tensors.pop("model.layers.0.mlp.up_proj.weight_scale_inv"))
    with pytest.raises(InputError, match=r"up_proj\.weight_scale_inv"):
        run(side, side)


@pytest.mark.parametrize(
    ("dtype", "to", "fault"),
    [
        ("bf16", "megatron", faults.three_percent_too_large),
        ("fp16", "megatron-legacy", faults.three_percent_too_large),
        ("fp8", "hf", faults.swapped_experts),
    ],
)
def test_a_cast_target(dtype, to, fault, run, tmp_path):
    model = tiny.build("deepseek_v3")
    with torch.no_grad():
        for weight in model.parameters():
            weight.mul_(1 + 0.01 * torch.randn_like(weight))  # so that a cast has something to lose
        model.save_pretrained(tmp_path / "hf")
        where = fault(model)
    model.save_pretrained(tmp_path / "wrong")
    result = run(tmp_path / "hf", convert(tmp_path / "hf", tmp_path / "out", to, dtype=dtype))
    assert located(result) is None
    assert all(row["noise"] > 1e-5 for row in result["modules"] if row["module"] == "attention")
    wrong = convert(tmp_path / "wrong", tmp_path / "bad", to, dtype=dtype)
    assert located(run(tmp_path / "hf", wrong)) == (1, *where)


def test_a_reference_that_overflows_the_targets_type_excuses_nothing(run, tmp_path):
    name = "model.layers.1.mlp.down_proj.weight"
    source = edit(tiny.save(tmp_path / "hf", "llama"), lambda tensors: tensors[name][0].fill_(1e5))

    def saturate(tensors):
        tensors.update({key: value.clamp(max=6e4).half() for key, value in tensors.items()})

    clamped = edit(shutil.copytree(source, tmp_path / "half"), saturate)
    assert located(run(source, clamped)) == (1, "mlp", None)
