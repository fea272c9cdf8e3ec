"""The files that describe clusters, held against Ray's schema and against each other."""

import json
import re
import tomllib

import jsonschema
import pytest
import yaml
from packaging.requirements import Requirement
from packaging.version import Version
from ray.autoscaler._private.kuberay.autoscaling_config import _generate_available_node_types_from_ray_cr_spec
from ray.autoscaler._private.util import fillout_defaults, merge_setup_commands, validate_config
from ray.runtime_env import RuntimeEnv
from reshard_actors.cluster import LAUNCHER_CONFIG, possible_nodes

from tests.support.offline import ROOT

NEEDED = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
PINS = dict(re.findall(r"^(\S+)==(\S+)$", (ROOT / "constraints.txt").read_text(), re.MULTILINE))


def load(name):
    *_, last = yaml.safe_load_all((ROOT / name).read_text())
    return last


def validate(config):
    """What `ray up` does before it calls AWS."""
    validate_config(merge_setup_commands(fillout_defaults(config)))


def test_the_launcher_config_passes_rays_schema_and_a_typo_does_not():
    config = load("cluster.yaml")
    validate(config)
    config["available_node_types"]["mover"]["max_worker"] = 1
    with pytest.raises(jsonschema.ValidationError, match="max_worker"):
        validate(config)


def test_its_nodes_are_requests_that_ec2_understands():
    import botocore.session
    from botocore.validate import validate_parameters

    shape = botocore.session.Session().get_service_model("ec2").operation_model("RunInstances").input_shape
    types = load("cluster.yaml")["available_node_types"]
    for node in types.values():
        validate_parameters({"MinCount": 1, "MaxCount": 1, **node["node_config"]}, shape)
    assert types["head"]["resources"] == {"CPU": 0}
    assert types["mover"]["node_config"]["InstanceMarketOptions"] == {"MarketType": "spot"}
    assert types["verifier"]["min_workers"] == 0


def test_every_image_has_the_same_ray_and_python():
    text = "".join((ROOT / name).read_text() for name in ("cluster.yaml", "deploy/Dockerfile"))
    [(version, python)] = set(re.findall(r"rayproject/ray:([\d.]+)-(py\d+)", text))
    assert load("deploy/rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"] == version
    assert python == "py312"  # megatron-core 0.21 needs it
    assert "--ignore-requires-python" not in text


def test_every_node_and_image_checks_for_the_kernels_once_it_has_installed_reshard():
    config = load("cluster.yaml")
    check = config["head_setup_commands"][-1]
    assert "reshard.kernels._native" in check
    assert config["available_node_types"]["verifier"]["worker_setup_commands"][-1] == check
    _, cpu, gpu = (ROOT / "deploy/Dockerfile").read_text().split("\nFROM ")
    for stage in (cpu, gpu):
        assert stage.index("'/tmp/reshard[") < stage.index(check)
    for command in config["head_setup_commands"][:2]:  # the compiler
        assert cpu.index(command) < cpu.index("pip install")


def test_the_runtime_environment_lists_what_the_package_needs():
    environment = load("deploy/runtime-env.yaml")
    assert RuntimeEnv(**environment).pip_config()["packages"] == [name for name in NEEDED if not name.startswith("ray")]


def test_gpus_are_known_before_any_verifier_exists(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert possible_nodes() == []
    (tmp_path / LAUNCHER_CONFIG).write_text((ROOT / "cluster.yaml").read_text())
    assert sum(node.gpus for node in possible_nodes()) == 16
    job = load("deploy/rayjob.yaml")["spec"]
    monkeypatch.setenv("RESHARD_NODE_TYPES", yaml.safe_load(job["runtimeEnvYAML"])["env_vars"]["RESHARD_NODE_TYPES"])
    told = possible_nodes()
    groups = _generate_available_node_types_from_ray_cr_spec(job["rayClusterSpec"])
    monkeypatch.setenv("RESHARD_NODE_TYPES", json.dumps(groups))
    assert told == possible_nodes()
    assert [node.gpus for node in told if node.reserved] == [8, 8]


def test_the_manifest_makes_the_service_account_that_its_pods_name():
    account, job = yaml.safe_load_all((ROOT / "deploy/rayjob.yaml").read_text())
    spec = job["spec"]["rayClusterSpec"]
    named = {g["template"]["spec"]["serviceAccountName"] for g in (spec["headGroupSpec"], *spec["workerGroupSpecs"])}
    assert (account["kind"], {account["metadata"]["name"]}) == ("ServiceAccount", named)


def test_a_verifier_builds_only_reshard_as_it_starts_and_its_image_is_pinned():
    verifier = load("cluster.yaml")["available_node_types"]["verifier"]
    registry, name = verifier["docker"]["worker_image"].split("/")
    assert (name, verifier["initialization_commands"][0].split()[-1]) == ("reshard:gpu", registry)
    commands = load("cluster.yaml")["head_setup_commands"]  # scripts/check-install runs these
    assert load("cluster.yaml")["worker_setup_commands"] == commands
    [tested] = [command for command in commands if command.startswith("pip ")]
    ours, megatron, _ = verifier["worker_setup_commands"]
    assert ours == tested.replace(" /tmp/reshard ", " '/tmp/reshard[verify]' ")
    for name in ("deploy/Dockerfile", "scripts/install-oracles"):  # the release that the tests run
        assert megatron.split()[-1] in (ROOT / name).read_text()
    installs = re.findall(r"pip install [^&\n]*", (ROOT / "deploy/Dockerfile").read_text().replace("\\\n", ""))
    assert all("constraints.txt" in line or "==" in line for line in installs)
    assert "ninja==" in installs[-2]
    assert re.search(r"transformer-engine\[pytorch\]==", installs[-1])


def test_the_constraints_pin_the_images_ray_and_a_boto3_for_their_botocore():
    assert PINS["boto3"] == PINS["botocore"]
    assert f"/ray:{PINS['ray']}-" in load("cluster.yaml")["docker"]["image"]


def test_every_dependency_is_pinned_in_its_range_and_no_ray_newer_than_the_tested_one_is_allowed():
    ranges = {needed.name: needed.specifier for needed in map(Requirement, NEEDED)}
    assert [name for name, allowed in ranges.items() if PINS[name] not in allowed] == []
    tested = Version(PINS["ray"])
    assert f"{tested.major}.{tested.minor + 1}.0" not in ranges["ray"]
