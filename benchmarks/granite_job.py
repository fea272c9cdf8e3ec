"""A trained MoE from the Hub to a bucket under `ray job submit`, through the forward check, and back bit for bit.

benchmarks/end-to-end makes the environments of the head and of the worker nodes, and runs this with them.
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
from tests.support.servers import free_port, listening

NODES = 3


@contextlib.contextmanager
def cluster(head: Path, worker: Path, folder: Path) -> Iterator[Callable[..., None]]:
    """Each node runs the Ray of its own environment, outside the checkout. Yields `ray job submit`."""
    shared = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    shared |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    port, dashboard = free_port(), free_port()

    def ray(environment: Path, *words: object, **options: object) -> subprocess.Popen:
        variables = shared | {"PATH": f"{environment / 'bin'}{os.pathsep}{shared['PATH']}"}
        return subprocess.Popen([environment / "bin/ray", *map(str, words)], env=variables, cwd=folder, **options)

    def start(environment: Path, *words: object) -> None:
        common = ["--block", "--object-store-memory", 100 << 20, "--dashboard-agent-listen-port", free_port()]
        node = running.enter_context(ray(environment, "start", *words, *common, stdout=subprocess.PIPE, text=True))
        running.callback(node.terminate)
        if not any("Ray runtime started" in line for line in node.stdout):
            raise RuntimeError("A Ray node did not start.")

    def submit(variables: dict[str, str], *command: object) -> None:
        address = ["--address", f"http://127.0.0.1:{dashboard}"]
        job = ray(
            head, "job", "submit", *address, "--runtime-env-json", json.dumps({"env_vars": variables}), "--", *command
        )
        if job.wait():
            raise RuntimeError("The job failed.")

    with contextlib.ExitStack() as running:
        start(
            head, "--head", "--port", port, "--dashboard-port", dashboard, "--num-cpus", 0, "--temp-dir", folder / "ray"
        )
        assert listening(dashboard)
        for number in range(NODES):
            ports = ["--min-worker-port", 21000 + 500 * number, "--max-worker-port", 21499 + 500 * number]
            start(worker, "--address", f"127.0.0.1:{port}", "--num-cpus", 1, "--memory", 6 << 30, *ports)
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
        hub.token, bucket = "hf_" + secrets.token_hex(16), server.new_bucket()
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
