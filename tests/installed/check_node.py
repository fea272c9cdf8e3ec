"""What a node must be able to do. scripts/check-install runs this in the environments that it makes."""

import importlib.metadata
import json
import subprocess
import sys
from pathlib import Path

import reshard
from tests.support import plain_model


def test_the_wheel_is_under_test():
    assert Path(reshard.__file__).is_relative_to(sys.prefix)
    assert importlib.metadata.distribution("reshard").read_text("top_level.txt").split() == [
        "reshard",
        "reshard_actors",
    ]


def test_movers_convert_from_a_bucket_to_a_bucket_beside_a_users_actors_py(bucket, tmp_path, monkeypatch):
    (tmp_path / "actors.py").write_text("raise SystemExit('actors.py was imported')")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    model = plain_model.save(tmp_path / "model")  # large enough for S3 parts
    command = [Path(sys.executable).with_name("reshard"), "convert", bucket.upload(model, "in"), f"{bucket.url}/out"]
    command += ["--to", "megatron-legacy", "--tp", "2", "--executor", "ray", "--workers", "2", "--json"]
    done = subprocess.run([*command, *bucket.flags("src"), *bucket.flags("dst")], stdout=subprocess.PIPE, check=True)
    assert json.loads(done.stdout)["executor"] == "ray"
    assert reshard.verify(model, bucket.download("out", tmp_path / "out")).ok


def test_the_autoscaler_has_a_boto3_that_works(bucket):
    import boto3
    import ray.autoscaler.v2.monitor  # noqa: F401
    from ray.autoscaler._private.aws.node_provider import AWSNodeProvider

    provider = AWSNodeProvider({"region": "us-west-2"}, "reshard")  # makes its clients, and calls nothing
    assert "RunInstances" in provider.ec2.meta.client.meta.service_model.operation_names
    boto3.client("s3", endpoint_url=bucket.server.endpoint).upload_file(__file__, bucket.name, "file")
    assert bucket.read("file") == Path(__file__).read_bytes()
