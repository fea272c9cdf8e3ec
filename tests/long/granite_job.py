"""A trained MoE from the Hub to a bucket under `ray job submit`, through the forward check, and back bit for bit.

tests/long/end-to-end makes the environments of the head and of the worker nodes, and runs this with them.
"""

import contextlib
import json
import os
import secrets
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import GRANITE, GRANITE_LAYOUT, granite
from tests.support import weights
from tests.support.hub import mock_hub
from tests.support.minio import s3_server
from tests.support.servers import free_port

NODES = 3
# `ray start --address` refuses to run while Ray is kept on loopback.
JOIN = """
import signal, sys
from ray._private import node, parameter

ports = {"node_manager_port": 0, "min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": None}
sizes = {"num_cpus": 1, "memory": 6 << 30, "object_store_memory": 100 << 20}
node.Node(parameter.RayParams(gcs_address=sys.argv[1], include_log_monitor=False, **ports, **sizes))
print("Ray runtime started", flush=True)
signal.pause()
"""


@contextlib.contextmanager
def cluster(head: Path, worker: Path, folder: Path) -> Iterator[Callable[..., None]]:
    """Each node runs the Ray of its own environment, outside the checkout. Yields `ray job submit`."""
    shared = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    shared |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    port = free_port()
    dashboard = free_port()

    def run(environment: Path, program: str, *words: object, **options: object) -> subprocess.Popen:
        variables = shared | {"PATH": f"{environment / 'bin'}{os.pathsep}{shared['PATH']}"}
        return subprocess.Popen([environment / "bin" / program, *map(str, words)], env=variables, cwd=folder, **options)

    def start(environment: Path, *command: object) -> None:
        node = running.enter_context(run(environment, *command, stdout=subprocess.PIPE, text=True))
        running.callback(node.terminate)
        if not any("Ray runtime started" in line for line in node.stdout):
            raise RuntimeError("A Ray node did not start.")

    def submit(variables: dict[str, str], *command: object) -> None:
        flags = [
            "--address",
            f"http://127.0.0.1:{dashboard}",
            "--runtime-env-json",
            json.dumps({"env_vars": variables}),
        ]
        if run(head, "ray", "job", "submit", *flags, "--", *command).wait():
            raise RuntimeError("The job failed.")

    with contextlib.ExitStack() as running:
        ports = ["--port", port, "--dashboard-port", dashboard, "--dashboard-agent-listen-port", free_port()]
        sizes = ["--num-cpus", 0, "--object-store-memory", 100 << 20]
        start(head, "ray", "start", "--head", "--block", *ports, *sizes, "--temp-dir", folder / "ray")
        for _ in range(NODES):
            start(worker, "python", "-c", JOIN, f"127.0.0.1:{port}")
        yield submit


def main(head: Path, worker: Path) -> None:
    asked = "from importlib.metadata import version; print(version('megatron-core'))"
    megatron = subprocess.check_output([worker / "bin/python", "-I", "-c", asked], text=True).strip()
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock_hub(GRANITE) as hub,
        s3_server(Path(scratch, "minio"), tls=True) as server,
    ):
        hub.commit_folder(granite())
        hub.token = "hf_" + secrets.token_hex(16)
        bucket = server.new_bucket()
        variables = {"HF_ENDPOINT": hub.endpoint, "HF_TOKEN": hub.token}
        variables |= {"AWS_ENDPOINT_URL": server.endpoint, "AWS_CA_BUNDLE": str(server.ca)}
        with cluster(head, worker, Path(scratch)) as submit:
            there = ["--to", "megatron", *GRANITE_LAYOUT, "--verify", "forward", "--report", f"{bucket.url}/job.html"]
            submit(variables, "reshard", "convert", f"hf://{GRANITE}", f"{bucket.url}/mcore", *there)
            submit(variables, "reshard", "convert", f"{bucket.url}/mcore", f"{bucket.url}/back", "--to", "hf")

        forward = json.loads(bucket.read("mcore/reshard.json"))["verify"]["forward"]
        assert forward["ok"] and forward["world_size"] == 8 and b"Forward: passed" in bucket.read("job.html")
        print(f"Forward check on megatron-core {megatron}: passed on 8 ranks in {forward['seconds']:.0f} s")
        most = max(hub.resolves.values())
        assert most <= 2 * (NODES + 1) and not hub.forbidden, (hub.resolves, hub.forbidden)
        print(
            f"The Hub: {hub.resolves.total()} resolves, at most {most} for a file, and {hub.forbidden} replies of 403"
        )
        back = bucket.download("back", Path(scratch, "back"))
        weights.assert_same(back, granite())
        side_files = [path for path in granite().iterdir() if "safetensors" not in path.name and path.name[0] != "."]
        assert all((back / path.name).read_bytes() == path.read_bytes() for path in side_files)
        print(f"Back bit for bit: {len(weights.load(back))} tensors and {len(side_files)} side files")


if __name__ == "__main__":
    main(*(Path(folder).resolve() for folder in sys.argv[1:]))
