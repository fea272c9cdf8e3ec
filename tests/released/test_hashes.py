"""The same command writes the bytes that it wrote in the release."""

import pytest

from reshard.families.registry import BUILT_IN, MULTIMODAL
from tests.released import cases

HASHES = cases.recorded("hashes")


@pytest.mark.parametrize("source", HASHES)
def test_every_output_file_has_its_released_hash(source, tmp_path):
    root = cases.prepare(source, tmp_path)
    for number, case in enumerate(HASHES[source]):
        assert cases.convert(case["options"], root, tmp_path / f"out{number}") == case["files"], case["options"]


def test_one_changed_bit_changes_a_hash(tmp_path):
    root, case = cases.prepare("llama", tmp_path), HASHES["llama"][1]
    data = bytearray((root / "model.safetensors").read_bytes())
    data[-2] ^= 1
    (root / "model.safetensors").write_bytes(data)
    assert cases.convert(case["options"], root, tmp_path / "out") != case["files"]


def test_every_family_has_hashes():
    seeded = {model["config"]["model_type"] for name, model in cases.recorded("models").items() if HASHES[name]}
    seeded |= {name.partition("_")[2] for name in HASHES if name.startswith("frontier/")}
    seeded |= {"qwen3_5_text"}  # qwen3_5 without its tower, which test_text_alone.py judges
    assert seeded >= {*MULTIMODAL, *(family.model_type for family in BUILT_IN)}
