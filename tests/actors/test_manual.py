"""The commands and policies of docs/clusters.md, held against the programs that they are for."""

import json
import re
import shlex

import botocore.session
import click
import pytest
import yaml
from botocore import xform_name

from tests.support.offline import ROOT

PAGE = (ROOT / "docs/clusters.md").read_text()


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def commands(program):
    """The words after the program's name, wherever a command starts with it."""
    lines = re.split(r"\n(?! )", "".join(blocks("sh")).replace("\\\n", ""))
    parts = [part for line in lines for part in re.split(r" -- | \| | > | &", line)]
    return [words[1:] for part in parts if (words := shlex.split(part, comments=True))[:1] == [program]]


def parse(command, words):
    while isinstance(command, click.Group):
        command, words = command.get_command(click.Context(command), words[0]), words[1:]
    return command.make_context(None, list(words)).params


def test_ray_knows_each_command_and_the_token_reaches_the_runtime_environment():
    from ray.scripts.scripts import cli

    parsed = [parse(cli, words + ["entrypoint"] * (words[0] == "job")) for words in commands("ray")]
    [environment] = [options["runtime_env_json"] for options in parsed if options.get("runtime_env_json")]
    assert json.loads(environment) == {"env_vars": {"HF_TOKEN": "$HF_TOKEN"}}
    with pytest.raises(click.NoSuchOption):
        parse(cli, ["job", "submit", "--env", "HF_TOKEN"])


def test_aws_knows_each_command_and_the_quotas_hold_every_node():
    asked = {}
    for service, operation, *words in commands("aws"):
        if operation == "get-login-password":  # the command line's own, and not a call of the API
            continue
        model = botocore.session.Session().get_service_model(service.removesuffix("api"))
        [shape] = [
            model.operation_model(n).input_shape for n in model.operation_names if xform_name(n, "-") == operation
        ]
        names = {f"--{xform_name(name, '-')}": name for name in shape.members}
        given = {names[flag]: value for flag, value in zip(words[::2], words[1::2], strict=True)}
        assert set(shape.required_members) <= set(given)
        asked[given.get("QuotaCode") or given.get("AWSServiceName")] = given.get("DesiredValue")
    types = yaml.safe_load((ROOT / "cluster.yaml").read_text())["available_node_types"]
    for quota, name in (("L-34B43A08", "mover"), ("L-417A185B", "verifier")):
        assert int(asked[quota]) == types[name]["max_workers"] * types[name]["resources"]["CPU"]
    assert "spot.amazonaws.com" in asked


def test_reshard_knows_each_job_and_the_policy_covers_what_it_writes():
    from reshard.cli.app import app

    policy, key = map(json.loads, blocks("json"))
    [writable] = [rule["Resource"] for rule in policy["Statement"] if "s3:PutObject" in rule["Action"]]
    _, job = yaml.safe_load_all((ROOT / "deploy/rayjob.yaml").read_text())
    plan, convert = commands("reshard")
    parse(app, plan)
    for words in (convert, shlex.split(job["spec"]["entrypoint"])[1:]):
        for url in (words[2], parse(app, words)["report"].rpartition("/")[0]):
            assert f"arn:aws:s3:::{url.removeprefix('s3://')}/*" in writable
    assert key["Action"] == ["kms:GenerateDataKey", "kms:Decrypt"]
