"""A format is one record and a quantisation one class, and the shared code names neither."""

import dataclasses
import json
import pathlib
import re

import pytest
import torch
from safetensors.torch import save_file

import reshard
from reshard.checkpoint.describe import describe
from reshard.checkpoint.side_files import SideFiles
from reshard.containers.sharded import Sharded, ShardRun
from reshard.containers.state_dict import file_arrays
from reshard.encodings import registry
from reshard.encodings.base import Component, Encoding
from reshard.families.registry import BUILT_IN, MULTIMODAL
from reshard.formats.format import Format
from reshard.formats.hf.read import index
from reshard.formats.registry import FORMATS
from reshard.ops.base import Op, floats, rounded
from reshard.pieces import Box
from tests.support import tiny, weights


def named_in(text):
    words = {word for name, format in FORMATS.items() for word in (name, format.title, *format.aliases)}
    words |= {word for kind in registry.ENCODINGS for word in (kind.name, kind.title, kind.__name__)}
    words |= {*(family.model_type for family in BUILT_IN), *MULTIMODAL, "lora", "peft"}
    imports = r"reshard\.(?:formats\.\w+\.|families|blocks)"
    return re.findall(rf"(?<![a-z])(?:{'|'.join(map(re.escape, words))})(?![a-z])|{imports}", text, re.IGNORECASE)


@pytest.mark.parametrize("folder", ["planner", "run"])
def test_shared_code_names_no_format_family_or_encoding(folder):
    paths = sorted((pathlib.Path(reshard.__file__).parent / folder).rglob("*.py"))
    assert paths and {path.name: words for path in paths if (words := named_in(path.read_text()))} == {}


@pytest.mark.parametrize(
    "line", ['to == "megatron"', "isinstance(kind, BlockFp8)", "QWEN3_MOE", "from reshard.formats.adapters.x import y"]
)
def test_a_planted_name_is_noticed(line):
    assert named_in(line)


def read_halves(store, files, reading):
    shapes, arrays = json.loads(store.get("shapes.json")), {}
    first, second = (file_arrays(store, path, files[path]) for path in ("0.safetensors", "1.safetensors"))
    for key, blob in first.items():
        runs = [ShardRun(0, blob.shape[0], blob), ShardRun(blob.shape[0], second[key].shape[0], second[key])]
        arrays[key] = Sharded(blob.dtype, tuple(shapes[key]), runs)
    model = describe(SideFiles.among(store, files).only(["config.json"]), reading.like)
    return dataclasses.replace(index(model, arrays, reading, store), format="halves", files=files)


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_read_only_format_is_one_record(family, tmp_path, monkeypatch):
    halves = Format("halves", "Halves", lambda files: "shapes.json" in files, read_halves)
    monkeypatch.setitem(FORMATS, halves.name, halves)
    run = tiny.save(tmp_path / "run", family)
    whole = {key: value.clone() for key, value in weights.load(run).items()}
    (run / "model.safetensors").unlink()
    (run / "shapes.json").write_text(json.dumps({key: value.shape for key, value in whole.items()}))
    for rank in (0, 1):  # cut inside a row
        held = {key: value.flatten().tensor_split([value.numel() // 2 + 1])[rank] for key, value in whole.items()}
        save_file(held, run / f"{rank}.safetensors")
    assert reshard.inspect(run).format == "halves"
    reshard.convert(run, tmp_path / "out", "hf")
    weights.assert_same(tmp_path / "out", whole)
    assert reshard.verify(tmp_path / "out", run).ok
    save_file({key: value[:-1] for key, value in held.items()}, run / "1.safetensors")
    with pytest.raises(reshard.InputError, match="is incomplete"):
        reshard.inspect(run)


@dataclasses.dataclass(frozen=True)
class TwoScales(Encoding):
    """One scale for each row, and one for the tensor."""

    name = title = "two_scales"
    components = (
        Component("", str, ("fp8",)),
        Component("#rows", "{}_scale".format, ("bf16",)),
        Component("#tensor", "{}_scale_2".format, ("fp32",)),
    )

    def shapes(self, shape):
        return [shape, (shape[0], 1), ()]

    def decode(self, stored, dtype):
        return Product(tuple(stored), dtype or "bf16")


@dataclasses.dataclass(frozen=True)
class Product(Op):
    factors: tuple
    dtype: str

    def needs(self, box):
        boxes = box, Box(box.top, box.bottom, 0, 1), Box.whole(1, 1)
        return [(factor.ref, needed) for factor, needed in zip(self.factors, boxes, strict=True)]

    def apply(self, box, fetch):
        codes, rows, tensor = (floats(op, at, fetch) for op, (_, at) in zip(self.factors, self.needs(box), strict=True))
        return rounded(codes * rows * tensor, self)


def test_a_quantisation_is_one_class(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "QUANTISATIONS", (*registry.QUANTISATIONS, TwoScales))
    source = tiny.save(tmp_path / "hf", "llama")
    stored = {key: value.clone() for key, value in weights.load(source).items()}
    plain = dict(stored)
    for key in [key for key in plain if "_proj" in key]:
        codes, rows = torch.randn(plain[key].shape).to(torch.float8_e4m3fn), torch.rand(len(plain[key]), 1).bfloat16()
        stored |= {key: codes, f"{key}_scale": rows, f"{key}_scale_2": torch.tensor(0.3)}
        plain[key] = (codes.float() * rows.float() * torch.tensor(0.3)).bfloat16()
    weights.save(source, stored)
    weights.edit_config(source, quantization_config={"quant_method": TwoScales.name})
    reshard.convert(source, tmp_path / "mcore", "megatron", tp=2)
    for start, dtype, wanted in (
        (tmp_path / "mcore", "keep", plain),
        (source, "keep", stored),
        (source, "bf16", plain),
    ):
        reshard.convert(start, tmp_path / "out", "hf", dtype=dtype, overwrite=True)
        weights.assert_same(tmp_path / "out", wanted)
    assert reshard.verify(source, tmp_path / "mcore").ok
