"""A program written against the release keeps working."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.released import cases, surface
from tests.support import weights

RELEASED = cases.recorded("surface")


def test_flags_signatures_and_results_are_kept():
    now = surface.declared()
    assert surface.lost(RELEASED["declared"], now) == []
    for name, then in RELEASED["declared"]["signatures"].items():
        assert not [new for new, kind in now["signatures"][name].items() if new not in then and "required" in kind]


@pytest.mark.parametrize("kind", ["bytes", pytest.param("forward", marks=pytest.mark.slow)])
def test_json_keys_and_exit_statuses_are_kept(kind, tmp_path):
    assert surface.lost(RELEASED[kind], surface.printed(tmp_path, kind == "forward")) == []


def test_a_removed_flag_and_a_changed_default_are_noticed():
    now = surface.declared()
    del now["flags"]["convert"]["--tp"]
    now["signatures"]["convert"]["verify"] = "keyword: 'none'"
    assert len(surface.lost(RELEASED["declared"], now)) == 2


def test_the_released_plug_in_family_writes_the_weights_of_its_twin(tmp_path):
    shutil.copy(cases.HERE / "acme_family.py", tmp_path)
    (info := tmp_path / "acme_family-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme-family\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[reshard.families]\nacme_moe = acme_family:ACME_MOE\n")
    acme = cases.seeded("qwen3_moe", tmp_path / "acme")
    renamed = {
        key.replace(".mlp.gate.", ".moe.router.").replace(".mlp.experts.", ".moe.mlps."): value
        for key, value in weights.load(acme).items()
    }
    weights.save(acme, renamed)
    weights.edit_config(acme, model_type="acme_moe", num_local_experts=..., n_experts=4)
    twin = next(case for case in cases.recorded("hashes")["qwen3_moe"] if case["options"]["to"] == "megatron")
    flags = [f"--{name}={value}" for name, value in twin["options"].items()]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])}
    subprocess.run([sys.executable, "-m", "reshard", "convert", acme, tmp_path / "out", *flags], env=environment)
    wanted = {path: value for path, value in twin["files"].items() if path.endswith(".distcp")}
    assert wanted and wanted.items() <= cases.hashes(tmp_path / "out").items()
