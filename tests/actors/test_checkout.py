"""A checkout runs its own actors as the manual starts it, beside a user's actors.py and another reshard."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import plain_model
from tests.support.offline import ROOT
from tests.support.ray_cluster import grow, ray_cluster
from tests.support.servers import free_port

pytestmark = pytest.mark.slow
WRONG = "raise RuntimeError(f'{__file__} was imported')\n"
START_A_VERIFIER = """
from reshard_actors.verifiers import ray_group

with ray_group(print) as ranks:
    ranks.start(1, gpus=0)
    ranks.meeting_point()
"""
CONVERT = """
import os, sys
import ray, reshard

if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ:  # a program that is not submitted names the folders itself
    ray.init(runtime_env={"env_vars": {"PYTHONPATH": os.environ["PYTHONPATH"]}})
reshard.convert(*sys.argv[1:], to="megatron", executor="ray")
"""


@pytest.fixture(scope="module")
def dashboard(tmp_path_factory):
    """Of a cluster whose nodes, like the drivers here, have modules on PYTHONPATH that must not be imported."""
    others, port = tmp_path_factory.mktemp("others"), free_port()
    for name in ("actors", "reshard", "reshard_actors"):
        (others / f"{name}.py").write_text(WRONG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", str(others))
        patch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
        with ray_cluster(dashboard_port=port) as running:
            grow(running)
            yield f"http://127.0.0.1:{port}"


@pytest.mark.parametrize(("how", "actor"), [("plain", "mover"), ("submitted", "mover"), ("submitted", "verifiers")])
@pytest.mark.sample("submitted-verifiers")
def test_the_workers_run_the_checkouts_copy(how, actor, dashboard, tmp_path):
    checkout, importers = tmp_path / "checkout", tmp_path / "importers"
    for folder in ("reshard", "actors"):
        shutil.copytree(ROOT / folder, checkout / folder, ignore=shutil.ignore_patterns("__pycache__"))
    (checkout / "actors.py").write_text(WRONG)
    (checkout / "start.py").write_text(START_A_VERIFIER)
    with (checkout / f"actors/reshard_actors/{actor}.py").open("a") as module:
        module.write(f"import sys\nwith open({str(importers)!r}, 'a') as file: print(sys.argv[0], file=file)\n")
    model = plain_model.save(tmp_path / "model", ffn=256, layers=1)
    command = ["python", *(["-c", CONVERT, model, tmp_path / "out"] if actor == "mover" else ["start.py"])]
    if how == "submitted":
        runtime = yaml.safe_load((ROOT / "deploy/runtime-env.yaml").read_text())
        del runtime["pip"]  # there is no package index here
        submit = ["ray", "job", "submit", "--address", dashboard, "--working-dir", "."]
        submit += ["--runtime-env-json", json.dumps(runtime)]
        command = [*submit, "--", *command]
    else:
        command = ["env", f"PYTHONPATH={checkout}{os.pathsep}{checkout / 'actors'}", *command]
    done = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "default_worker.py" in importers.read_text()
